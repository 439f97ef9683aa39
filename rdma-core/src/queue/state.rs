//! What one queue pair has in flight, and why it failed. This state outlives the queue pair until
//! the last result has been taken.

use std::sync::Arc;

use crossbeam_queue::ArrayQueue;

use super::pair_type::QueuePairType;
use super::slot::{Entry, SlotTable, Summary};
use crate::description::Counters;
use crate::device::{SlotUsage, Stats, StatsRegistry};
use crate::error::{Error, ErrorKind};
use crate::log;
use crate::options::QueuePairOptions;
use crate::sync::primitive::{AtomicBool, AtomicU32, Ordering};
use crate::sync::{Latch, Notify, Semaphore, SlotPool, SpmcQueue};
use crate::work::{
    Completion, Failure, RawCompletion, Reason, Report, Request, Status, Work, WorkKind,
};

/// The tag that an operation was submitted with, and how it ended.
pub type Tagged = (u64, Result<Completion, Failure<Work>>);

pub(super) struct QueuePairState {
    /// The queue pair's index on its completion queue, which is part of each request's id.
    pub index: usize,
    /// The number that the device's completions must carry, or zero if they need not carry one.
    pub number: AtomicU32,
    pub pair_type: QueuePairType,
    pub slots: SlotTable,
    /// Each request holds one permit until its result is taken, so no queue can overflow.
    pub send_slots: SlotPool,
    pub receive_slots: SlotPool,
    /// The slots of finished untagged receives, in order of arrival. Only the drainer pushes, and
    /// popping an index gives the sole right to its result.
    pub received: SpmcQueue,
    /// The callers of `recv` that wait. A message wakes one of them, and stopping wakes all.
    pub receivers: Notify,
    /// Notified when a watched send finishes, or the queue pair stops.
    pub changed: Notify,
    /// The calls of `flush` that are under way. Each counts itself before it tries the drain lock,
    /// and a future that found its own completion reads this after releasing that lock, so one of
    /// the two sees the other.
    pub flushes: AtomicU32,
    /// Why the queue pair failed. The first cause stands.
    pub cause: std::sync::OnceLock<Error>,
    /// A hint that a send's future has gone to sleep since a send last completed.
    pub has_sleeping_send: std::sync::atomic::AtomicBool,
    /// Whether any send, write or read has failed.
    pub has_failed_send: AtomicBool,
    /// Whether the drainer has undertaken to [stop](Self::stop) the queue pair.
    pub is_stopping: AtomicBool,
    /// Set when completions may never come, so that waiters must give up on them.
    pub abandoned: Arc<Latch<Error>>,
    pub stats: Arc<Stats>,
    /// The emptied `Vec`s of discarded batches, which a sink builds its next chains in.
    spare_chains: std::sync::OnceLock<Box<ArrayQueue<Vec<Request>>>>,
    /// What `recv` ends with. Once it is set, `received` grows no more.
    stopped: Latch<Error>,
    send_depth: usize,
    pub receive_depth: usize,
    queue_room: Arc<Semaphore>,
    registry: Arc<StatsRegistry>,
}

impl QueuePairState {
    /// The caller has taken `options.room()` permits of `queue_room`, which dropping the state
    /// returns. There is one of `generations` for each slot.
    pub fn new(
        (index, generations): (usize, &[u16]),
        pair_type: QueuePairType,
        options: &QueuePairOptions,
        queue_room: &Arc<Semaphore>,
        registry: &Arc<StatsRegistry>,
    ) -> Arc<Self> {
        let (sends, all) = (options.send_depth as u16, options.room() as u16);
        let state = Arc::new(Self {
            index,
            number: AtomicU32::new(0),
            pair_type,
            slots: SlotTable::new(generations),
            send_slots: SlotPool::new(0..sends),
            receive_slots: SlotPool::new(sends..all),
            received: SpmcQueue::new(options.receive_depth),
            receivers: Notify::default(),
            changed: Notify::default(),
            flushes: AtomicU32::new(0),
            cause: std::sync::OnceLock::new(),
            has_sleeping_send: false.into(),
            has_failed_send: AtomicBool::new(false),
            is_stopping: AtomicBool::new(false),
            abandoned: Arc::new(Latch::new()),
            stats: Arc::default(),
            spare_chains: std::sync::OnceLock::new(),
            stopped: Latch::new(),
            send_depth: options.send_depth,
            receive_depth: options.receive_depth,
            queue_room: queue_room.clone(),
            registry: registry.clone(),
        });
        registry.register(&state.stats, Arc::<Self>::downgrade(&state));
        state
    }

    #[inline]
    pub fn slots_for(&self, kind: WorkKind) -> &SlotPool {
        if kind == WorkKind::Receive { &self.receive_slots } else { &self.send_slots }
    }

    /// Whether no receive is posted, and none waits to be taken.
    #[inline]
    pub fn has_no_receives(&self) -> bool {
        self.receive_slots.semaphore.available() == self.receive_depth
    }

    /// Whether `completion` can be from this queue pair, as far as both know a queue pair number.
    #[inline(always)]
    pub fn may_have(&self, completion: &RawCompletion) -> bool {
        let number = self.number.load(Ordering::Relaxed);
        completion.number == number || completion.number == 0 || number == 0
    }

