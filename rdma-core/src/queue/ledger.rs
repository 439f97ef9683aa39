//! What one queue pair has in flight. It outlives the queue pair until the last result is taken.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use crossbeam_queue::ArrayQueue;

use super::tally::{Census, Tally};
use super::{QueuePairOptions, Shape, Tagged};
use crate::sync::{Credits, Kind, Room, Signal, SlotTable};
use crate::work::{Reason, Report};
use crate::{Completion, Error, ErrorKind, Failure, Status, Work};

pub(super) struct Entry {
    pub work: Work,
    pub tag: u64,
}

pub(super) struct Ledger {
    /// The place on the completion queue.
    pub index: usize,
    pub shape: Shape,
    pub slots: SlotTable<Entry>,
    /// One credit for each request, held until its result is taken.
    pub send_room: Room,
    pub receive_room: Room,
    /// Finished untagged receives, in order of arrival.
    pub inbox: ArrayQueue<u16>,
    /// The inbox grew, a watched send finished, or the ledger was sealed.
    pub changed: Signal,
    /// Calls of `flush` under way. Each counts itself before it tries the drain lock, and a future
    /// that found its own completion reads this after releasing the lock, so one sees the other.
    pub flushes: AtomicUsize,
    /// Why the queue pair failed. The first cause stands.
    pub cause: OnceLock<Error>,
    /// Some send, write or read failed.
    pub send_failed: AtomicBool,
    pub tally: Tally,
    /// No more messages will reach the inbox.
    sealed: AtomicBool,
    /// Completions may never come, so waiters must give up on them.
    stranded: AtomicBool,
    queue_room: (Arc<Credits>, usize),
}

impl Ledger {
    /// `queue_room` is the completion queue's, of which the caller has taken `options.room()`.
    pub fn new(
        index: usize,
        shape: Shape,
        options: &QueuePairOptions,
        queue_room: Arc<Credits>,
        census: &Arc<Census>,
    ) -> Self {
        let (sends, all) = (options.send_depth as u16, options.room() as u16);
        Self {
            index,
            shape,
            slots: SlotTable::new(all),
            send_room: Room::new(0..sends),
            receive_room: Room::new(sends..all),
            inbox: ArrayQueue::new(options.receive_depth.max(1)),
            changed: Signal::default(),
            flushes: AtomicUsize::new(0),
            cause: OnceLock::new(),
            send_failed: AtomicBool::new(false),
            tally: Tally::new(census, (options.send_depth, options.receive_depth)),
            sealed: AtomicBool::new(false),
            stranded: AtomicBool::new(false),
            queue_room: (queue_room, options.room()),
        }
    }

    #[inline]
    pub fn room_for(&self, kind: Kind) -> &Room {
        if kind == Kind::Receive { &self.receive_room } else { &self.send_room }
    }

    /// Frees a slot, if it has completed, and returns its result.
    #[inline(always)]
    pub fn collect(&self, index: u16) -> Option<Tagged> {
        let (Entry { mut work, tag }, outcome, vacancy) = self.slots.take(index)?;
        let report = Report::unpack(outcome);
        if work.is_receive() {
            let filled = report.status() == Status::SUCCESS && !report.is_remote_write();
            let mut remaining = if filled { report.len } else { 0 };
            for buffer in work.requests_mut()[0].buffers_mut() {
                buffer.fill_from(&mut remaining);
            }
        }
        let room = if work.is_receive() { &self.receive_room } else { &self.send_room };
        room.leave(vacancy, work.requests().len());
        if report.status() != Status::SUCCESS {
            return Some((tag, Err(self.failure(work, &report))));
        }
        Some((tag, Ok(Completion { work, report })))
    }

    #[cold]
    pub fn failure(&self, work: Work, report: &Report) -> Failure<Work> {
        let status = report.status();
        let error = (self.cause.get().cloned())
            .or_else(|| self.shape.explain(status, work.is_receive()))
            .or_else(|| status.explain(Reason::Unstated, work.kind()))
            .unwrap_or_else(unexplained_flush);
        let completed = (work.requests().len() as u16 - 1).saturating_sub(report.followers());
        Failure::new(error, work).with_status(status, completed)
    }

    /// Call once every completion from before the failure has been delivered.
    pub fn seal(&self) {
        let cause = self.cause.get_or_init(unexplained_flush);
        if self.sealed.swap(true, Ordering::AcqRel) {
            return;
        }
        tracing::debug!(%cause, "queue pair stopped");
        self.changed.notify();
        self.send_room.credits.rouse();
        self.receive_room.credits.rouse();
    }

    pub fn strand(&self, cause: &Error) {
        self.cause.get_or_init(|| cause.clone());
        self.stranded.store(true, Ordering::Release);
        self.seal();
        self.changed.notify();
        self.slots.rouse();
    }

    #[inline]
    pub fn cause_if_sealed(&self) -> Option<&Error> {
        self.sealed.load(Ordering::Acquire).then(|| self.cause.get()).flatten()
    }

    #[inline]
    pub fn cause_if_stranded(&self) -> Option<&Error> {
        self.stranded.load(Ordering::Acquire).then(|| self.cause.get()).flatten()
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        self.queue_room.0.give(self.queue_room.1);
    }
}

fn unexplained_flush() -> Error {
    Error::new(
        ErrorKind::QueuePairFailed,
        "the queue pair entered the error state and the device gave no reason; a peer that uses \
         a wrong or revoked key causes this, as does a link that goes down",
    )
}
