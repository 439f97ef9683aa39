//! Takes completions from the device, and hands each to whoever waits for it.
//!
//! Any thread may drain, and one does at a time. Under the drain lock it only polls and marks
//! slots. Wakers run, and buffers are dropped, after it has released the lock.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use arrayvec::ArrayVec;

use super::RawCompletionQueue;
use super::busy_poll::BusyPoll;
use super::caller::{Bystander, Caller, DrainingFuture, DrainingReceiver, TaggedConsumer};
use super::members::Members;
use super::slot::{Claim, PostedSlot, Recipient};
use super::state::{QueuePairState, Tagged};
use super::wait::Wait;
use crate::error::{Error, ErrorKind};
use crate::log;
use crate::provider::POLL_BATCH;
use crate::sync::primitive::{ArrayQueue, AtomicBool, AtomicU64, OnceLock, Ordering, SegQueue};
use crate::sync::{DrainLock, DriverState, Notify, lock, wake};
use crate::work::{RawCompletion, Report, Status, WorkId};

/// How many times one call polls the device before the caller's own task gets to run.
const ROUNDS: usize = if cfg!(rdma_loom) { 2 } else { 8 };

/// What all handles of one completion queue share.
pub(super) struct CompletionQueueState {
    pub provider: RawCompletionQueue,
    pub driver: DriverState,
    pub busy_poll: BusyPoll,
    pub members: Mutex<Members>,
    /// Counts completions, so that the driver sees progress that other tasks have made.
    pub progress: AtomicU64,
    /// Whether the channel has been armed, and no completion has come since.
    pub is_armed: AtomicBool,
    /// Whether there is a driver to leave a backlog to.
    pub has_driver: AtomicBool,
    /// Finished tagged operations. Each keeps its slot, so the reserved room bounds this too.
    pub tagged: ArrayQueue<(Arc<QueuePairState>, u16)>,
    pub tagged_changed: Notify,
    /// Why nothing delivers completions any more.
    pub halted: OnceLock<Error>,
    drainer: DrainLock<Drainer>,
    commands: SegQueue<Command>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Drained {
    /// The queue was seen empty, or another thread has undertaken to see it so.
    Fully,
    /// The budget ran out, and somebody has to come back.
    Partly,
}

/// Something that must wait until all completions from before it have been delivered.
pub(super) enum Command {
    /// Stops a queue pair that has failed.
    Stop(Arc<QueuePairState>),
    /// Destroys a queue pair that has been flushed.
    Destroy(Box<dyn FnOnce() + Send>),
    /// Fails what a destroyed queue pair still had in flight, and frees its index.
    Retire(Arc<QueuePairState>),
    /// Answers every waiter of the queue.
    Halt(Error),
}

/// What only the holder of the drain lock touches.
#[derive(Default)]
struct Drainer {
    /// A copy of the members that needs no lock, filled in as their completions come.
    pairs: Vec<Option<Arc<QueuePairState>>>,
    /// Each command with the progress at the time when it was taken up.
    commands: VecDeque<(u64, Command)>,
}

/// What a round has to do once the drain lock is released.
#[derive(Default)]
struct Deferred {
    has_work: bool,
    wakes: ArrayVec<Wake, { 2 * POLL_BATCH }>,
    has_tagged: bool,
    /// Whether a receive has finished on the [caller's queue pair](Caller::pair).
    has_own_receive: bool,
    commands: Vec<Command>,
    device_error: Option<Error>,
}

impl Deferred {
    #[inline(always)]
    fn push(&mut self, wake: Wake) {
        self.wakes.push(wake);
        self.has_work = true;
    }
}

enum Wake {
    Task(Waker),
    /// Wakes one of a queue pair's receivers, which wakes the next if more messages are waiting.
    Receiver(Arc<QueuePairState>),
    Flushes(Arc<QueuePairState>),
    /// Frees the slot of a cancelled operation, which can wake a task that waits for room.
    Cancelled(Arc<QueuePairState>, u16),
}

impl CompletionQueueState {
    pub fn new(provider: RawCompletionQueue, capacity: usize, wait: Wait) -> Self {
        Self {
            provider,
            driver: DriverState::default(),
            busy_poll: BusyPoll::new(wait.longest_spin()),
            members: Mutex::default(),
            progress: AtomicU64::new(0),
            is_armed: AtomicBool::new(false),
            has_driver: AtomicBool::new(true),
            tagged: ArrayQueue::new(capacity),
            tagged_changed: Notify::default(),
            halted: OnceLock::new(),
            drainer: DrainLock::new(Drainer::default()),
            commands: SegQueue::new(),
        }
    }

