//! A transfer whose caller chooses the queue pair for each slice.

use std::fmt;
use std::marker::PhantomData;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use super::job::Job;
use super::plan::{Cursor, Plan};
use super::{Page, Progress};
use crate::buffer::{Buffer, RemoteMemory};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::memory::{Affinity, SharedLease};
use crate::queue::{QueuePair, WeakQueuePair};
use crate::work::Failure;

/// A [`Transfer`](crate::Transfer) that has been checked, and whose pages are claimed, for a
/// scheduler that chooses the queue pair of each slice. rdma-async's `Peer` is built on this.
///
/// A slice that fails is given out again. Its first attempt may still land later, so the scheduler
/// must have the peer end that queue pair before it sends the notice or reports success.
///
/// Dropping this is like cancelling a [`RunningTransfer`](crate::RunningTransfer).
pub struct SlicedTransfer<'a> {
    job: Job,
    plan: Plan,
    leases: Vec<SharedLease>,
    unposted: u64,
    in_flight: FuturesUnordered<BoxFuture<'static, Outcome>>,
    /// The queue pairs that slices were posted on, and that still exist.
    pairs: Vec<WeakQueuePair>,
    memories: PhantomData<&'a ()>,
}

type SliceResult = Result<(), Failure<()>>;

struct Outcome {
    batch: Cursor,
    tag: u64,
    len: usize,
    result: SliceResult,
}

impl SlicedTransfer<'_> {
    /// The length of the longest request, and so of the shortest full slice.
    pub const PIECE: usize = 64 << 10;

    pub(super) fn new(job: Job, pages: Vec<Page>) -> Result<Self, Failure<Progress>> {
        let plan = Plan::new(pages, Self::PIECE);
        let claimed = match job.immediate {
            Some(_) => Err(Error::invalid(
                "a slice may be sent twice, so it cannot carry an immediate value; use `with_notice`",
            )),
            None => job.claim(plan.pages()),
        };
        let leases =
            claimed.map_err(|error| Failure::new(error, Progress::new(&job, &plan, None)))?;
        let unposted = plan.pages().iter().map(|page| page.len() as u64).sum();
        let (in_flight, pairs, memories) = Default::default();
        Ok(Self { job, plan, leases, unposted, in_flight, pairs, memories })
    }

    /// The peer's memories, in the order in which [`post`](Self::post) takes their keys.
    pub fn remotes(&self) -> impl Iterator<Item = RemoteMemory> {
        let regions = self.job.regions.iter();
        regions.map(|it| it.descriptor.clone().unwrap_or_else(|| it.remote.into()))
    }

    /// How well `device` is placed to reach the first of the local memories.
    pub fn affinity(&self, device: &Device) -> Affinity {
        self.job.regions.first().map_or(Affinity::Near, |it| it.lender.affinity(device))
    }

    /// How many bytes are neither done nor in flight.
    pub fn unposted(&self) -> u64 {
        self.unposted
    }

    /// Posts the next slice on `pair`, and returns its length. That is at most `len`, rounded up by
    /// less than a [piece](Self::PIECE). The local memories are registered in the queue pair's
    /// domain if they are not yet. The slice leaves at the next [poll](Self::poll_slice).
    ///
    /// # Errors
    ///
    /// Fails if a memory cannot be registered, or if there is not one key for each of the
    /// [remotes](Self::remotes). Nothing is posted then.
    pub fn post(&mut self, pair: &QueuePair, keys: &[u32], len: usize, tag: u64) -> Result<usize> {
        let Self { job, plan, leases, .. } = self;
        if keys.len() != job.regions.len() {
            return Err(Error::invalid("a slice needs one key for each remote memory"));
        }
        if !self.pairs.iter().any(|known| known.is(pair)) {
            job.regions.iter().try_for_each(|it| it.lender.register_in(pair.domain()))?;
            self.pairs.retain(|known| known.upgrade().is_some());
            self.pairs.push(pair.downgrade());
        }
        let (mut requests, mut posted) = (Vec::new(), 0);
        let batch = plan.next_batch((pair.send_depth() / 4).max(1), len.max(1), |piece| {
            let region = piece.region();
            requests.push(job.request(&leases[region], piece, pair.domain(), keys[region]));
            posted += piece.len();
        });
        if let Some(batch) = batch {
            let pair = pair.clone();
            let slice = async move {
                let result = pair.execute(requests).await;
                let result = result.map(drop).map_err(|failure| failure.and_then(|_| Some(())));
                Outcome { batch, tag, len: posted, result }
            };
            self.in_flight.push(slice.boxed());
            self.unposted -= posted as u64;
        }
        Ok(posted)
    }

    /// Gives the tag and the result of the next slice that ends, or `None` if no slice
    /// is in flight.
    pub fn poll_slice(&mut self, cx: &mut Context<'_>) -> Poll<Option<(u64, SliceResult)>> {
        let Some(Outcome { batch, tag, len, result }) = ready!(self.in_flight.poll_next_unpin(cx))
        else {
            return Poll::Ready(None);
        };
        if result.is_ok() {
            self.plan.complete(batch, None);
        } else {
            self.plan.retry(batch);
            self.unposted += len as u64;
        }
        Poll::Ready(Some((tag, result)))
    }

    /// Whether the transfer has a notice that the target is not known to have.
    pub fn has_notice(&self) -> bool {
        self.job.notice.is_some()
    }

    /// Makes one attempt at sending the notice, from a `buffer` that holds 256 bytes. The target
    /// recognises a repeat.
    ///
    /// # Errors
    ///
    /// Fails as the SEND does.
    ///
    /// # Cancel safety
    ///
    /// The notice may have been sent. Calling this again is harmless.
    pub async fn send_notice(&mut self, pair: &QueuePair, buffer: Buffer) -> Result<()> {
        if let Some(notice) = &mut self.job.notice {
            let request = notice.request(buffer, Instant::now())?;
            pair.execute(request).await?;
            self.job.notice = None;
        }
        Ok(())
    }

    /// What is known to be done, from which the transfer can be [resumed](Progress::resume).
    pub fn progress(&self) -> Progress {
        Progress::new(&self.job, &self.plan, None)
    }
}

impl Drop for SlicedTransfer<'_> {
    fn drop(&mut self) {
        self.in_flight.clear();
        for lease in self.leases.drain(..) {
            let pairs = self.pairs.iter().filter_map(WeakQueuePair::upgrade);
            lease.abandon(pairs.map(|pair| pair.abandoned().clone()));
        }
    }
}

impl fmt::Debug for SlicedTransfer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SlicedTransfer")
            .field("unposted", &self.unposted)
            .field("slices", &self.in_flight.len())
            .finish()
    }
}
