//! Hands work to the device. This is where buffers stop being the caller's.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use super::check::Summary;
use super::ledger::Entry;
use super::{QueuePair, WorkId};
use crate::provider::{PostError, Posted};
use crate::sync::{Claim, Kind, Route, SlotKey, Vacancy};
use crate::{Error, Failure, Request, Result, Work};

/// Work, and the slot that it has while the device may use its buffers. Dropping it then moves
/// them into the slot, and nothing lends them meanwhile.
pub(super) struct Lent<'a> {
    pub pair: &'a QueuePair,
    work: Option<Work>,
    claim: Option<Claim>,
}

impl<'a> Lent<'a> {
    #[inline(always)]
    pub fn new(pair: &'a QueuePair, work: Work) -> Self {
        Self { pair, work: Some(work), claim: None }
    }

    #[inline(always)]
    pub fn claim(&self) -> Option<&Claim> {
        self.claim.as_ref()
    }

    /// Unless the device has it, or it has been taken.
    #[inline(always)]
    pub fn work(&self) -> Option<&Work> {
        self.work.as_ref().filter(|_| self.claim.is_none())
    }

    /// Unless the device has it, or it has been taken.
    #[inline(always)]
    pub fn take(&mut self) -> Option<Work> {
        if self.claim.is_none() { self.work.take() } else { None }
    }

    /// Posts the work, which has been checked, and whose room the caller has taken.
    #[inline(always)]
    pub fn post(&mut self, summary: Summary, vacancy: Vacancy) -> Result<Posted> {
        let pair = self.pair;
        let Some(work) = &self.work else { unreachable!("the work was checked just now") };
        let key = self.claim.insert(pair.0.ledger.slots.claim(vacancy, summary.kind)).key();
        // SAFETY: while there is a claim, the work stays here or moves into the slot, out of every
        // user's reach. The claim ends only with a completion, a whole refusal, or that move.
        match unsafe { pair.post(key, NonNull::from(work.requests()), summary) } {
            Ok(posted) => Ok(posted),
            Err(error) => Err(self.retract(error, summary)),
        }
    }

    /// Offers `redeem` the claim, which it can use up only by freeing a slot that has completed.
    #[inline(always)]
    pub fn settle<T>(&mut self, redeem: impl FnOnce(&mut Option<Claim>) -> T) -> T {
        redeem(&mut self.claim)
    }

    #[cold]
    fn retract(&mut self, PostError { error, partly }: PostError, summary: Summary) -> Error {
        let ledger = &self.pair.0.ledger;
        if partly {
            // What was accepted is unsignalled, so nothing will say when it has finished.
            self.pair.strand(&error);
            self.abandon();
        } else if let Some(claim) = self.claim.take() {
            ledger.send_room.leave(ledger.slots.conclude(claim), summary.requests);
            ledger.changed.notify();
        }
        error
    }

    /// Leaves the work to the drainer, if the device has it.
    #[cold]
    pub fn abandon(&mut self) {
        if let Some(claim) = self.claim.take()
            && let Some(work) = self.work.take()
        {
            self.pair.abandon(self.pair.0.ledger.slots.deposit(claim, Entry { work, tag: 0 }));
        }
    }
}

impl Drop for Lent<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.claim.is_some() {
            self.abandon();
        }
    }
}

impl QueuePair {
    /// # Safety
    ///
    /// The requests must have been checked. They and their buffers must be kept, out of every
    /// user's reach, until the device completes `key`, refuses all of them, or has destroyed the
    /// queue pair.
    #[inline(always)]
    unsafe fn post(
        &self,
        key: SlotKey,
        requests: NonNull<[Request]>,
        summary: Summary,
    ) -> Result<Posted, PostError> {
        let ledger = &self.0.ledger;
        let id = WorkId::new(ledger.index, key);
        ledger.tally.posted(key.index, summary);
        // SAFETY: the caller's promise. The check has limited the requests and the buffers.
        unsafe {
            if summary.kind == Kind::Receive {
                self.0.provider.post_receive(requests.cast(), id).map(|()| Posted::Now)
            } else {
                self.0.provider.post_send(requests, id)
            }
        }
    }

    /// Posts checked work that no future waits for, and whose room the caller has taken.
    #[inline(always)]
    pub(super) fn post_detached(
        &self,
        entry: Entry,
        (summary, vacancy): (Summary, Vacancy),
        route: Route,
    ) -> Result<(), Failure<Work>> {
        let (key, entry) = self.0.ledger.slots.occupy(vacancy, entry, route, summary.kind);
        // SAFETY: the slot cannot be taken before it has been posted, and keeps the work until the
        // device completes it, refuses all of it, or has destroyed the queue pair.
        let posted =
            unsafe { self.post(key, NonNull::from(entry.as_ref().work.requests()), summary) };
        match posted {
            Ok(Posted::Now) => {}
            Ok(Posted::AtNextPoll) => self.shared_queue().demand.kick(),
            Err(error) => return self.retract(key, error),
        }
        Ok(())
    }

    /// Succeeds if the device took everything after all, and the result is already on its way.
    #[cold]
    fn retract(&self, key: SlotKey, refusal: PostError) -> Result<(), Failure<Work>> {
        let (ledger, PostError { error, partly }) = (&self.0.ledger, refusal);
        if partly {
            let demand = &self.shared_queue().demand;
            demand.enter();
            let is_disowned = ledger.slots.disown(key);
            if !is_disowned {
                demand.leave();
            }
            self.strand(&error);
            return if is_disowned { Err(Failure::empty_handed(error)) } else { Ok(()) };
        }
        ledger.slots.in_flight(key).map(|slot| slot.complete());
        ledger.changed.notify();
        Err(match ledger.collect(key.index) {
            Some((_, Ok(completion))) => Failure::new(error, completion.into_work()),
            _ => Failure::empty_handed(error),
        })
    }

    /// Leaves a slot to the drainer, which counts as a waiter so that the buffers do come back.
    #[cold]
    fn abandon(&self, index: u16) {
        let demand = &self.shared_queue().demand;
        demand.enter();
        if !self.0.ledger.slots.abandon(index) {
            drop(self.0.ledger.collect(index));
            demand.leave();
        }
    }
}
