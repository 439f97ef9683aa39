//! Takes completions from the device and hands each to whoever waits for it.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Waker;

use arrayvec::ArrayVec;

use super::WorkId;
use super::completion_queue::QueueShared;
use super::ledger::Ledger;
use crate::provider::{POLL_BATCH, RawCompletion};
use crate::sync::{Claim, Kind, Route, Vacancy, lock};
use crate::work::Report;
use crate::{Error, Status};

/// Polls of the device in one call, after which the caller's own task gets to run.
const ROUNDS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Drained {
    /// The queue was seen empty, or another thread has undertaken to see it so.
    Fully,
    /// The budget ran out; somebody has to come back.
    Partly,
}

/// Something that must wait until all completions from before it have been delivered.
pub(super) enum Order {
    /// The queue pair has failed.
    Seal(Arc<Ledger>),
    /// The queue pair has been destroyed, so the device has let go of its memory.
    Retire(Arc<Ledger>),
}

/// What only the holder of the drain lock touches.
#[derive(Default)]
pub(super) struct Drainer {
    ledgers: Vec<Option<Arc<Ledger>>>,
    unsettled: Vec<Order>,
}

/// Work that runs wakers or destructors, and so waits until the drain lock is released.
#[derive(Default)]
struct Aftermath {
    is_due: bool,
    steps: ArrayVec<Step, { 2 * POLL_BATCH }>,
    stream_grew: bool,
    settled: Vec<Order>,
    device_error: Option<Error>,
}

enum Step {
    Wake(Waker),
    Notify(Arc<Ledger>),
    Reclaim(Arc<Ledger>, u16),
}

/// The operation of the future that is draining. Its completion skips the slot's hand-off.
pub(super) struct Own<'a> {
    id: WorkId,
    ledger: &'a Ledger,
    kind: Kind,
    requests: usize,
    /// Taken when the operation has succeeded.
    claim: &'a mut Option<Claim>,
    /// A plain success until then.
    report: &'a mut Report,
    /// Given back only outside the drain lock, since that can wake others.
    freed: Option<Vacancy>,
}

impl<'a> Own<'a> {
    #[inline(always)]
    pub fn new(
        ledger: &'a Ledger,
        (kind, requests): (Kind, usize),
        claim: &'a mut Option<Claim>,
        report: &'a mut Report,
    ) -> Self {
        let id = claim
            .as_ref()
            .map_or(WorkId::default(), |claim| WorkId::new(ledger.index, claim.key()));
        Self { id, ledger, kind, requests, claim, report, freed: None }
    }
}

/// Who drains, and what it can take for itself.
pub(super) trait Taker {
    fn take(&mut self, queue: &QueueShared, completion: &RawCompletion) -> bool;
}

impl Taker for () {
    #[inline(always)]
    fn take(&mut self, _: &QueueShared, _: &RawCompletion) -> bool {
        false
    }
}

impl Taker for Own<'_> {
    #[inline(always)]
    fn take(&mut self, queue: &QueueShared, completion: &RawCompletion) -> bool {
        let is_own = completion.id == self.id && completion.report.status() == Status::SUCCESS;
        // A driver may repeat a completion that another thread has just delivered.
        let is_due =
            |claim: &mut Claim| is_own && self.ledger.slots.in_flight(claim.key()).is_some();
        let Some(claim) = self.claim.take_if(is_due) else { return false };
        queue.count_wake_up(self.ledger);
        self.ledger.tally.completed(claim.key().index, self.kind, &completion.report);
        if completion.report.has_fields() {
            *self.report = completion.report;
        }
        self.freed = Some(self.ledger.slots.conclude(claim));
        true
    }
}

impl QueueShared {
    pub fn drain(&self) -> Drained {
        if (0..ROUNDS).all(|_| self.round(&mut ())) { Drained::Partly } else { Drained::Fully }
    }

    /// Drains for a caller that will not come back.
    pub fn drain_or_kick(&self) {
        if self.drain() == Drained::Partly {
            self.demand.kick();
        }
    }