    /// Drains for a caller that takes tagged results next, and that sees to any backlog.
    pub fn drain(&self) -> Drained {
        self.drain_as(TaggedConsumer)
    }

    /// Drains for a caller that will not come back, so a backlog is left to the driver.
    pub fn drain_or_kick(&self) {
        while self.drain_as(Bystander) == Drained::Partly {
            if self.has_driver.load(Ordering::Relaxed) {
                return self.kick();
            }
        }
    }

    /// [`drain_or_kick`](Self::drain_or_kick) for a future. If the future's operation is among the
    /// successes, this takes its `claim`, frees its slot and fills in `report`.
    #[inline(always)]
    pub fn drain_for(&self, pair: &QueuePairState, claim: &mut Option<Claim>, report: &mut Report) {
        let id = claim.as_ref().map_or(WorkId::default(), |it| WorkId::new(pair.index, it.key()));
        let mut future = DrainingFuture { id, pair, claim, report, freed: None };
        let has_more = self.round(&mut future);
        if let Some((permit, requests)) = future.freed {
            pair.send_slots.release(permit, requests);
            if pair.flushes.load(Ordering::Relaxed) > 0 {
                pair.changed.notify_all();
            }
        }
        if has_more {
            self.drain_or_kick();
        }
    }

    /// [`drain_or_kick`](Self::drain_or_kick) for a receiver of `pair`. It wakes none of that queue
    /// pair's receivers, so the caller must take a message, and then pass on any that are left.
    #[inline(never)]
    pub fn drain_for_receiver(&self, pair: &QueuePairState) {
        if self.round(&mut DrainingReceiver(pair)) {
            self.drain_or_kick();
        }
    }

    /// Has `command` carried out, by this thread or by one that is draining now.
    pub fn command(&self, command: Command) {
        self.commands.push(command);
        self.drain_or_kick();
    }

    /// Makes the driver take a turn soon.
    pub fn kick(&self) {
        if self.driver.kick() {
            self.provider.wake();
        }
    }

    pub fn pop_tagged(&self) -> Option<Tagged> {
        self.tagged.pop().and_then(|(pair, index)| pair.take_result(index))
    }

    /// Answers every waiter at once, because nothing will deliver completions from now on.
    #[cold]
    pub fn halt(&self, cause: Error) {
        if self.halted.set(cause.clone()).is_err() {
            return;
        }
        self.has_driver.store(false, Ordering::Relaxed);
        let pairs = lock(&self.members).all();
        pairs.iter().for_each(|pair| pair.abandon(&cause));
        self.tagged_changed.notify_all();
        self.kick();
        if cause.kind() != ErrorKind::Shutdown {
            log::error!(error = %cause, "completion queue failed");
        }
    }

    fn drain_as(&self, mut caller: impl Caller) -> Drained {
        if (0..ROUNDS).all(|_| self.round(&mut caller)) { Drained::Partly } else { Drained::Fully }
    }

    /// Polls the device once, unless another thread does. Returns whether there is more to do.
    #[inline(always)]
    fn round<C: Caller>(&self, caller: &mut C) -> bool {
        // `finish` leaves nothing to drop, so the usual round pays for no destructor.
        let mut deferred = ManuallyDrop::new(Deferred::default());
        let on_panic = HaltOnPanic(self, &mut deferred);
        let polled = self.drainer.try_with(
            #[inline(always)]
            |drainer| self.poll(drainer, caller, on_panic.1),
        );
        std::mem::forget(on_panic);
        if deferred.has_work {
            self.finish(&mut deferred, !C::TAKES_TAGGED);
        }
        if deferred.has_own_receive {
            caller.on_own_receive(self);
        }
        polled.is_some_and(|(has_more, was_asked_again)| has_more | was_asked_again)
    }

