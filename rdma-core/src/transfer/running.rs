//! Keeps a transfer's batches in flight on its queue pairs.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures::FutureExt;

use super::plan::{Cursor, Plan};
use super::request::{Job, Notice};
use super::{Page, Progress};
use crate::buffer::{Buffers, RemoteRegion};
use crate::error::Error;
use crate::memory::{Purpose, SharedLease};
use crate::queue::{Operation, QueuePair};
use crate::work::{Failure, Request, Work};

/// How many batches are in flight on each queue pair. Together they fill at most its send queue.
const WINDOW: usize = 4;
/// Passes over the queue pairs in one poll, after which other tasks get to run.
const ROUNDS: usize = 2 * WINDOW;

/// The future of a [`Transfer`](crate::Transfer).
///
/// # Errors
///
/// A page outside either memory, or one that is in use, fails it before any byte moves. After a
/// failure on one connection it posts no more, waits for what is in flight on the others, and hands
/// back its [`Progress`].
///
/// # Cancel safety
///
/// Cancelling does not block. Nothing more is posted, but what has been runs to its end, and keeps
/// the transfer's pages in use until the memory has [settled](crate::LocalMemory::settled).
#[must_use = "a transfer is posted only when polled"]
pub struct RunningTransfer<'a> {
    lanes: Vec<Lane<'a>>,
    work: Dispatcher<'a>,
    phase: Phase,
}

enum Phase {
    New,
    Running(SharedLease),
    Ended,
}

/// One queue pair's share of the transfer.
struct Lane<'a> {
    pair: &'a QueuePair,
    /// The batches in the order of posting, of which only the last can still be waiting for room.
    /// The write that carries the immediate value has no cursor.
    in_flight: VecDeque<(Option<Cursor>, Operation<'a>)>,
    has_notified: bool,
}

/// Hands out batches and takes their results.
struct Dispatcher<'a> {
    job: Job<'a>,
    plan: Plan,
    failure: Option<Error>,
    /// The emptied list of a finished batch, which the next batch reuses.
    spare: Vec<Request>,
}

impl<'a> RunningTransfer<'a> {
    pub(super) fn new(
        job: Job<'a>,
        plan: Plan,
        pairs: impl Iterator<Item = &'a QueuePair>,
    ) -> Self {
        let lane = |pair| Lane { pair, in_flight: VecDeque::new(), has_notified: false };
        let work = Dispatcher { job, plan, failure: None, spare: Vec::new() };
        Self { lanes: pairs.map(lane).collect(), work, phase: Phase::New }
    }

    /// What was known to be done at the last poll. Await the transfer by `&mut` to ask this after
    /// a timeout.
    pub fn progress(&self) -> Progress {
        self.work.plan.progress()
    }

    fn end(&mut self) {
        self.lanes.iter_mut().for_each(|lane| lane.in_flight.clear());
        if let Phase::Running(lease) = std::mem::replace(&mut self.phase, Phase::Ended) {
            lease.abandon(self.lanes.iter().map(|lane| lane.pair.abandoned().clone()));
        }
    }

    fn fail(&mut self, error: Error) -> Poll<<Self as Future>::Output> {
        self.end();
        Poll::Ready(Err(Failure::new(error, self.progress())))
    }
}