    /// [`drain_or_kick`](Self::drain_or_kick) for a future.
    #[inline(always)]
    pub fn drain_for(&self, own: &mut Own<'_>) {
        let more = self.round(own);
        if let Some(vacancy) = own.freed.take() {
            own.ledger.send_room.leave(vacancy, own.requests);
            if own.ledger.flushes.load(Ordering::Relaxed) > 0 {
                own.ledger.changed.notify();
            }
        }
        if more {
            self.drain_or_kick();
        }
    }

    pub fn order(&self, order: Order) {
        self.orders.push(order);
        self.drain_or_kick();
    }

    /// Polls the device once, unless another thread does. Returns whether there is more to do.
    #[inline(always)]
    fn round(&self, taker: &mut impl Taker) -> bool {
        // `finish` leaves nothing to drop.
        let mut aftermath = ManuallyDrop::new(Aftermath::default());
        let polled = self.drainer.try_with(
            #[inline(always)]
            |drainer| self.poll(drainer, taker, &mut aftermath),
        );
        if aftermath.is_due {
            self.finish(&mut aftermath);
        }
        polled.is_some_and(|(more, again)| more | again)
    }

    #[inline(always)]
    fn poll(
        &self,
        drainer: &mut Drainer,
        taker: &mut impl Taker,
        aftermath: &mut Aftermath,
    ) -> bool {
        if !self.orders.is_empty() {
            self.take_orders(drainer);
        }
        let due = drainer.unsettled.len();
        let polled = self.provider.poll(
            #[inline(always)]
            |completion| {
                if !taker.take(self, &completion) {
                    self.dispatch(drainer, &completion, aftermath);
                }
            },
        );
        let count = polled.unwrap_or_else(|error| {
            (aftermath.device_error, aftermath.is_due) = (Some(error), true);
            0
        });
        let progress = self.progress.load(Ordering::Relaxed) + count as u64;
        self.progress.store(progress, Ordering::Relaxed);
        if count < POLL_BATCH && due > 0 {
            (aftermath.settled, aftermath.is_due) = (self.take_settled(drainer, due), true);
        }
        count == POLL_BATCH || !drainer.unsettled.is_empty()
    }

    #[cold]
    fn take_orders(&self, drainer: &mut Drainer) {
        drainer.unsettled.extend(std::iter::from_fn(|| self.orders.pop()));
    }

    #[inline(always)]
    fn count_wake_up(&self, ledger: &Ledger) {
        if self.is_armed.load(Ordering::Relaxed) {
            self.is_armed.store(false, Ordering::Relaxed);
            ledger.tally.woke_the_queue();
        }
    }

    #[inline(never)]
    fn dispatch(
        &self,
        drainer: &mut Drainer,
        completion: &RawCompletion,
        aftermath: &mut Aftermath,
    ) {
        let index = completion.id.ledger();
        if !matches!(drainer.ledgers.get(index), Some(Some(_))) {
            self.look_up(drainer, index);
        }
        // Some drivers repeat old completions, so an unknown id is ignored.
        let Some(Some(ledger)) = drainer.ledgers.get(index) else { return };
        self.count_wake_up(ledger);
        if completion.report.status() != Status::SUCCESS {
            note_failure(ledger, completion, &mut drainer.unsettled);
        }
        aftermath.is_due = true;
        self.deliver(ledger, completion, aftermath);
    }

    #[inline(always)]
    fn deliver(&self, ledger: &Arc<Ledger>, completion: &RawCompletion, aftermath: &mut Aftermath) {
        let key = completion.id.key();
        let Some(slot) = ledger.slots.in_flight(key) else { return };
        let mut report = completion.report;
        let failed = report.status() != Status::SUCCESS;
        let last = completion.id.followers() == 0;
        if failed {
            report.set_followers(completion.id.followers());
            if slot.is_send() {
                ledger.send_failed.store(true, Ordering::Relaxed);
            }
        }
        if failed || last {
            slot.record(report.pack());
        }
        if !last {
            return;
        }
        ledger.tally.completed(key.index, slot.kind(), &report);
        let handoff = slot.complete();
        match handoff.route {
            Some(Route::Future) => aftermath.steps.extend(handoff.waker.map(Step::Wake)),
            Some(Route::Inbox) => _ = ledger.inbox.push(key.index),
            Some(Route::Stream) => {
                let _ = self.stream.push((ledger.clone(), key.index));
                aftermath.stream_grew = true;
            }
            None => aftermath.steps.push(Step::Reclaim(ledger.clone(), key.index)),
        }
        let notified =
            |step: &Step| matches!(step, Step::Notify(last) if Arc::ptr_eq(last, ledger));
        if (handoff.watched || handoff.route == Some(Route::Inbox))
            && !aftermath.steps.last().is_some_and(notified)
        {
            aftermath.steps.push(Step::Notify(ledger.clone()));
        }
    }

