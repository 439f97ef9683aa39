//! The writing half of a byte stream.

use std::io::{self, IoSlice, Write};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::{fmt, thread};

use tokio::io::AsyncWrite;

use super::conduit::Producer;
use super::shared::{Shared, poll_until};
use crate::{Buffer, BufferPool, Error, ErrorKind, Result};

/// The writing half of a [`ByteStream`](crate::ByteStream).
///
/// As with TCP, what a write takes goes out with no further call, so `flush` only reports an
/// earlier failure. `shutdown` ends this direction and waits until the peer has acknowledged
/// everything; cancelled, it goes on in the background. A cancelled write has taken nothing.
///
/// Dropping the half starts a shutdown, except during a panic, when it aborts the stream.
pub struct WriteHalf {
    shared: Arc<Shared>,
    backlog: Backlog,
}

/// What has been written and not yet acknowledged.
struct Backlog {
    chunks: Producer<Buffer>,
    pool: BufferPool,
    limit: u64,
}

impl WriteHalf {
    /// `pool` and `chunks` have room for `limit` chunks.
    pub(super) fn new(
        shared: Arc<Shared>,
        chunks: Producer<Buffer>,
        pool: BufferPool,
        limit: usize,
    ) -> Self {
        Self { shared, backlog: Backlog { chunks, pool, limit: limit as u64 } }
    }

    fn is_delivered(&self) -> bool {
        self.shared.acknowledged.load(Ordering::Acquire) == self.backlog.chunks.count()
    }

    fn end(&self) {
        let _ = self.shared.written.set(self.backlog.chunks.count());
        self.shared.pump.wake();
    }
}

impl Backlog {
    /// Takes as much as there is room for.
    fn take(&mut self, shared: &Shared, slices: &[IoSlice<'_>]) -> Result<usize> {
        let chunk_len = shared.chunk_len.load(Ordering::Relaxed);
        let fill = |chunk: &mut Buffer, bytes: &[u8]| {
            let count = bytes.len().min(chunk_len.saturating_sub(chunk.len()));
            chunk.write(&bytes[..count]).unwrap_or(0)
        };
        let mut taken = 0;
        for slice in slices {
            let mut done = self.chunks.amend(|chunk| fill(chunk, slice)).unwrap_or(0);
            while done < slice.len() && self.has_room(shared) {
                let mut chunk = match self.pool.try_take() {
                    Ok(chunk) => chunk,
                    Err(error) if taken + done == 0 => return Err(error),
                    Err(_) => break,
                };
                done += fill(&mut chunk, &slice[done..]);
                self.chunks.push(chunk);
            }
            taken += done;
            if done < slice.len() {
                break;
            }
        }
        Ok(taken)
    }

    fn has_room(&self, shared: &Shared) -> bool {
        self.chunks.count() - shared.acknowledged.load(Ordering::Acquire) < self.limit
    }
}

impl AsyncWrite for WriteHalf {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self { shared, backlog } = self.get_mut();
        poll_until(&shared.writer, cx, || {
            if let Some(Err(cause)) = shared.outbound.get() {
                return Some(Err(cause.clone()));
            } else if shared.written.get().is_some() {
                let message = "the stream was shut down for writing at this end";
                return Some(Err(Error::new(ErrorKind::Disconnected, message)));
            }
            let taken = backlog.take(shared, slices);
            shared.pump.wake();
            let is_full = matches!(taken, Ok(0)) && slices.iter().any(|slice| !slice.is_empty());
            (!is_full).then_some(taken)
        })
        .map_err(io::Error::from)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(match self.shared.outbound.get() {
            Some(Err(cause)) if !self.is_delivered() => Err(cause.clone().into()),
            _ => Ok(()),
        })
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.shared.written.get().is_none() {
            self.end();
        }
        let outcome = ready!(poll_until(&self.shared.writer, cx, || self.shared.outbound.get()));
        // A peer that has all the data, and has ended too, need not stay for this end's last word.
        let left_in_order =
            matches!(self.shared.inbound.get(), Some(Ok(()))) && self.is_delivered();
        Poll::Ready(if left_in_order { Ok(()) } else { outcome.clone().map_err(io::Error::from) })
    }
}

impl Drop for WriteHalf {
    fn drop(&mut self) {
        if thread::panicking() && self.shared.written.get().is_none() {
            self.shared.abort();
        }
        self.shared.writer_is_gone.store(true, Ordering::Release);
        self.end();
    }
}

impl fmt::Debug for WriteHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WriteHalf").field(&self.shared.connection).finish()
    }
}