    /// Counts work whose last completion is `report`. Only the drainer calls this.
    #[inline(always)]
    pub fn count(&self, Summary { kind, requests, bytes }: Summary, report: &Report) {
        let stats = &*self.stats;
        if kind != WorkKind::Receive {
            self.has_sleeping_send.store(false, std::sync::atomic::Ordering::Relaxed);
        }
        match (kind, report.status() == Status::SUCCESS) {
            (WorkKind::Receive, true) => {
                stats.receives.add(1);
                stats.received_bytes.add(report.len.into());
            }
            (WorkKind::Probe, true) => stats.probes.add(1),
            (WorkKind::Receive | WorkKind::Probe, false) => {}
            (_, true) => {
                stats.doorbells.add(1);
                stats.operations.add(requests as u64);
                stats.bytes.add(bytes);
            }
            (_, false) => stats.failures.add(requests as u64),
        }
    }

    /// Frees a slot that holds its work, if it has completed, and returns its result.
    #[inline(always)]
    pub fn take_result(&self, index: u16) -> Option<Tagged> {
        let (Entry { mut work, tag }, report, permit) = self.slots.take(index)?;
        if work.is_receive() {
            work.set_received_len(&report);
        }
        let slots = if work.is_receive() { &self.receive_slots } else { &self.send_slots };
        slots.release(permit, work.requests().len());
        if report.status() != Status::SUCCESS {
            return Some((tag, Err(self.failure(work, &report))));
        }
        Some((tag, Ok(Completion { work, report })))
    }

    /// Frees the slot of work that nobody waits for, and drops its buffers.
    pub fn discard_result(&self, index: u16) {
        if let Some((_, Ok(completion))) = self.take_result(index)
            && let Some(spare_chains) = self.spare_chains.get()
            && let Some(chain) = completion.into_work().into_emptied()
        {
            let _ = spare_chains.push(chain);
        }
    }

    pub fn spare_chain(&self) -> Option<Vec<Request>> {
        // A batch has two requests or more. One more is being built, and one is being discarded.
        let new = || Box::new(ArrayQueue::new(self.send_depth / 2 + 2));
        self.spare_chains.get_or_init(new).pop()
    }

    #[cold]
    pub fn failure(&self, work: Work, report: &Report) -> Failure<Work> {
        let status = report.status();
        let error = (self.cause.get().cloned())
            .or_else(|| self.pair_type.explain(status, work.is_receive()))
            .or_else(|| status.explain(Reason::Unstated, Work::kind_of(work.requests())))
            .unwrap_or_else(unexplained_flush);
        let completed = (work.requests().len() as u16 - 1).saturating_sub(report.followers());
        Failure::new(error, work).with_status(status, completed)
    }

    /// Records the cause if `status` means that the whole queue pair has failed. Returns whether
    /// the drainer, which alone calls this, has yet to see to [stopping](Self::stop) it.
    #[cold]
    pub fn note_failure(&self, status: Status, reason: Reason, kind: WorkKind) -> bool {
        if !self.pair_type.fails_with(status) {
            return false;
        }
        if self.cause.get().is_none()
            && let Some(cause) = status.explain(reason, kind)
        {
            let _ = self.cause.set(cause);
        }
        !self.is_stopping.swap(true, Ordering::Relaxed)
    }

    /// Answers those who wait for a message or for room. Call it once every completion from before
    /// the queue pair's failure has been delivered.
    pub fn stop(&self) {
        self.stop_with(self.cause.get_or_init(unexplained_flush));
    }

    fn stop_with(&self, cause: &Error) {
        if self.stopped.set(cause.clone()) {
            self.receivers.notify_all();
            self.changed.notify_all();
            self.send_slots.semaphore.wake_all();
            self.receive_slots.semaphore.wake_all();
            log::debug!(%cause, "queue pair stopped");
        }
    }

    #[inline]
    pub fn stopped(&self) -> Option<&Error> {
        self.stopped.get()
    }

    pub async fn wait_until_stopped(&self) -> &Error {
        self.stopped.wait().await
    }

    /// Answers every waiter without waiting for completions, which may never come.
    pub fn abandon(&self, cause: &Error) {
        // After a disconnect `recv` would report a clean end, though messages may be missing.
        let first = self.cause.get_or_init(|| cause.clone());
        let cause = if first.kind() == ErrorKind::Disconnected { cause } else { first };
        self.abandoned.set(cause.clone());
        self.stop_with(cause);
        self.changed.notify_all();
        self.slots.wake_all();
    }
}

impl SlotUsage for QueuePairState {
    fn add_slots_in_use(&self, sum: &mut Counters) {
        let in_use =
            |depth: usize, pool: &SlotPool| depth.saturating_sub(pool.semaphore.available());
        sum.send_slots_in_use += in_use(self.send_depth, &self.send_slots);
        sum.receive_slots_in_use += in_use(self.receive_depth, &self.receive_slots);
    }
}

impl Drop for QueuePairState {
    fn drop(&mut self) {
        self.registry.retire(&self.stats);
        self.queue_room.release(self.send_depth + self.receive_depth);
    }
}

fn unexplained_flush() -> Error {
    Error::new(
        ErrorKind::QueuePairFailed,
        "the queue pair entered the error state and the device gave no reason; a peer that uses \
         a wrong or revoked key causes this, as does a link that goes down",
    )
}