impl Future for RunningTransfer<'_> {
    type Output = Result<(), Failure<Progress>>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let is_new = matches!(this.phase, Phase::New);
        if is_new {
            let pairs = this.lanes.iter().map(|lane| lane.pair);
            match this.work.job.admit(this.work.plan.pages(), pairs) {
                Ok(lease) => this.phase = Phase::Running(SharedLease::new(lease)),
                Err(error) => return this.fail(error),
            }
        }
        let Phase::Running(lease) = &this.phase else {
            panic!("a transfer was polled after it finished");
        };
        for _ in 0..ROUNDS {
            let step = |moved, lane: &mut Lane<'_>| lane.step(&mut this.work, lease, cx) | moved;
            if this.lanes.iter_mut().fold(false, step) {
                continue;
            } else if this.lanes.iter().any(|lane| !lane.in_flight.is_empty()) {
                return Poll::Pending;
            } else if is_new {
                // A loop of transfers that finish at once must not starve other tasks.
                break;
            } else if let Some(error) = this.work.failure.take() {
                return this.fail(error);
            }
            this.end();
            return Poll::Ready(Ok(()));
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

impl Lane<'_> {
    /// Takes results and posts at most one batch. Returns whether there may be more to do; if not,
    /// the waker is registered for whatever is in flight.
    fn step(
        &mut self,
        work: &mut Dispatcher<'_>,
        lease: &SharedLease,
        cx: &mut Context<'_>,
    ) -> bool {
        while let Some((batch, oldest)) = self.in_flight.front_mut()
            && let Poll::Ready(result) = oldest.poll_unpin(cx)
        {
            work.settle(*batch, result.map(|completion| completion.into_work()));
            self.in_flight.pop_front();
        }
        if self.in_flight.back().is_none_or(|(_, newest)| newest.is_posted()) {
            let Some((batch, requests)) = self.next(work, lease) else { return false };
            self.in_flight.push_back((batch, self.pair.execute(requests)));
        }
        let Some((batch, newest)) = self.in_flight.back_mut() else { return false };
        let Poll::Ready(result) = newest.poll_unpin(cx) else { return newest.is_posted() };
        work.settle(*batch, result.map(|completion| completion.into_work()));
        self.in_flight.pop_back();
        true
    }

    fn next(
        &mut self,
        work: &mut Dispatcher<'_>,
        lease: &SharedLease,
    ) -> Option<(Option<Cursor>, Work)> {
        let Dispatcher { job, plan, failure, spare } = work;
        if failure.is_some() || self.in_flight.len() == WINDOW {
            return None;
        }
        let limit = (self.pair.send_depth() / WINDOW).max(1);
        if let Some(batch) = plan.next_batch(limit, |piece| spare.push(request(job, lease, piece)))
        {
            return Some((Some(batch), std::mem::take(spare).into()));
        }
        let Some(Notice::PerConnection(value)) = job.notice else { return None };
        let notice = || Request::write(Buffers::default(), job.remote).with_immediate(value);
        (!std::mem::replace(&mut self.has_notified, true)).then(|| (None, notice().into()))
    }
}

fn request(job: &Job<'_>, lease: &SharedLease, piece: Page) -> Request {
    // SAFETY: the piece is from the pages that the lease claims, and the plan yields each piece
    // once. The request only goes to a queue pair, and is dropped unseen when it comes back. It
    // writes the buffer only if the claim is a destination, whose pages do not overlap.
    #[allow(unsafe_code)]
    let buffer = unsafe { lease.view(piece.local(), piece.len() as u32) };
    let address = job.remote.address().wrapping_add(piece.remote());
    let remote = RemoteRegion::new(address, piece.len() as u64, job.remote.key());
    match (job.purpose, job.notice) {
        (Purpose::Destination, _) => Request::read(buffer, remote),
        (_, Some(Notice::PerPage(value))) => Request::write(buffer, remote).with_immediate(value),
        _ => Request::write(buffer, remote),
    }
}

impl Dispatcher<'_> {
    fn settle(&mut self, batch: Option<Cursor>, result: Result<Work, Failure<Work>>) {
        match (batch, result) {
            (Some(batch), Ok(work)) => {
                self.plan.complete(batch);
                self.spare = work.into_requests();
                self.spare.clear();
            }
            (None, Ok(_)) => {}
            (_, Err(failure)) => {
                if let Some(batch) = batch {
                    self.plan.complete_partly(batch, failure.completed());
                }
                self.failure.get_or_insert(failure.into());
            }
        }
    }
}

impl Drop for RunningTransfer<'_> {
    fn drop(&mut self) {
        self.end();
    }
}

impl fmt::Debug for RunningTransfer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RunningTransfer")
            .field("pages", &self.work.plan.pages().len())
            .field("connections", &self.lanes.len())
            .finish()
    }
}
