//! The future of one request or batch.

#![allow(unsafe_code)]

use std::fmt;
use std::pin::Pin;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker, ready};

use super::slot::{Claim, Summary};
use super::waiter::Waiter;
use super::work_queues::WorkQueues;
use crate::error::{Error, Result};
use crate::provider::PostError;
use crate::sync::{Acquire, Permit};
use crate::work::{Completion, Failure, Posted, Report, Status, Work};

/// The future of [`QueuePair::execute`](crate::QueuePair::execute).
///
/// # Cancel safety
///
/// Dropped early, the work either was never posted or runs to its end, and the queue pair drops
/// its buffers then.
#[must_use = "an operation is posted only when polled"]
// The work comes first, so that moving the future copies it in the same pieces as any other move.
#[repr(C)]
pub struct Operation<'a> {
    /// While there is a claim, the device may use these buffers. The work then stays here, out of
    /// every user's reach, or moves into the slot.
    work: Option<Work>,
    queues: &'a WorkQueues,
    /// This is set from the post until a completion, a whole refusal, or a cancellation.
    claim: Option<Claim>,
    /// The place among those who wait, while the send queue is full.
    acquire: Option<Acquire<'a>>,
    /// How many permits the claim stands for.
    requests: usize,
    waiter: Waiter<'a>,
}

impl<'a> Operation<'a> {
    #[inline(always)]
    pub(super) fn new(queues: &'a WorkQueues, work: Work) -> Self {
        let waiter = Waiter::new(queues.completions());
        Self { queues, work: Some(work), claim: None, acquire: None, requests: 0, waiter }
    }

    /// Posts admitted work now, without polling the device.
    #[inline]
    pub(super) fn start(
        queues: &'a WorkQueues,
        work: Work,
        summary: Summary,
        permit: Permit,
    ) -> Result<Self, Failure<Work>> {
        let mut this = Self::new(queues, work);
        match this.post(summary, permit) {
            Ok(Posted::Now) => {}
            Ok(Posted::AtNextPoll) => queues.completions().kick(),
            Err(error) => return Err(this.failure(Some(error), &Report::new(Status::SUCCESS))),
        }
        Ok(this)
    }

    /// Whether the work is with the device. Work that is posted from now on is ordered after it.
    pub fn is_posted(&self) -> bool {
        self.claim.is_some()
    }

    /// Does all of a poll except moving the work out. That is left to inlined code, where the work
    /// can move straight to where the caller wants it. Ready with `None` means completed.
    #[inline(always)]
    fn advance(&mut self, waker: &Waker, report: &mut Report) -> Poll<Option<Error>> {
        if self.claim.is_none() { self.begin(waker, report) } else { self.resume(waker, report) }
    }

    #[inline(never)]
    fn begin(&mut self, waker: &Waker, report: &mut Report) -> Poll<Option<Error>> {
        let work = self.work.as_ref().expect("an operation was polled after it finished");
        if work.is_receive() {
            return Poll::Ready(Some(refuse_receive()));
        }
        let admitted = ready!(self.queues.poll_admit(work, &mut self.acquire, waker));
        match admitted.and_then(|(summary, permit)| self.post(summary, permit)) {
            // Sends complete in order, so this one cannot have while an earlier one has not.
            Ok(Posted::Now) if self.queues.state.has_sleeping_send.load(Relaxed) => {}
            Ok(Posted::Now) => {
                self.drain(report);
                if self.claim.is_none() || self.busy_poll(report) {
                    return Poll::Ready(None);
                }
            }
            // Draining now would send this alone. The driver sends it with what others post.
            Ok(Posted::AtNextPoll) => self.queues.completions().kick(),
            Err(error) => return Poll::Ready(Some(error)),
        }
        // A pipeline's chains never come here. Their task usually waits for something else too.
        self.queues.completions().busy_poll.on_sleep();
        self.sleep(waker.clone(), report)
    }

    #[inline(never)]
    fn resume(&mut self, waker: &Waker, report: &mut Report) -> Poll<Option<Error>> {
        if self.try_finish(report) {
            return Poll::Ready(None);
        }
        let earlier = self.claim.as_ref().and_then(|it| self.queues.state.slots.withdraw(it));
        self.drain(report);
        if self.claim.is_none() {
            return Poll::Ready(None);
        }
        let waker = earlier.filter(|it| it.will_wake(waker)).unwrap_or_else(|| waker.clone());
        self.sleep(waker, report)
    }

    /// Returns whether the claim has ended.
    #[inline(always)]
    fn busy_poll(&mut self, report: &mut Report) -> bool {
        #[inline(never)]
        fn run(this: &mut Operation<'_>, report: &mut Report) -> bool {
            this.queues.completions().busy_poll.run(|| {
                this.drain(report);
                this.try_finish(report)
            });
            this.claim.is_none()
        }
        self.queues.completions().busy_poll.is_allowed() && run(self, report)
    }

