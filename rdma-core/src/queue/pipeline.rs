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
use crate::sync::Acquire;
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
/// [`Fields`](crate::Fields). Other tasks may use the queue pair meanwhile, and chains are shorter
/// while they fill its send queue.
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
    /// The send depth, less the requests in `unposted`, `waiting`, `posted` and `finished`.
    room: usize,
    /// A push does not consider posting while `unposted` is shorter than this.
    chain_len: usize,
    unposted: Chain,
    /// While other tasks fill the send queue: the chain before `unposted`, and its place among those
    /// who wait. It takes no more requests, since a wait for more room would start from the back.
    waiting: Option<(Chain, Acquire<'a>)>,
    /// Each chain's length, with its operation or the reason why it could not be posted.
    posted: VecDeque<(usize, Result<Operation<'a>, Failure<Work>>)>,
    /// The rest of the chain that finished last.
    finished: VecDeque<Request>,
    /// How many of those succeeded. They come first.
    successes: usize,
    /// The report of that chain's last success.
    last_report: Report,
    failures: Option<Failures>,
    spare_chains: Vec<Vec<Request>>,
}

/// The requests of a finished chain that failed.
struct Failures {
    error: Error,
    /// How many are left. If the device may still have their buffers, they are not in `finished`.
    count: usize,
    /// The status of the next one.
    status: Option<Status>,
}

impl<'a> Pipeline<'a> {
    pub(super) fn new(queues: &'a WorkQueues) -> Self {
        Self {
            queues,
            room: queues.rules.send_depth,
            chain_len: MIN_CHAIN,
            unposted: Chain::new(),
            waiting: None,
            posted: VecDeque::new(),
            finished: VecDeque::new(),
            successes: 0,
            last_report: Report::new(Status::SUCCESS),
            failures: None,
            spare_chains: Vec::new(),
        }
    }

    /// How many requests have been pushed whose results have not been taken.
    #[inline]
    pub fn len(&self) -> usize {
        self.queues.rules.send_depth - self.room
    }

    /// Whether every result has been taken.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How many more requests can be pushed now. A pipeline holds the queue pair's
    /// [`send_depth`](crate::QueuePairOptions::send_depth).
    #[inline]
    pub fn room(&self) -> usize {
        self.room
    }

    /// How many of the requests have not been posted. After [`post`](Self::post) there are some only
    /// if other tasks fill the send queue, and polling the pipeline then posts them.
    #[inline]
    pub fn unposted(&self) -> usize {
        self.unposted.len() + self.waiting.as_ref().map_or(0, |(chain, _)| chain.len())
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
        match work.into().into_single() {
            Ok(request) if self.room > 0 => {
                self.unposted.push_one(self.queues, request).map_err(|refused| *refused)?;
                self.room -= 1;
            }
            Ok(request) => self.push_any(request.into())?,
            Err(batch) => self.push_any(batch.into())?,
        }
        if self.unposted.len() >= self.chain_len {
            self.post_if_due();
        }
        Ok(())
    }

    /// Half of the requests make a chain, so that the device has one while the next is built.
    #[inline(never)]
    fn post_if_due(&mut self) {
        self.chain_len = self.len().div_ceil(2).clamp(MIN_CHAIN, MAX_CHAIN);
        if self.unposted.len() >= self.chain_len {
            self.post();
        }
    }

    #[cold]
    fn push_any(&mut self, work: Work) -> Result<(), Failure<Work>> {
        let count = work.requests().len();
        if count <= self.room() {
            return self.unposted.push(self.queues, work).map(|()| self.room -= count);
        }
        let error = self.queues.check_fully(&work).err().unwrap_or_else(|| {
            let message = "the pipeline holds `send_depth` requests; take some results first";
            Error::new(ErrorKind::WouldBlock, message)
        });
        Err(Failure::new(error, work))
    }

    /// Posts what has been pushed now, if the send queue has room for it. Call this before waiting
    /// for anything but the pipeline itself.
    #[inline(never)]
    pub fn post(&mut self) {
        self.chain_len = MIN_CHAIN;
        if self.waiting.is_some() && !self.post_waiting(Acquire::try_collect) {
            return;
        }
        let (queues, count) = (self.queues, self.unposted.len());
        if count == 0 {
            return;
        }
        if let Some(cause) = queues.state.cause.get() {
            let failure = Failure::new(cause.clone(), self.unposted.take(|| None).0);
            self.posted.push_back((count, Err(failure)));
        } else if let Some(permit) = queues.state.send_slots.try_acquire(count) {
            let operation = self.unposted.post(queues, permit, || self.spare_chains.pop());
            self.posted.push_back((count, operation));
        }
    }

    /// Posts the waiting chain if it `has_room`, or fails it if the queue pair has failed. Returns
    /// false if it still waits.
    #[cold]
    fn post_waiting(&mut self, has_room: impl FnOnce(&mut Acquire<'a>) -> bool) -> bool {
        let (queues, Some((chain, acquire))) = (self.queues, &mut self.waiting) else {
            return true;
        };
        let count = chain.len();
        let operation = if has_room(acquire) {
            chain.post(queues, queues.state.send_slots.take_slot(), || Some(Vec::new()))
        } else if let Some(cause) = queues.state.cause.get() {
            Err(Failure::new(cause.clone(), chain.take(|| Some(Vec::new())).0))
        } else {
            return false;
        };
        self.spare_chains.extend(self.waiting.take().and_then(|(chain, _)| chain.into_spare()));
        self.posted.push_back((count, operation));
        true
    }

    /// Posts the pipeline's first chain, waiting its turn for room.
    fn poll_post(&mut self, waker: &Waker) -> Poll<()> {
        self.post();
        if !self.posted.is_empty() {
            return Poll::Ready(());
        }
        self.waiting.get_or_insert_with(|| {
            // A future keeps its room until it is polled again, which may be after this pipeline has
            // finished. So the chain is cut to the room that there is. If there is none, it waits for
            // half of the queue, as a sink does, since single requests would each cost a round trip.
            let room = &self.queues.state.send_slots.semaphore;
            let half = self.queues.rules.send_depth / 2;
            let len = Some(room.available()).filter(|&free| free > 0).unwrap_or(half);
            let len = len.clamp(1, self.unposted.len());
            let rest = self.unposted.split_off(len, self.spare_chains.pop().unwrap_or_default());
            (std::mem::replace(&mut self.unposted, rest), room.acquire(len))
        });
        match self.post_waiting(|acquire| acquire.poll(waker).is_ready()) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }
    }

    /// Waits until the next result is in `finished` or `failures`, unless the pipeline is empty.
    #[inline(never)]
    fn poll_chain(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.is_empty() && self.failures.is_none() {
            let (count, result) = ready!(self.poll_oldest(cx));
            self.unpack(count, result);
        }
        Poll::Ready(())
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
            if unposted >= MIN_CHAIN || self.len() - unposted < MIN_CHAIN {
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
        let work;
        (self.successes, self.last_report, work) = match result {
            Ok(Completion { report, work }) => (count, report, Some(work)),
            Err(failure) => {
                let (error, status) = (failure.error().clone(), failure.status());
                let successes = failure.completed();
                self.failures = Some(Failures { error, count: count - successes, status });
                (successes, Report::new(Status::SUCCESS), failure.into_inner())
            }
        };
        match work.map(Work::into_single) {
            Some(Ok(request)) => self.finished.push_back(request),
            Some(Err(batch)) => {
                let emptied = Vec::from(std::mem::replace(&mut self.finished, batch.into()));
                self.spare_chains.extend((emptied.capacity() > 0).then_some(emptied));
            }
            None => {}
        }
    }

    #[cold]
    fn take_failure(&mut self) -> Option<Failure<Work>> {
        let Failures { error, count, status } = self.failures.take()?;
        self.room += 1;
        if count > 1 {
            let status = status.map(|_| Status::FLUSHED);
            self.failures = Some(Failures { error: error.clone(), count: count - 1, status });
        }
        Some(match (self.finished.pop_front(), status) {
            (Some(request), Some(status)) => {
                Failure::new(error, request.into()).with_status(status, 0)
            }
            (Some(request), None) => Failure::new(error, request.into()),
            (None, _) => Failure::empty_handed(error),
        })
    }
}

impl Stream for Pipeline<'_> {
    type Item = Result<Completion, Failure<Work>>;

    // The calls here return no request, so that one can move straight to where the caller wants it.
    #[inline(always)]
    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        if this.successes == 0 {
            ready!(this.poll_chain(cx));
            if this.successes == 0 {
                return Poll::Ready(this.take_failure().map(Err));
            }
        }
        (this.successes, this.room) = (this.successes - 1, this.room + 1);
        let report =
            if this.successes == 0 { this.last_report } else { Report::new(Status::SUCCESS) };
        let request = this.finished.pop_front().expect("a success has its request");
        Poll::Ready(Some(Ok(Completion { report, work: request.into() })))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.len(), Some(self.len()))
    }
}

impl fmt::Debug for Pipeline<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unposted = self.unposted();
        f.debug_struct("Pipeline").field("len", &self.len()).field("unposted", &unposted).finish()
    }
}