    #[cold]
    fn look_up(&self, drainer: &mut Drainer, index: usize) {
        let members = lock(&self.members);
        drainer.ledgers.resize(members.ledgers.len(), None);
        if let Some(member) = members.ledgers.get(index) {
            drainer.ledgers[index] = member.upgrade();
        }
    }

    #[cold]
    fn take_settled(&self, drainer: &mut Drainer, count: usize) -> Vec<Order> {
        let settled: Vec<_> = drainer.unsettled.drain(..count).collect();
        for order in &settled {
            let Order::Retire(ledger) = order else { continue };
            drainer.ledgers.get_mut(ledger.index).map(Option::take);
            let mut members = lock(&self.members);
            members.ledgers[ledger.index] = Default::default();
            members.vacant.push(ledger.index);
        }
        settled
    }

    #[inline(never)]
    fn finish(&self, aftermath: &mut Aftermath) {
        aftermath.steps.reverse();
        while let Some(step) = aftermath.steps.pop() {
            match step {
                Step::Wake(waker) => waker.wake(),
                Step::Notify(ledger) => ledger.changed.notify(),
                Step::Reclaim(ledger, index) => {
                    drop(ledger.collect(index));
                    self.demand.leave();
                }
            }
        }
        if aftermath.stream_grew {
            self.stream_changed.notify();
        }
        if !aftermath.settled.is_empty() || aftermath.device_error.is_some() {
            self.settle(aftermath);
        }
    }

    #[cold]
    fn settle(&self, aftermath: &mut Aftermath) {
        for order in std::mem::take(&mut aftermath.settled) {
            match order {
                Order::Seal(ledger) => ledger.seal(),
                Order::Retire(ledger) => self.flush_remains(&ledger),
            }
        }
        if let Some(error) = aftermath.device_error.take()
            && self.halted.get().is_none()
        {
            tracing::error!(%error, "completion queue failed");
            self.halt(error);
        }
    }

    /// Completes what a destroyed queue pair still had in flight, as the device now never will.
    fn flush_remains(&self, ledger: &Arc<Ledger>) {
        for key in ledger.slots.keys_in_flight() {
            // More followers than any batch has: nothing in it is known to have succeeded.
            let id = WorkId::new(ledger.index, key);
            let mut aftermath = Aftermath::default();
            for id in [id.followed_by(u16::MAX.into()), id] {
                self.deliver(ledger, &RawCompletion::of(id, Status::FLUSHED), &mut aftermath);
            }
            self.finish(&mut aftermath);
        }
    }
}

#[cold]
fn note_failure(ledger: &Arc<Ledger>, completion: &RawCompletion, unsettled: &mut Vec<Order>) {
    let Some(slot) = ledger.slots.in_flight(completion.id.key()) else { return };
    let status = completion.report.status();
    if !ledger.shape.ends_with(status) {
        return;
    }
    if ledger.cause.get().is_none()
        && let Some(cause) = status.explain(completion.reason, slot.kind())
    {
        let _ = ledger.cause.set(cause);
    }
    let ordered = |order: &Order| matches!(order, Order::Seal(last) if Arc::ptr_eq(last, ledger));
    if ledger.cause_if_sealed().is_none() && !unsettled.last().is_some_and(ordered) {
        unsettled.push(Order::Seal(ledger.clone()));
    }
}
