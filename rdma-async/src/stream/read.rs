//! The reading half of a byte stream.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use rdma_core::Buffer;
use tokio::io::{AsyncBufRead, AsyncRead, ReadBuf};

use super::chunk_queue::Consumer;
use super::shared::{Shared, poll_until};

/// The reading half of a [`ByteStream`](crate::ByteStream). Its [`AsyncBufRead`] lends the bytes in
/// the buffer where the device put them, which saves a copy.
///
/// # Errors
///
/// Reads return all the data that arrived. After it comes the end of the file if the peer shut its
/// stream down. Otherwise comes an error: `ConnectionReset` if the peer died or aborted, and
/// `InvalidData` if it broke the stream's protocol.
///
/// # Cancel safety
///
/// Cancelling a read loses no data.
pub struct ReadHalf {
    shared: Arc<Shared>,
    chunks: Consumer<Buffer>,
    /// The chunk that is being read, and how many of its bytes have been. It always has some left.
    current: Option<(Buffer, usize)>,
}

impl ReadHalf {
    pub(super) fn new(shared: Arc<Shared>, chunks: Consumer<Buffer>) -> Self {
        Self { shared, chunks, current: None }
    }

    pub(super) fn shared(&self) -> &Shared {
        &self.shared
    }

    fn unread(&self) -> &[u8] {
        self.current.as_ref().map_or(&[], |(chunk, read)| &chunk[*read..])
    }

    /// Waits until there is a current chunk, or the stream has ended.
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        poll_until(&self.shared.read_waker, cx, || {
            let end = self.shared.inbound.get();
            if self.current.is_none() {
                self.current = self.chunks.pop().map(|chunk| (chunk, 0));
            }
            if self.current.is_some() { Some(Ok(())) } else { end.cloned() }
        })
        .map_err(io::Error::from)
    }

    fn advance(&mut self, count: usize) {
        if count >= self.unread().len() {
            if self.current.take().is_some() {
                self.shared.consumed.fetch_add(1, Ordering::Release);
                self.shared.io_waker.wake();
            }
        } else if let Some((_, read)) = &mut self.current {
            *read += count;
        }
    }
}

impl AsyncBufRead for ReadHalf {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let this = self.get_mut();
        // Skip the cooperative budget if there is already a chunk, because callers rely on a second
        // call returning the same bytes at once.
        if this.current.is_none() {
            ready!(this.poll_chunk(cx))?;
        }
        Poll::Ready(Ok(this.unread()))
    }

    fn consume(mut self: Pin<&mut Self>, count: usize) {
        self.advance(count);
    }
}

impl AsyncRead for ReadHalf {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if into.remaining() > 0 {
            ready!(self.poll_chunk(cx))?;
        }
        while into.remaining() > 0 && self.current.is_some() {
            let count = self.unread().len().min(into.remaining());
            into.put_slice(&self.unread()[..count]);
            self.advance(count);
            if into.remaining() > 0 {
                self.current = self.chunks.pop().map(|chunk| (chunk, 0));
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl Drop for ReadHalf {
    fn drop(&mut self) {
        // Return the chunks to the pool first. The I/O loop will grant the peer credits for them as
        // soon as it sees that the stream is orphaned.
        self.current = None;
        while self.chunks.pop().is_some() {}
        self.shared.reader_is_dropped.store(true, Ordering::Release);
        self.shared.io_waker.wake();
    }
}

impl fmt::Debug for ReadHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ReadHalf").field(&self.shared.connection).finish()
    }
}
