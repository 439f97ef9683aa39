//! The state that a stream's two halves and its I/O loop share, apart from the data.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::task::{Context, Poll, ready};

use futures::task::AtomicWaker;
use rdma_core::{Error, ErrorKind, Result};
use tokio::task::coop;

use super::frame::MIN_MESSAGE;
use crate::connection::Connection;

/// Whoever changes a field must then wake the task that reads it.
pub(super) struct Shared {
    pub connection: Connection,
    pub io_waker: AtomicWaker,
    pub read_waker: AtomicWaker,
    pub write_waker: AtomicWaker,
    /// The longest data message that may be sent. It grows when the peer's hello arrives.
    pub chunk_len: AtomicUsize,
    /// How many chunks the reader has finished with.
    pub consumed: AtomicU64,
    /// How many chunks the peer has acknowledged.
    pub acknowledged: AtomicU64,
    /// How many chunks the peer has returned credits for.
    pub returned: AtomicU64,
    /// How many messages have been flushed. The end of the stream counts as one after the last
    /// chunk.
    pub flushed: AtomicU64,
    /// How many messages have been posted, counted in the same way.
    pub posted: AtomicU64,
    /// The total number of chunks. It is set when the writer shuts down.
    pub written: OnceLock<u64>,
    pub reader_is_dropped: AtomicBool,
    pub writer_is_dropped: AtomicBool,
    pub is_shutting_down: AtomicBool,
    /// Tells the I/O loop to skip receiving in its next poll.
    pub only_send: AtomicBool,
    pub io_has_ended: AtomicBool,
    /// How each direction ended. This one is set only after the last incoming chunk has been
    /// queued.
    pub inbound: OnceLock<Result<()>>,
    pub outbound: OnceLock<Result<()>>,
}

impl Shared {
    pub fn new(connection: Connection) -> Self {
        Self {
            connection,
            io_waker: AtomicWaker::new(),
            read_waker: AtomicWaker::new(),
            write_waker: AtomicWaker::new(),
            chunk_len: MIN_MESSAGE.into(),
            consumed: 0.into(),
            acknowledged: 0.into(),
            returned: 0.into(),
            flushed: 0.into(),
            posted: 0.into(),
            written: OnceLock::new(),
            reader_is_dropped: false.into(),
            writer_is_dropped: false.into(),
            is_shutting_down: false.into(),
            only_send: false.into(),
            io_has_ended: false.into(),
            inbound: OnceLock::new(),
            outbound: OnceLock::new(),
        }
    }

    pub fn end_inbound(&self, outcome: Result<()>) {
        let _ = self.inbound.set(outcome);
        self.read_waker.wake();
    }

    pub fn end_outbound(&self, outcome: Result<()>) {
        let _ = self.outbound.set(outcome);
        self.write_waker.wake();
    }

    /// How many chunks are known to have reached the peer.
    pub fn delivered(&self) -> u64 {
        self.acknowledged.load(Ordering::Acquire).max(self.returned.load(Ordering::Acquire))
    }

    pub fn has_stopped(&self) -> bool {
        self.io_has_ended.load(Ordering::Acquire)
    }

    /// Whether the I/O loop still has to post something that was flushed.
    pub fn has_unposted_flush(&self) -> bool {
        self.posted.load(Ordering::Relaxed) < self.flushed.load(Ordering::Acquire)
            && !self.has_stopped()
    }

    /// Whether both halves have been dropped. As with an orphaned TCP socket, data may remain to be
    /// sent.
    pub fn is_orphaned(&self) -> bool {
        self.reader_is_dropped.load(Ordering::Acquire)
            && self.writer_is_dropped.load(Ordering::Acquire)
    }

    /// Fails the queue pair. The I/O loop then sees that, and disconnects.
    pub fn abort(&self) {
        let cause = Error::new(ErrorKind::QueuePairFailed, "the stream was aborted at this end");
        self.connection.queue_pair().fail(cause);
    }
}

/// Polls until `check` returns a value, spending tokio's cooperative budget.
#[inline]
pub(super) fn poll_until<T>(
    waker: &AtomicWaker,
    cx: &mut Context<'_>,
    mut check: impl FnMut() -> Option<T>,
) -> Poll<T> {
    let budget = ready!(coop::poll_proceed(cx));
    let value = check().or_else(|| {
        waker.register(cx.waker());
        check()
    });
    value.inspect(|_| budget.made_progress()).map_or(Poll::Pending, Poll::Ready)
}