    #[inline(always)]
    fn poll(
        &self,
        drainer: &mut Drainer,
        caller: &mut impl Caller,
        deferred: &mut Deferred,
    ) -> bool {
        if !self.commands.is_empty() {
            self.take_commands(drainer);
        }
        let earlier_commands = drainer.commands.len();
        let polled = self.provider.poll(
            #[inline(always)]
            |completion| {
                if !caller.keep(self, &completion) {
                    self.dispatch(drainer, &completion, caller.pair(), deferred);
                }
            },
        );
        let count = polled.unwrap_or_else(|error| {
            (deferred.device_error, deferred.has_work) = (Some(error), true);
            0
        });
        let progress = self.progress.load(Ordering::Relaxed) + count as u64;
        self.progress.store(progress, Ordering::Relaxed);
        if earlier_commands > 0 {
            self.take_due(drainer, if count < POLL_BATCH { earlier_commands } else { 0 }, deferred);
        }
        count == POLL_BATCH || !drainer.commands.is_empty()
    }

    #[cold]
    fn take_commands(&self, drainer: &mut Drainer) {
        let progress = self.progress.load(Ordering::Relaxed);
        drainer.commands.extend(std::iter::from_fn(|| Some((progress, self.commands.pop()?))));
    }

    /// Takes the first `count` commands, which a poll has shown to have no completion ahead of
    /// them. A busy queue may never be empty, so a command is also due once more completions than
    /// the queue holds have been delivered since it was taken up.
    #[cold]
    fn take_due(&self, drainer: &mut Drainer, count: usize, deferred: &mut Deferred) {
        let progress = self.progress.load(Ordering::Relaxed);
        let is_overdue =
            |since: u64| progress - since > (self.tagged.capacity() + POLL_BATCH) as u64;
        while let Some((_, command)) = (drainer.commands)
            .pop_front_if(|(since, _)| deferred.commands.len() < count || is_overdue(*since))
        {
            if let Command::Retire(pair) = &command {
                drainer.pairs.get_mut(pair.index).map(Option::take);
                lock(&self.members).retire(pair);
            }
            deferred.commands.push(command);
            deferred.has_work = true;
        }
    }

    #[inline(always)]
    pub fn count_wake_up(&self, pair: &QueuePairState) {
        if self.is_armed.load(Ordering::Relaxed) {
            self.is_armed.store(false, Ordering::Relaxed);
            pair.stats.wake_ups.add(1);
        }
    }

    #[inline(never)]
    fn dispatch(
        &self,
        drainer: &mut Drainer,
        completion: &RawCompletion,
        own: Option<&QueuePairState>,
        deferred: &mut Deferred,
    ) {
        let index = completion.id.pair_index();
        if !matches!(drainer.pairs.get(index), Some(Some(_))) {
            self.look_up(drainer, index);
        }
        // Some drivers repeat old completions, so one that matches no request is ignored.
        let Some(Some(pair)) = drainer.pairs.get(index) else { return };
        let is_own = own.is_some_and(|own| std::ptr::eq(own, &**pair));
        if self.deliver(pair, completion, is_own, deferred) {
            let progress = self.progress.load(Ordering::Relaxed);
            drainer.commands.push_back((progress, Command::Stop(pair.clone())));
        }
    }

    #[cold]
    fn look_up(&self, drainer: &mut Drainer, index: usize) {
        if let Some(pair) = lock(&self.members).get(index) {
            drainer.pairs.resize(drainer.pairs.len().max(index + 1), None);
            drainer.pairs[index] = Some(pair);
        }
    }

