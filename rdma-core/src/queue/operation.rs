//! The future of one request or batch.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use super::QueuePair;
use super::completion_queue::Waiter;
use super::drain::Own;
use super::post::Lent;
use crate::provider::Posted;
use crate::sync::{Kind, Reservation};
use crate::work::Report;
use crate::{Completion, Error, Failure, Result, Status, Work};

/// The future of [`QueuePair::execute`].
#[must_use = "an operation is posted only when polled"]
pub struct Operation<'a> {
    lent: Lent<'a>,
    /// While the send queue is full.
    place: Option<Reservation<'a>>,
    /// Once it has been posted.
    room: (Kind, usize),
    waiter: Waiter<'a>,
}

impl<'a> Operation<'a> {
    #[inline(always)]
    pub(super) fn new(pair: &'a QueuePair, work: Work) -> Self {
        let waiter = Waiter::new(pair.shared_queue());
        Self { lent: Lent::new(pair, work), place: None, room: (Kind::OneSided, 0), waiter }
    }

    /// Whether the work is with the device. Work that is posted from now on is ordered after it.
    pub fn is_posted(&self) -> bool {
        self.lent.claim().is_some()
    }

    /// All but moving the work out. That is left to the caller's code, where it can move straight
    /// to where it is wanted.
    #[inline(never)]
    fn advance(&mut self, waker: &Waker, report: &mut Report) -> Poll<Option<Error>> {
        let pair = self.lent.pair;
        let is_done = if let Some(work) = self.lent.work() {
            if work.is_receive() {
                return Poll::Ready(Some(Self::refuse_receive()));
            }
            let posted = match ready!(pair.poll_room(work, &mut self.place, waker)) {
                Ok((summary, vacancy)) => {
                    self.room = (summary.kind, summary.requests);
                    self.lent.post(summary, vacancy)
                }
                Err(error) => Err(error),
            };
            match posted {
                Ok(Posted::Now) => self.drain(report),
                // Draining now would send this alone. The driver sends it with what others post.
                Ok(Posted::AtNextPoll) => {
                    pair.shared_queue().demand.kick();
                    false
                }
                Err(error) => return Poll::Ready(Some(error)),
            }
        } else {
            self.release(report) || self.drain(report)
        };
        if is_done { Poll::Ready(None) } else { self.sleep(waker, report) }
    }

    /// Returns whether that completed this operation. If another thread did, `release` says so.
    #[inline(always)]
    fn drain(&mut self, report: &mut Report) -> bool {
        let (pair, room) = (self.lent.pair, self.room);
        self.lent.settle(
            #[inline(always)]
            |claim| {
                pair.shared_queue().drain_for(&mut Own::new(&pair.0.ledger, room, claim, report));
                claim.is_none()
            },
        )
    }

    #[inline(always)]
    fn release(&mut self, report: &mut Report) -> bool {
        let (ledger, (_, requests)) = (&*self.lent.pair.0.ledger, self.room);
        self.lent.settle(|claim| {
            let held = claim.take().expect("an operation was polled after it finished");
            match ledger.slots.release(held) {
                Ok((outcome, vacancy)) => {
                    *report = Report::unpack(outcome);
                    ledger.send_room.leave(vacancy, requests);
                }
                Err(pending) => *claim = Some(pending),
            }
            claim.is_none()
        })
    }

    /// Ready with nothing if the operation has completed after all.
    fn sleep(&mut self, waker: &Waker, report: &mut Report) -> Poll<Option<Error>> {
        let ledger = &*self.lent.pair.0.ledger;
        self.lent.claim().inspect(|claim| ledger.slots.register(claim, waker));
        // Read first: what was delivered before the queue pair was stranded still counts.
        let stranded = ledger.cause_if_stranded();
        if self.release(report) {
            return Poll::Ready(None);
        }
        let Some(cause) = stranded else {
            self.waiter.enlist();
            return Poll::Pending;
        };
        self.lent.abandon();
        Poll::Ready(Some(cause.clone()))
    }

    /// A future that was dropped would lose its message.
    #[cold]
    fn refuse_receive() -> Error {
        Error::invalid("a receive cannot be executed; post its buffers with `post_recv`")
    }

    #[cold]
    fn failure(&mut self, error: Option<Error>, report: &Report) -> Failure<Work> {
        match (error, self.lent.take()) {
            (Some(error), Some(work)) => Failure::new(error, work),
            (Some(error), None) => Failure::empty_handed(error),
            (None, Some(work)) => self.lent.pair.0.ledger.failure(work, report),
            (None, None) => unreachable!("work that has completed is back"),
        }
    }
}

impl Future for Operation<'_> {
    type Output = Result<Completion, Failure<Work>>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let (this, mut report) = (self.get_mut(), Report::new(Status::SUCCESS));
        let error = ready!(this.advance(cx.waker(), &mut report));
        if error.is_none()
            && report.status() == Status::SUCCESS
            && let Some(work) = this.lent.take()
        {
            return Poll::Ready(Ok(Completion { work, report }));
        }
        Poll::Ready(Err(this.failure(error, &report)))
    }
}

impl fmt::Debug for Operation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").field("posted", &self.is_posted()).finish()
    }
}
