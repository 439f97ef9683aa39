//! Keeps a transfer's batches in flight on its queue pairs.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use futures::{FutureExt, Stream};

use super::job::{Immediate, Job};
use super::plan::{Cursor, Plan};
use super::{Page, Progress, notice};
use crate::buffer::Buffers;
use crate::error::{Error, Result};
use crate::memory::{Purpose, SharedLease};
use crate::queue::{Operation, QueuePair};
use crate::work::{Failure, Request, Work};

/// How many batches are in flight on each queue pair. Together they fill at most its send queue.
const WINDOW: usize = 4;
/// A batch takes no further request once it is this long.
const BATCH_LEN: usize = 1 << 20;
/// Passes over the queue pairs in one poll, after which other tasks get to run.
const ROUNDS: usize = 2 * WINDOW;

/// The future of a [`Transfer`](crate::Transfer). It makes progress only while it is polled.
///
/// A page that is read is free for other uses as soon as its batch has finished.
///
/// # Errors
///
/// A page outside either memory, or one that is in use, fails it before any byte moves, and the
/// error gives that page's index. After a failure on one connection it posts no more, waits for
/// what is in flight on the others, and hands back its [`Progress`], from which it can be
/// [resumed](Progress::resume).
///
/// # Cancel safety
///
/// Cancelling does not block. Nothing more is posted, but what has been runs to its end, and keeps
/// the transfer's pages in use until the memory has [settled](crate::LocalMemory::settled).
#[must_use = "a transfer is posted only when polled"]
pub struct RunningTransfer<'a> {
    stripes: Vec<Stripe<'a>>,
    scheduler: Scheduler,
    phase: Phase<'a>,
}

enum Phase<'a> {
    New,
    Data,
    /// All of the data is in place, and the notice is posted on the first queue pair.
    Notice(Box<Operation<'a>>),
    Ended,
}

/// One queue pair's share of the transfer.
struct Stripe<'a> {
    index: usize,
    pair: &'a QueuePair,
    /// The batches in the order of posting, of which only the last can still be waiting for room.
    /// The write that carries the immediate value has no cursor.
    in_flight: VecDeque<(Option<Cursor>, Operation<'a>)>,
    has_sent_immediate: bool,
}

/// Hands out batches and takes their results.
struct Scheduler {
    job: Job,
    plan: Plan,
    /// One for each of the job's regions, while the data moves.
    leases: Vec<SharedLease>,
    /// The first failure, and the index of its queue pair.
    failure: Option<(Error, usize)>,
    /// The indices of pages that have finished, once somebody has asked for them.
    finished_pages: Option<VecDeque<usize>>,
    /// The emptied list of a finished batch, which the next batch reuses.
    spare: Vec<Request>,
}

impl<'a> RunningTransfer<'a> {
    pub(super) fn new(job: Job, plan: Plan, pairs: impl Iterator<Item = &'a QueuePair>) -> Self {
        let stripe = |(index, pair)| Stripe {
            index,
            pair,
            in_flight: VecDeque::new(),
            has_sent_immediate: false,
        };
        let (leases, failure, finished_pages, spare) = Default::default();
        let scheduler = Scheduler { job, plan, leases, failure, finished_pages, spare };
        Self { stripes: pairs.enumerate().map(stripe).collect(), scheduler, phase: Phase::New }
    }

    /// What was known to be done at the last poll. Await the transfer by `&mut` to ask this after
    /// a timeout.
    pub fn progress(&self) -> Progress {
        let Scheduler { job, plan, failure, .. } = &self.scheduler;
        Progress::new(job, plan, failure.as_ref().map(|failure| failure.1))
    }

