//! An ordered pipeline of operations, with a result for each.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use futures::Stream;

use super::chain::{Chain, MAX_CHAIN};
use super::operation::Operation;
use super::work_queues::WorkQueues;
use crate::error::{Error, ErrorKind, Result};
use crate::sync::{Acquire, Permit};
use crate::work::{Completion, Failure, Report, Request, Status, Work};

/// While this many requests are in flight, a shorter chain waits for more.
const MIN_CHAIN: usize = 8;

/// Operations that are posted in the order in which they were pushed, and a `Stream` of their
/// results in that order. [`QueuePair::pipeline`](crate::QueuePair::pipeline) makes one.
///
/// Use it as you would a `FuturesOrdered`: push some requests, and push another for each result.
/// The stream yields `None` whenever the pipeline is empty, and goes on after another push.
///
/// Requests are posted in chains, each with one doorbell and one completion entry. With 16 or more
/// in the pipeline, a chain has 8 to 32 of them. Only a chain's last [`Completion`] has the optional
/// [`Fields`](crate::Fields). Other tasks may use the queue pair meanwhile.
///
/// # Errors
///
/// If a request fails, the queue pair has failed. That request and each one after it yields a
/// [`Failure`] with the cause, and hands its buffers back.
///
/// # Cancel safety
///
/// Cancelling a wait for the next result loses nothing. Dropping the pipeline drops the requests
/// that have not been posted. The others run to their end, and their buffers are dropped then.
#[must_use = "a pipeline posts its last requests only when polled"]
pub struct Pipeline<'a> {
    queues: &'a WorkQueues,
    /// How many requests are in `unposted`, `posted` and `finished` together.
    len: usize,
    unposted: Chain,
    /// The place among those who wait, while other tasks fill the send queue.
    acquire: Option<Acquire<'a>>,
    /// Each chain's length, with its operation or the reason why it could not be posted.
    posted: VecDeque<(usize, Result<Operation<'a>, Failure<Work>>)>,
    /// The rest of the chain that finished last.
    finished: VecDeque<Request>,
    outcome: Outcome,
    spare_chains: Vec<Vec<Request>>,
}

/// How the requests of a finished chain ended.
enum Outcome {
    /// This is the report of the chain's last request.
    Succeeded(Report),
    Failed(Box<FailedChain>),
}

struct FailedChain {
    error: Error,
    /// How many results are left. If the device may still have the buffers, they have no requests.
    remaining: usize,
    /// How many of those are successes, which come first.
    succeeded: usize,
    /// The status of the next failure.
    status: Option<Status>,
}

impl<'a> Pipeline<'a> {
    pub(super) fn new(queues: &'a WorkQueues) -> Self {
        Self {
            queues,
            len: 0,
            unposted: Chain::new(),
            acquire: None,
            posted: VecDeque::new(),
            finished: VecDeque::new(),
            outcome: Outcome::Succeeded(Report::new(Status::SUCCESS)),
            spare_chains: Vec::new(),
        }
    }

    /// How many requests have been pushed whose results have not been taken.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether every result has been taken.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// How many more requests can be pushed now. A pipeline holds the queue pair's
    /// [`send_depth`](crate::QueuePairOptions::send_depth).
    #[inline]
    pub fn room(&self) -> usize {
        self.queues.rules.send_depth - self.len
    }

    /// Appends a request, or each request of a batch. It is posted when its chain is full, when the
    /// pipeline is polled and has to wait for it, or by [`post`](Self::post).
    ///
    /// # Errors
    ///
    /// `WouldBlock` if there is too little [`room`](Self::room), and otherwise as for
    /// [`execute`](crate::QueuePair::execute) when the work cannot be posted. Nothing was appended,
    /// and the [`Failure`] hands the work back.
    #[inline(always)]
    pub fn push(&mut self, work: impl Into<Work>) -> Result<(), Failure<Work>> {
        let work = work.into();
        let count = work.requests().len();
        if count > self.room() {
            return Err(self.refuse(work));
        }
        self.unposted.push(self.queues, work)?;
        self.len += count;
        // Half of the requests make a chain, so that the device has one while the next is built.
        if self.acquire.is_some()
            || self.unposted.len() >= (self.len / 2).clamp(MIN_CHAIN, MAX_CHAIN)
        {
            self.post();
        }
        Ok(())
    }

    #[cold]
    fn refuse(&self, work: Work) -> Failure<Work> {
        let error = self.queues.check_fully(&work).err().unwrap_or_else(|| {
            let message = "the pipeline holds `send_depth` requests; take some results first";
            Error::new(ErrorKind::WouldBlock, message)
        });
        Failure::new(error, work)
    }

    /// Posts what has been pushed now, if the send queue has room for it. Call this before waiting
    /// for anything but the pipeline itself.
    #[inline(never)]
    pub fn post(&mut self) {
        // Any wait for room was for a shorter chain.
        self.acquire = None;
        let (state, count) = (&*self.queues.state, self.unposted.len());
        if count == 0 {
            return;
        }
        if let Some(cause) = state.cause.get() {
            let failure = Failure::new(cause.clone(), self.unposted.take(|| None).0);
            self.posted.push_back((count, Err(failure)));
        } else if let Some(permit) = state.send_slots.try_acquire(count) {
            self.post_with(permit);
        }
    }

