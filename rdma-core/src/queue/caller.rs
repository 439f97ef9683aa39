//! Those who drain a completion queue, and what each does with the completions that are its own.

use super::drain::CompletionQueueState;
use super::slot::Claim;
use super::state::QueuePairState;
use crate::sync::Permit;
use crate::work::{RawCompletion, Report, Status, WorkId};

/// Who drains.
pub(super) trait Caller {
    /// Whether the caller goes on to take tagged results, so that no event loop need be woken.
    const TAKES_TAGGED: bool = false;

    /// The queue pair that the caller waits on. Its receivers can be woken without a clone of it.
    #[inline(always)]
    fn pair(&self) -> Option<&QueuePairState> {
        None
    }

    /// Called, outside the drain lock, when receives have finished on that queue pair.
    #[inline(always)]
    fn on_own_receive(&mut self, _queue: &CompletionQueueState) {}

    /// Returns whether the caller has kept `completion` for itself.
    #[inline(always)]
    fn keep(&mut self, _queue: &CompletionQueueState, _completion: &RawCompletion) -> bool {
        false
    }
}

pub(super) struct Bystander;

impl Caller for Bystander {}

pub(super) struct TaggedConsumer;

impl Caller for TaggedConsumer {
    const TAKES_TAGGED: bool = true;
}

/// A receiver that drains. It takes a message next, and wakes another receiver only if more are left.
pub(super) struct DrainingReceiver<'a>(pub &'a QueuePairState);

impl Caller for DrainingReceiver<'_> {
    #[inline(always)]
    fn pair(&self) -> Option<&QueuePairState> {
        Some(self.0)
    }
}

/// A future that drains. If it finds its own success, that skips the slot's hand-off.
pub(super) struct DrainingFuture<'a> {
    pub id: WorkId,
    pub pair: &'a QueuePairState,
    /// This is taken when the operation has succeeded.
    pub claim: &'a mut Option<Claim>,
    /// This starts as a plain success, and is overwritten only by one with optional fields.
    pub report: &'a mut Report,
    /// The slot and the number of requests. Releasing them can wake other tasks, so that waits
    /// until the drain lock is free.
    pub freed: Option<(Permit, usize)>,
}

impl Caller for DrainingFuture<'_> {
    #[inline(always)]
    fn pair(&self) -> Option<&QueuePairState> {
        Some(self.pair)
    }

    #[inline(always)]
    fn on_own_receive(&mut self, queue: &CompletionQueueState) {
        queue.wake_receiver(self.pair);
    }

    #[inline(always)]
    fn keep(&mut self, queue: &CompletionQueueState, completion: &RawCompletion) -> bool {
        if completion.id != self.id || completion.report.status() != Status::SUCCESS {
            return false;
        }
        // A driver may repeat a completion that another thread has just delivered.
        let Some(slot) = self.pair.slots.in_flight(self.id.key()) else { return false };
        let Some(claim) = self.claim.take_if(|_| self.pair.may_have(completion)) else {
            return false;
        };
        let summary = slot.summary();
        queue.count_wake_up(self.pair);
        self.pair.count(summary, &completion.report);
        if completion.report.has_fields() {
            *self.report = completion.report;
        }
        self.freed = Some((self.pair.slots.free(claim), summary.requests));
        true
    }
}
