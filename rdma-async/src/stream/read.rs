//! The reading half of a byte stream.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use tokio::io::{AsyncBufRead, AsyncRead, ReadBuf};

use super::conduit::Consumer;
use super::shared::{Shared, poll_until};
use crate::Buffer;

/// The reading half of a [`ByteStream`](crate::ByteStream).
///
/// It yields all that arrived, and then the end of the file if the peer ended the stream, or else
/// an error. [`AsyncBufRead`] lends the bytes where the device put them. Cancelling a read loses
/// no data.
pub struct ReadHalf {
    shared: Arc<Shared>,
    chunks: Consumer<Buffer>,
    /// A chunk with some bytes left, and how many have been read.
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

    /// Leaves a current chunk, except at the end of the file.
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        poll_until(&self.shared.reader, cx, || {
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
                self.shared.pump.wake();
            }
        } else if let Some((_, read)) = &mut self.current {
            *read += count;
        }
    }
}

impl AsyncBufRead for ReadHalf {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let this = self.get_mut();
        // Callers count on a second call returning what the first did, whatever the budget.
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
        // The pump counts on these being back in the pool when it takes over.
        self.current = None;
        while self.chunks.pop().is_some() {}
        self.shared.reader_is_gone.store(true, Ordering::Release);
        self.shared.pump.wake();
    }
}

impl fmt::Debug for ReadHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ReadHalf").field(&self.shared.connection).finish()
    }
}