    fn post_with(&mut self, permit: Permit) {
        let count = self.unposted.len();
        let operation = self.unposted.post(self.queues, permit, || self.spare_chains.pop());
        self.posted.push_back((count, operation));
    }

    /// Posts the only requests that the pipeline has, waiting its turn for room.
    fn poll_post(&mut self, waker: &Waker) -> Poll<()> {
        let (state, count) = (&*self.queues.state, self.unposted.len());
        if self.acquire.is_none() {
            self.post();
        }
        if self.unposted.is_empty() {
            return Poll::Ready(());
        }
        let acquire = self.acquire.get_or_insert_with(|| state.send_slots.semaphore.acquire(count));
        if acquire.poll(waker).is_ready() {
            self.acquire = None;
            self.post_with(state.send_slots.take_slot());
        } else if state.cause.get().is_some() {
            self.post();
        } else {
            return Poll::Pending;
        }
        Poll::Ready(())
    }

    /// Yields the next result where that is not a success from the middle of a chain.
    #[inline(never)]
    fn poll_chain(&mut self, cx: &mut Context<'_>) -> Poll<Option<<Self as Stream>::Item>> {
        if self.is_empty() {
            return Poll::Ready(None);
        }
        let result = loop {
            if let Some(result) = self.take_finished() {
                break result;
            }
            match ready!(self.poll_oldest(cx)) {
                (1, result) => break result,
                (count, result) => self.unpack(count, result),
            }
        };
        self.len -= 1;
        Poll::Ready(Some(result))
    }

    fn poll_oldest(&mut self, cx: &mut Context<'_>) -> Poll<(usize, <Self as Stream>::Item)> {
        if self.posted.is_empty() {
            ready!(self.poll_post(cx.waker()));
        }
        if let Some((count, Ok(operation))) = self.posted.front_mut() {
            let count = *count;
            if let Poll::Ready(result) = Pin::new(operation).poll(cx) {
                self.posted.pop_front();
                return Poll::Ready((count, result));
            }
            let unposted = self.unposted.len();
            if unposted >= MIN_CHAIN || self.len - unposted < MIN_CHAIN {
                self.post();
            }
            return Poll::Pending;
        }
        let Some((count, Err(failure))) = self.posted.pop_front() else {
            unreachable!("a pipeline that is not empty has a chain")
        };
        Poll::Ready((count, Err(failure)))
    }

    fn unpack(&mut self, count: usize, result: Result<Completion, Failure<Work>>) {
        let (outcome, work) = match result {
            Ok(Completion { report, work }) => (Outcome::Succeeded(report), Some(work)),
            Err(failure) => {
                let failed = FailedChain {
                    error: failure.error().clone(),
                    remaining: count,
                    succeeded: failure.completed(),
                    status: failure.status(),
                };
                (Outcome::Failed(Box::new(failed)), failure.into_inner())
            }
        };
        let requests = work.map(Work::into_requests).unwrap_or_default();
        let emptied = Vec::from(std::mem::replace(&mut self.finished, requests.into()));
        self.spare_chains.extend((emptied.capacity() > 0).then_some(emptied));
        self.outcome = outcome;
    }

    fn take_finished(&mut self) -> Option<<Self as Stream>::Item> {
        let work = self.finished.pop_front().map(Work::from);
        let failed = match &mut self.outcome {
            Outcome::Succeeded(last) => {
                let report =
                    if self.finished.is_empty() { *last } else { Report::new(Status::SUCCESS) };
                return Some(Ok(Completion { report, work: work? }));
            }
            Outcome::Failed(failed) => failed,
        };
        failed.remaining = failed.remaining.checked_sub(1)?;
        let Some(work) = work else {
            return Some(Err(Failure::empty_handed(failed.error.clone())));
        };
        if failed.succeeded > 0 {
            failed.succeeded -= 1;
            return Some(Ok(Completion { report: Report::new(Status::SUCCESS), work }));
        }
        let failure = Failure::new(failed.error.clone(), work);
        Some(Err(match &mut failed.status {
            Some(status) => failure.with_status(std::mem::replace(status, Status::FLUSHED), 0),
            None => failure,
        }))
    }

    /// Takes the next result if it is a success from the middle of a chain, as most are.
    #[inline(always)]
    fn take_unsignalled(&mut self) -> Option<Request> {
        if self.finished.len() < 2 || !matches!(self.outcome, Outcome::Succeeded(_)) {
            return None;
        }
        self.len -= 1;
        self.finished.pop_front()
    }
}

impl Stream for Pipeline<'_> {
    type Item = Result<Completion, Failure<Work>>;

    #[inline(always)]
    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        match this.take_unsignalled() {
            Some(request) => {
                let report = Report::new(Status::SUCCESS);
                Poll::Ready(Some(Ok(Completion { report, work: request.into() })))
            }
            None => this.poll_chain(cx),
        }
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.len, Some(self.len))
    }
}

impl fmt::Debug for Pipeline<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unposted = self.unposted.len();
        f.debug_struct("Pipeline").field("len", &self.len).field("unposted", &unposted).finish()
    }
}
