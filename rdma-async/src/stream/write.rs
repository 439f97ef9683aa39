//! The writing half of a byte stream.

use std::io::{self, IoSlice, Write};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::{fmt, thread};

use tokio::io::AsyncWrite;

use super::conduit::Producer;
use super::driver::Driver;
use super::flusher;
use super::shared::{Shared, poll_until};
use crate::{Buffer, BufferPool, Error, ErrorKind, Result};

/// The writing half of a [`ByteStream`](crate::ByteStream).
///
/// What a write takes goes out when the runtime next runs the stream's task. After `flush` it goes
/// out even if the runtime is blocked or shuts down. `flush` never waits, so it does not show that
/// the bytes have arrived. `shutdown` does: it ends this direction, and waits until the peer has
/// acknowledged everything.
///
/// A cancelled write has taken nothing, and a cancelled `shutdown` goes on in the background.
///
/// Dropping the half starts a shutdown, except during a panic, when it aborts the stream.
pub struct WriteHalf {
    driver: Arc<Driver>,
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
        driver: Arc<Driver>,
        chunks: Producer<Buffer>,
        pool: BufferPool,
        limit: usize,
    ) -> Self {
        Self { driver, backlog: Backlog { chunks, pool, limit: limit as u64 } }
    }

    fn is_delivered(&self) -> bool {
        self.driver.shared.delivered() >= self.backlog.chunks.count()
    }

    /// Makes sure that the stream's first `count` messages are posted without this task's help.
    fn flush_up_to(&self, count: u64) -> Result<()> {
        let shared = &*self.driver.shared;
        // Bytes that were added to a chunk since it was flushed will leave with that chunk.
        if shared.flushed.load(Ordering::Relaxed) >= count {
            return Ok(());
        }
        let before = shared.flushed.swap(count, Ordering::Release);
        // As in Nagle's algorithm, bytes wait for others only behind a message in flight.
        let is_idle =
            shared.acknowledged.load(Ordering::Relaxed) >= shared.posted.load(Ordering::Relaxed);
        if is_idle && !thread::panicking() {
            self.driver.send_now();
        }
        if !shared.has_unposted_flush() {
            return Ok(());
        }
        flusher::look_after(&self.driver)
            .inspect_err(|_| shared.flushed.store(before, Ordering::Relaxed))
    }

    fn end(&self) {
        let (shared, chunks) = (&*self.driver.shared, self.backlog.chunks.count());
        let _ = shared.written.set(chunks);
        shared.pump.wake();
        // Without the flusher thread, the stream's task still sends the end.
        let _ = self.flush_up_to(chunks + 1);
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
        let Self { driver, backlog } = self.get_mut();
        let shared = &*driver.shared;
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
        Poll::Ready(match self.driver.shared.outbound.get() {
            Some(Err(cause)) if !self.is_delivered() => Err(cause.clone().into()),
            Some(_) => Ok(()),
            None => self.flush_up_to(self.backlog.chunks.count()).map_err(io::Error::from),
        })
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.driver.shared.written.get().is_none() {
            self.end();
        }
        let outcome = ready!(poll_until(&self.driver.shared.writer, cx, || self
            .driver
            .shared
            .outbound
            .get()));
        // A peer that has all the data, and has ended too, need not stay for this end's last word.
        let left_in_order =
            matches!(self.driver.shared.inbound.get(), Some(Ok(()))) && self.is_delivered();
        Poll::Ready(if left_in_order { Ok(()) } else { outcome.clone().map_err(io::Error::from) })
    }
}

impl Drop for WriteHalf {
    fn drop(&mut self) {
        if thread::panicking() && self.driver.shared.written.get().is_none() {
            self.driver.shared.abort();
        }
        self.driver.shared.writer_is_gone.store(true, Ordering::Release);
        self.end();
    }
}

impl fmt::Debug for WriteHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WriteHalf").field(&self.driver.shared.connection).finish()
    }
}
