//! What a stream's halves and its pump tell each other, besides the data.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::task::{Context, Poll, ready};

use futures::task::AtomicWaker;
use tokio::task::coop;

use super::frame::MIN_MESSAGE;
use crate::{Connection, Error, ErrorKind, Result};

/// Whoever changes a field then wakes the party that reads it.
pub(super) struct Shared {
    pub connection: Connection,
    pub pump: AtomicWaker,
    pub reader: AtomicWaker,
    pub writer: AtomicWaker,
    /// The longest data message, as far as is known.
    pub chunk_len: AtomicUsize,
    /// Chunks that the reader has finished with, and chunks that the peer has acknowledged.
    pub consumed: AtomicU64,
    pub acknowledged: AtomicU64,
    /// Chunks for which the peer has returned credits.
    pub returned: AtomicU64,
    /// Messages that have been flushed, and messages that have been posted. Both count the chunks,
    /// and after them the end of the stream.
    pub flushed: AtomicU64,
    pub posted: AtomicU64,
    /// How many chunks were written in all, once there will be no more.
    pub written: OnceLock<u64>,
    pub reader_is_gone: AtomicBool,
    pub writer_is_gone: AtomicBool,
    pub runtime_is_gone: AtomicBool,
    /// Asks the pump to skip receiving in its next turn.
    pub only_send: AtomicBool,
    pub pump_has_ended: AtomicBool,
    /// How each direction ended. The inbound one is set after its last chunk is in the conduit.
    pub inbound: OnceLock<Result<()>>,
    pub outbound: OnceLock<Result<()>>,
}

impl Shared {
    pub fn new(connection: Connection) -> Self {
        Self {
            connection,
            pump: AtomicWaker::new(),
            reader: AtomicWaker::new(),
            writer: AtomicWaker::new(),
            chunk_len: MIN_MESSAGE.into(),
            consumed: 0.into(),
            acknowledged: 0.into(),
            returned: 0.into(),
            flushed: 0.into(),
            posted: 0.into(),
            written: OnceLock::new(),
            reader_is_gone: false.into(),
            writer_is_gone: false.into(),
            runtime_is_gone: false.into(),
            only_send: false.into(),
            pump_has_ended: false.into(),
            inbound: OnceLock::new(),
            outbound: OnceLock::new(),
        }
    }

    pub fn end_inbound(&self, outcome: Result<()>) {
        let _ = self.inbound.set(outcome);
        self.reader.wake();
    }

    pub fn end_outbound(&self, outcome: Result<()>) {
        let _ = self.outbound.set(outcome);
        self.writer.wake();
    }

    /// How many chunks are known to have reached the peer.
    pub fn delivered(&self) -> u64 {
        self.acknowledged.load(Ordering::Acquire).max(self.returned.load(Ordering::Acquire))
    }

    pub fn has_stopped(&self) -> bool {
        self.pump_has_ended.load(Ordering::Acquire)
    }

    /// Whether something that was flushed still needs a turn of the pump.
    pub fn has_unposted_flush(&self) -> bool {
        self.posted.load(Ordering::Relaxed) < self.flushed.load(Ordering::Acquire)
            && !self.has_stopped()
    }

    pub fn is_abandoned(&self) -> bool {
        self.reader_is_gone.load(Ordering::Acquire) && self.writer_is_gone.load(Ordering::Acquire)
    }

    /// The pump sees the failure, and disconnects.
    pub fn abort(&self) {
        let cause = Error::new(ErrorKind::QueuePairFailed, "the stream was aborted at this end");
        self.connection.queue_pair().fail(cause);
    }
}

/// Waits for `check` to yield, within tokio's cooperative budget.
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