    #[inline(always)]
    fn post(&mut self, summary: Summary, permit: Permit) -> Result<Posted> {
        let Some(work) = &self.work else { unreachable!("the work was admitted just now") };
        self.requests = summary.requests;
        let key = self.claim.insert(self.queues.state.slots.claim(permit, summary)).key();
        // SAFETY: while there is a claim, the work stays here or moves into the slot, out of every
        // user's reach. The claim ends only with a completion, a whole refusal, or that move.
        match unsafe { self.queues.post(key, NonNull::from(work.requests()), summary.kind) } {
            Ok(posted) => Ok(posted),
            Err(refusal) => Err(self.take_back(refusal)),
        }
    }

    /// Ends the claim if this thread finds the operation's success. If another thread does,
    /// `try_finish` sees that.
    #[inline(always)]
    fn drain(&mut self, report: &mut Report) {
        self.queues.completions().drain_for(&self.queues.state, &mut self.claim, report);
    }

    /// Ends the claim, and returns true, if a drainer has completed the slot.
    #[inline(always)]
    fn try_finish(&mut self, report: &mut Report) -> bool {
        let state = &*self.queues.state;
        match self.claim.take().map(|claim| state.slots.release(claim)) {
            Some(Ok((recorded, permit))) => {
                *report = recorded;
                state.send_slots.release(permit, self.requests);
            }
            Some(Err(pending)) => self.claim = Some(pending),
            None => {}
        }
        self.claim.is_none()
    }

    fn sleep(&mut self, waker: Waker, report: &mut Report) -> Poll<Option<Error>> {
        let state = &*self.queues.state;
        let Some(claim) = &mut self.claim else { unreachable!("only posted work sleeps") };
        state.slots.register(claim, waker);
        // This is read first, because a result from before the abandonment still counts.
        let abandoned = state.abandoned.get();
        if self.try_finish(report) {
            return Poll::Ready(None);
        }
        let Some(cause) = abandoned else {
            state.has_sleeping_send.store(true, Relaxed);
            self.waiter.start_waiting();
            return Poll::Pending;
        };
        self.cancel();
        Poll::Ready(Some(cause.clone()))
    }

    #[cold]
    fn take_back(&mut self, PostError { error, partly }: PostError) -> Error {
        let state = &self.queues.state;
        if partly {
            // What was accepted is unsignalled, so nothing will say when it has finished.
            self.queues.abandon(&error);
            self.cancel();
        } else if let Some(claim) = self.claim.take() {
            state.send_slots.release(state.slots.free(claim), self.requests);
            state.changed.notify_all();
        }
        error
    }

    /// Leaves posted work to the drainer. It counts as a waiter meanwhile, so that the driver
    /// watches the queue and the buffers do come back.
    #[inline(never)]
    fn cancel(&mut self) {
        let (state, driver) = (&self.queues.state, &self.queues.completions().driver);
        if let Some(claim) = self.claim.take()
            && let Some(work) = self.work.take()
        {
            let index = claim.key().index;
            driver.add_waiter();
            if !state.slots.cancel(claim, work) {
                state.discard_result(index);
                driver.remove_waiter();
            }
        }
    }

    #[cold]
    fn failure(&mut self, error: Option<Error>, report: &Report) -> Failure<Work> {
        match (error, self.work.take()) {
            (Some(error), Some(work)) => Failure::new(error, work),
            (Some(error), None) => Failure::empty_handed(error),
            (None, Some(work)) => self.queues.state.failure(work, report),
            (None, None) => unreachable!("work that has completed is back"),
        }
    }
}

/// A receive is no future, because dropping that future would lose its message.
#[cold]
pub(super) fn refuse_receive() -> Error {
    Error::invalid("a receive cannot be executed; post its buffers with `post_recv`")
}

impl Future for Operation<'_> {
    type Output = Result<Completion, Failure<Work>>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let (this, mut report) = (self.get_mut(), Report::new(Status::SUCCESS));
        // Whenever `advance` is ready the claim has ended, so the work can be handed out.
        let error = ready!(this.advance(cx.waker(), &mut report));
        if error.is_none()
            && report.status() == Status::SUCCESS
            && let Some(work) = this.work.take()
        {
            return Poll::Ready(Ok(Completion { work, report }));
        }
        Poll::Ready(Err(this.failure(error, &report)))
    }
}

impl Drop for Operation<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.claim.is_some() {
            self.cancel();
        }
    }
}

impl fmt::Debug for Operation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").field("posted", &self.is_posted()).finish()
    }
}
