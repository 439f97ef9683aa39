//! The writing half of a byte stream.

use std::io::{self, IoSlice, Write};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::{fmt, thread};

use rdma_core::{Buffer, BufferPool, Error, ErrorKind, Result};
use tokio::io::AsyncWrite;

use super::chunk_queue::Producer;
use super::driver::Driver;
use super::flusher;
use super::shared::{Shared, poll_until};

/// The writing half of a [`ByteStream`](crate::ByteStream).
///
/// Written bytes are sent when the runtime next runs the stream's task. After `flush` they are sent
/// even if the runtime is blocked or shuts down. `flush` never waits, so it does not show that the
/// bytes have arrived. `shutdown` does: it ends this direction, and waits until the peer has
/// acknowledged everything.
///
/// Dropping the half starts a shutdown, except during a panic, when it aborts the stream.
///
/// # Errors
///
/// Writes fail with `BrokenPipe` after `shutdown` or once the peer has disconnected, and with
/// `ConnectionReset` if the peer stops answering.
///
/// # Cancel safety
///
/// A cancelled `write` has written nothing. A cancelled `shutdown` continues in the background.
pub struct WriteHalf {
    driver: Arc<Driver>,
    buffer: SendBuffer,
}

/// What has been written and not yet acknowledged.
struct SendBuffer {
    chunks: Producer<Buffer>,
    pool: BufferPool,
    limit: u64,
}

impl WriteHalf {
    /// `pool` and `chunks` must each have capacity for `limit` chunks.
    pub(super) fn new(
        driver: Arc<Driver>,
        chunks: Producer<Buffer>,
        pool: BufferPool,
        limit: usize,
    ) -> Self {
        Self { driver, buffer: SendBuffer { chunks, pool, limit: limit as u64 } }
    }

    fn is_delivered(&self) -> bool {
        self.driver.shared.delivered() >= self.buffer.chunks.count()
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
        flusher::register(&self.driver)
            .inspect_err(|_| shared.flushed.store(before, Ordering::Relaxed))
    }

    fn end(&self) {
        let (shared, chunks) = (&*self.driver.shared, self.buffer.chunks.count());
        let _ = shared.written.set(chunks);
        shared.io_waker.wake();
        // Without the flusher thread, the stream's task still sends the end.
        let _ = self.flush_up_to(chunks + 1);
    }
}

impl SendBuffer {
    /// Copies as much of `slices` as fits, and returns how many bytes that was.
    fn write(&mut self, shared: &Shared, slices: &[IoSlice<'_>]) -> Result<usize> {
        let chunk_len = shared.chunk_len.load(Ordering::Relaxed);
        let fill = |chunk: &mut Buffer, bytes: &[u8]| {
            let count = bytes.len().min(chunk_len.saturating_sub(chunk.len()));
            chunk.write(&bytes[..count]).unwrap_or(0)
        };
        let mut taken = 0;
        for slice in slices {
            let mut done = self.chunks.append_to_last(|chunk| fill(chunk, slice)).unwrap_or(0);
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
        let Self { driver, buffer } = self.get_mut();
        let shared = &*driver.shared;
        poll_until(&shared.write_waker, cx, || {
            if let Some(Err(cause)) = shared.outbound.get() {
                return Some(Err(cause.clone()));
            } else if shared.written.get().is_some() {
                let message = "the stream was shut down for writing at this end";
                return Some(Err(Error::new(ErrorKind::Disconnected, message)));
            }
            let taken = buffer.write(shared, slices);
            shared.io_waker.wake();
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
            None => self.flush_up_to(self.buffer.chunks.count()).map_err(io::Error::from),
        })
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.driver.shared.written.get().is_none() {
            self.end();
        }
        let shared = &*self.driver.shared;
        let outcome = ready!(poll_until(&shared.write_waker, cx, || shared.outbound.get()));
        // The peer may disconnect without acknowledging our end message. That is no error if it has
        // ended its own direction, and has received all of our data.
        let ended_cleanly = matches!(shared.inbound.get(), Some(Ok(()))) && self.is_delivered();
        Poll::Ready(if ended_cleanly { Ok(()) } else { outcome.clone().map_err(io::Error::from) })
    }
}

impl Drop for WriteHalf {
    fn drop(&mut self) {
        if thread::panicking() && self.driver.shared.written.get().is_none() {
            self.driver.shared.abort();
        }
        self.driver.shared.writer_is_dropped.store(true, Ordering::Release);
        self.end();
    }
}

impl fmt::Debug for WriteHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WriteHalf").field(&self.driver.shared.connection).finish()
    }
}