    /// Returns whether this is the first sign that the whole queue pair has failed.
    #[inline(always)]
    fn deliver(
        &self,
        pair: &Arc<QueuePairState>,
        completion: &RawCompletion,
        is_own: bool,
        deferred: &mut Deferred,
    ) -> bool {
        let key = completion.id.key();
        let Some(slot) = pair.slots.in_flight(key).filter(|_| pair.may_have(completion)) else {
            return false;
        };
        self.count_wake_up(pair);
        let mut must_stop = false;
        if completion.report.status() != Status::SUCCESS {
            must_stop = record_failure(pair, &slot, completion);
        } else if completion.id.followers() == 0 {
            slot.record(&completion.report);
        }
        if completion.id.followers() > 0 {
            return must_stop;
        }
        pair.count(slot.summary(), &completion.report);
        let handoff = slot.complete();
        match handoff.recipient {
            Some(Recipient::Future) => {
                if let Some(waker) = handoff.waker {
                    deferred.push(Wake::Task(waker));
                }
            }
            Some(Recipient::Recv) => {
                pair.received.push(key.index);
                if is_own {
                    deferred.has_own_receive = true;
                } else if !matches!(deferred.wakes.last(), Some(Wake::Receiver(it)) if Arc::ptr_eq(it, pair))
                {
                    deferred.push(Wake::Receiver(pair.clone()));
                }
            }
            Some(Recipient::Tagged) => {
                let _ = self.tagged.push((pair.clone(), key.index));
                (deferred.has_tagged, deferred.has_work) = (true, true);
            }
            None => deferred.push(Wake::Cancelled(pair.clone(), key.index)),
        }
        if handoff.is_watched {
            deferred.push(Wake::Flushes(pair.clone()));
        }
        must_stop
    }

    #[inline(never)]
    fn finish(&self, deferred: &mut Deferred, announces_tagged: bool) {
        for next in deferred.wakes.drain(..) {
            match next {
                Wake::Task(waker) => {
                    self.busy_poll.on_wake();
                    wake(waker);
                }
                Wake::Receiver(pair) => self.wake_receiver(&pair),
                Wake::Flushes(pair) => pair.changed.notify_all(),
                Wake::Cancelled(pair, index) => {
                    pair.discard_result(index);
                    self.driver.remove_waiter();
                }
            }
        }
        if deferred.has_tagged {
            self.busy_poll.on_wake();
            self.tagged_changed.notify_all();
            if announces_tagged && self.driver.announce_results() {
                self.provider.wake();
            }
        }
        if !deferred.commands.is_empty() || deferred.device_error.is_some() {
            self.run_commands(deferred);
        }
    }

    #[inline(never)]
    pub fn wake_receiver(&self, pair: &QueuePairState) {
        if pair.receivers.notify_one(|| true) {
            self.busy_poll.on_wake();
        }
    }

    #[cold]
    fn run_commands(&self, deferred: &mut Deferred) {
        // After a failed poll the commands are due only because nothing more will be delivered.
        // Halting first keeps them from reporting a clean end.
        if let Some(error) = deferred.device_error.take() {
            self.halt(error);
        }
        for command in std::mem::take(&mut deferred.commands) {
            match command {
                Command::Stop(pair) => pair.stop(),
                Command::Destroy(destroy) => destroy(),
                Command::Retire(pair) => self.fail_remaining(&pair),
                Command::Halt(cause) => self.halt(cause),
            }
        }
    }

    /// Completes what a destroyed queue pair still had in flight, since the device never will.
    fn fail_remaining(&self, pair: &Arc<QueuePairState>) {
        for key in pair.slots.keys_in_flight() {
            // The first id has more followers than any batch has, which records that none of the
            // batch's requests is known to have succeeded.
            let id = WorkId::new(pair.index, key);
            let mut deferred = Deferred::default();
            for id in [id.followed_by(u16::MAX.into()), id] {
                self.deliver(pair, &RawCompletion::of(id, Status::FLUSHED), false, &mut deferred);
            }
            self.finish(&mut deferred, true);
        }
    }
}

/// Returns whether this is the first sign that the whole queue pair has failed.
#[cold]
fn record_failure(pair: &QueuePairState, slot: &PostedSlot<'_>, failed: &RawCompletion) -> bool {
    let mut report = failed.report;
    let must_stop = pair.note_failure(report.status(), failed.reason, slot.summary().kind);
    report.set_followers(failed.id.followers());
    if slot.is_send() {
        pair.has_failed_send.store(true, Ordering::Relaxed);
    }
    slot.record(&report);
    must_stop
}

/// Dropped only by a panic under the drain lock, which then stays held for good. It delivers what
/// the round had collected and fails the queue, so that no waiter hangs.
struct HaltOnPanic<'a>(&'a CompletionQueueState, &'a mut Deferred);

impl Drop for HaltOnPanic<'_> {
    #[cold]
    fn drop(&mut self) {
        self.0.finish(self.1, true);
        self.0.halt(Error::new(ErrorKind::Other, "a panic interrupted the completion queue"));
    }
}
