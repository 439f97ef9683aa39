//! Takes completions from the device and hands each to whoever waits for it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Waker;

use arrayvec::ArrayVec;

use super::WorkId;
use super::completion_queue::QueueShared;
use super::ledger::Ledger;
use crate::provider::{POLL_BATCH, RawCompletion};
use crate::sync::{Route, lock};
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

impl QueueShared {
    pub fn drain(&self) -> Drained {
        for _ in 0..ROUNDS {
            let mut aftermath = Aftermath::default();
            let round = self.drainer.try_with(|drainer| self.round(drainer, &mut aftermath));
            self.finish(&mut aftermath);
            if matches!(round, None | Some((false, false))) {
                return Drained::Fully;
            }
        }
        Drained::Partly
    }

    /// Drains for a caller that will not come back.
    #[inline]
    pub fn drain_or_kick(&self) {
        if self.drain() == Drained::Partly {
            self.demand.kick();
        }
    }

    pub fn order(&self, order: Order) {
        self.orders.push(order);
        self.drain_or_kick();
    }

    /// Polls the device once. Returns whether there is more to do.
    #[inline]
    fn round(&self, drainer: &mut Drainer, aftermath: &mut Aftermath) -> bool {
        if !self.orders.is_empty() {
            drainer.unsettled.extend(std::iter::from_fn(|| self.orders.pop()));
        }
        let due = drainer.unsettled.len();
        let polled = self.provider.poll(|completion| self.dispatch(drainer, completion, aftermath));
        let count = polled.unwrap_or_else(|error| {
            aftermath.device_error = Some(error);
            0
        });
        let progress = self.progress.load(Ordering::Relaxed) + count as u64;
        self.progress.store(progress, Ordering::Relaxed);
        if count < POLL_BATCH && due > 0 {
            aftermath.settled = self.take_settled(drainer, due);
        }
        count == POLL_BATCH || !drainer.unsettled.is_empty()
    }

    #[inline]
    fn dispatch(
        &self,
        drainer: &mut Drainer,
        completion: RawCompletion,
        aftermath: &mut Aftermath,
    ) {
        let index = completion.id.ledger();
        if !matches!(drainer.ledgers.get(index), Some(Some(_))) {
            self.look_up(drainer, index);
        }
        // Some drivers repeat old completions, so an unknown id is ignored.
        let Some(Some(ledger)) = drainer.ledgers.get(index) else { return };
        if self.is_armed.load(Ordering::Relaxed) {
            self.is_armed.store(false, Ordering::Relaxed);
            ledger.tally.woke_the_queue();
        }
        if completion.report.status() != Status::SUCCESS {
            note_failure(ledger, &completion, &mut drainer.unsettled);
        }
        self.deliver(ledger, &completion, aftermath);
    }

    #[inline]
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

    #[inline]
    fn finish(&self, aftermath: &mut Aftermath) {
        for step in aftermath.steps.drain(..) {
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
        for order in aftermath.settled.drain(..) {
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