    /// Runs the transfer as a stream, which gives the index of each page once all of that page has
    /// arrived. A page that was read can then be used, while later ones are still moving.
    ///
    /// Pages may finish in any order. The stream ends with the transfer, and its last item is the
    /// failure if there is one. It replaces awaiting the transfer.
    ///
    /// # Cancel safety
    ///
    /// Dropping the stream, or a wait for its next item, loses nothing: call this again to go on.
    ///
    /// # Examples
    ///
    /// ```
    /// use futures::TryStreamExt;
    /// use rdma_core::*;
    ///
    /// const LAYER: usize = 1 << 20;
    ///
    /// async fn load(memory: &LocalMemory<Mapping>, from: RemoteRegion, pair: &QueuePair) -> Result<()> {
    ///     let layers = (0..8).map(|layer| Page::new(layer * LAYER, (layer * LAYER) as u64, LAYER));
    ///     let mut transfer = Transfer::read(memory, from).pages(layers).over([pair]);
    ///     let mut arrivals = transfer.finished_pages();
    ///     while let Some(layer) = arrivals.try_next().await? {
    ///         memory.with_bytes(layer * LAYER..(layer + 1) * LAYER, |bytes| println!("{}", bytes[0]))?;
    ///     }
    ///     Ok(())
    /// }
    /// ```
    pub fn finished_pages(
        &mut self,
    ) -> impl Stream<Item = Result<usize, Failure<Progress>>> + Send + Unpin + use<'_, 'a> {
        self.scheduler.finished_pages.get_or_insert_default();
        futures::stream::poll_fn(move |cx| {
            // The data moves on even while pages wait to be taken, so that the link stays busy.
            let moved = self.poll_data(cx);
            if let Some(page) = self.scheduler.finished_pages.as_mut().and_then(VecDeque::pop_front)
            {
                return Poll::Ready(Some(Ok(page)));
            } else if matches!(self.phase, Phase::Ended) && matches!(moved, Poll::Ready(Ok(()))) {
                return Poll::Ready(None);
            }
            let moved = ready!(moved);
            self.poll_end(moved, cx).map(|ended| ended.err().map(Err))
        })
    }

    /// Starts the transfer if it is new. Ready once no data is in flight and none will be, with an
    /// error if the transfer could not start.
    fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let (scheduler, is_new) = (&mut self.scheduler, matches!(self.phase, Phase::New));
        if is_new {
            let pairs = Vec::from_iter(self.stripes.iter().map(|stripe| stripe.pair));
            scheduler.job.check_pairs(&pairs).map_err(Error::invalid)?;
            scheduler.leases = scheduler.job.claim(scheduler.plan.pages())?;
            self.phase = Phase::Data;
        } else if !matches!(self.phase, Phase::Data) {
            return Poll::Ready(Ok(()));
        }
        for _ in 0..ROUNDS {
            let step = |has_more, stripe: &mut Stripe<'_>| stripe.step(scheduler, cx) | has_more;
            if self.stripes.iter_mut().fold(false, step) {
                continue;
            } else if self.stripes.iter().any(|stripe| !stripe.in_flight.is_empty()) {
                return Poll::Pending;
            } else if is_new {
                // A loop of transfers that finish at once must not starve other tasks.
                break;
            }
            return Poll::Ready(Ok(()));
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Follows the data, whose outcome is `moved`, with the notice, and ends the transfer.
    fn poll_end(
        &mut self,
        moved: Result<()>,
        cx: &mut Context<'_>,
    ) -> Poll<<Self as Future>::Output> {
        self.release_pages();
        let ended = match (moved, &self.scheduler.failure) {
            (Ok(()), None) => ready!(self.poll_notice(cx)),
            (Ok(()), Some((error, _))) => Err(error.clone()),
            (Err(error), _) => Err(error),
        };
        self.phase = Phase::Ended;
        Poll::Ready(ended.map_err(|error| Failure::new(error, self.progress())))
    }

    fn poll_notice(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let job = &mut self.scheduler.job;
        if let (Phase::Data, Some(notice)) = (&self.phase, &mut job.notice) {
            let pair = self.stripes[0].pair;
            let buffer = job.regions[0].lender.small_buffer(pair.domain(), notice::MAX_LEN)?;
            let sending = pair.execute(notice.request(buffer, Instant::now())?);
            self.phase = Phase::Notice(Box::new(sending));
        }
        let Phase::Notice(sending) = &mut self.phase else { return Poll::Ready(Ok(())) };
        match ready!(sending.poll_unpin(cx)) {
            Ok(_) => job.notice = None,
            Err(failure) => {
                return Poll::Ready(Err(self
                    .scheduler
                    .failure
                    .insert((failure.into(), 0))
                    .0
                    .clone()));
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Gives the pages back, or leaves them to the requests that are still posted.
    fn release_pages(&mut self) {
        self.stripes.iter_mut().for_each(|stripe| stripe.in_flight.clear());
        for lease in self.scheduler.leases.drain(..) {
            lease.abandon(self.stripes.iter().map(|stripe| stripe.pair.abandoned().clone()));
        }
    }
}

impl Future for RunningTransfer<'_> {
    type Output = Result<(), Failure<Progress>>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        assert!(!matches!(this.phase, Phase::Ended), "a transfer was polled after it finished");
        let moved = ready!(this.poll_data(cx));
        this.poll_end(moved, cx)
    }
}

impl Stripe<'_> {
    /// Takes results and posts at most one batch. Returns whether there may be more to do; if not,
    /// the waker is registered for whatever is in flight.
    fn step(&mut self, scheduler: &mut Scheduler, cx: &mut Context<'_>) -> bool {
        while let Some((batch, oldest)) = self.in_flight.front_mut()
            && let Poll::Ready(result) = oldest.poll_unpin(cx)
        {
            scheduler.finish(self.index, *batch, result.map(|completion| completion.into_work()));
            self.in_flight.pop_front();
        }
        if self.in_flight.back().is_none_or(|(_, newest)| newest.is_posted()) {
            let Some((batch, requests)) = self.next(scheduler) else { return false };
            self.in_flight.push_back((batch, self.pair.execute(requests)));
        }
        let Some((batch, newest)) = self.in_flight.back_mut() else { return false };
        let Poll::Ready(result) = newest.poll_unpin(cx) else { return newest.is_posted() };
        scheduler.finish(self.index, *batch, result.map(|completion| completion.into_work()));
        self.in_flight.pop_back();
        true
    }

    fn next(&mut self, scheduler: &mut Scheduler) -> Option<(Option<Cursor>, Work)> {
        let Scheduler { job, plan, leases, failure, spare, .. } = scheduler;
        if failure.is_some() || self.in_flight.len() == WINDOW {
            return None;
        }
        let limit = (self.pair.send_depth() / WINDOW).max(1);
        let add = |piece: Page| {
            let (lease, key) = (&leases[piece.region()], job.regions[piece.region()].remote.key());
            spare.push(job.request(lease, piece, self.pair.domain(), key));
        };
        if let Some(batch) = plan.next_batch(limit, BATCH_LEN, add) {
            return Some((Some(batch), std::mem::take(spare).into()));
        }
        let Some(Immediate::PerConnection(value)) = job.immediate else { return None };
        let write = Request::write(Buffers::default(), job.regions.first()?.remote);
        (!std::mem::replace(&mut self.has_sent_immediate, true))
            .then(|| (None, write.with_immediate(value).into()))
    }
}

impl Scheduler {
    /// Takes the result of a batch on the queue pair with the index `stripe`.
    fn finish(
        &mut self,
        stripe: usize,
        batch: Option<Cursor>,
        result: Result<Work, Failure<Work>>,
    ) {
        let succeeded = match result {
            Ok(work) => {
                self.spare = work.into_requests();
                self.spare.clear();
                None
            }
            Err(failure) => {
                let succeeded = failure.completed();
                self.failure.get_or_insert((failure.into(), stripe));
                Some(succeeded)
            }
        };
        let Some(done) = batch.and_then(|batch| self.plan.complete(batch, succeeded)) else {
            return;
        };
        for piece in self.plan.between(done.clone()) {
            if self.job.regions[piece.region()].purpose == Purpose::Destination {
                // SAFETY: the piece's request has completed, and no other page overlaps it.
                #[allow(unsafe_code)]
                unsafe {
                    self.leases[piece.region()].release(piece.local_range());
                }
            }
        }
        if let Some(finished) = &mut self.finished_pages {
            finished.extend(self.plan.pages_finished_by(done));
        }
    }
}

impl Drop for RunningTransfer<'_> {
    fn drop(&mut self) {
        self.release_pages();
    }
}

impl fmt::Debug for RunningTransfer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RunningTransfer")
            .field("pages", &self.scheduler.plan.pages().len())
            .field("connections", &self.stripes.len())
            .finish()
    }
}
