//! What a transfer is to do, and what is left of it after a failure.

use std::fmt;
use std::marker::PhantomData;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use super::notice::{MAX_PAYLOAD, Notice};
use super::plan::{PIECE, Plan};
use super::{AsQueuePair, Page, RunningTransfer};
use crate::buffer::RemoteRegion;
use crate::error::{Error, Result};
use crate::memory::{Conflict, Lender, LocalMemory, Purpose, SharedLease, Storage};
use crate::queue::QueuePair;
use crate::work::Failure;

/// The longest page that can have its own immediate value. Such a page must go as one write, and
/// every device takes a write of this length.
const MAX_PAGE_WITH_IMMEDIATE: usize = 8 << 20;

/// A copy of any size between [`LocalMemory`] and a peer's exposed memory, as one future.
///
/// It is cut into requests of at most 1 MiB, which are posted in batches with one completion
/// each, four batches at a time on each connection. Pages may arrive in any order.
///
/// # Examples
///
/// ```
/// use rdma_core::*;
///
/// let domain = ProtectionDomain::new(&Device::open(Device::SOFT)?)?;
/// let (queue, _channel) = CompletionQueue::new(domain.device(), &CompletionQueueOptions::new())?;
/// # let pair = QueuePair::new(&domain, &queue, &QueuePairOptions::new())?;
/// # let peer = QueuePair::new(&domain, &queue, &QueuePairOptions::new())?;
/// # pair.connect(&peer.endpoint()?)?;
/// # peer.connect(&pair.endpoint()?)?;
/// let source = domain.register(b"abcdef".to_vec())?;
/// let target = domain.expose(vec![b'.'; 6], Access::WRITE)?;
/// let pages = [Page::new(0, 4, 2), Page::new(4, 0, 2)];
/// let transfer = Transfer::write(&source, target.remote()).pages(pages).over([&pair]);
/// # let mut transfer = transfer;
/// # let result = loop {
/// #     if let Some(result) = futures::FutureExt::now_or_never(&mut transfer) { break result }
/// # };
/// # result?;
/// // Once `transfer` has been awaited:
/// assert_eq!(target.revoke()?, b"ef..ab");
/// # Ok::<_, rdma_core::Error>(())
/// ```
#[must_use = "a transfer starts when the result of `over` is awaited"]
pub struct Transfer<'a> {
    job: Job,
    pages: Vec<Page>,
    /// The memories must not be released while the transfer may still start.
    memories: PhantomData<&'a Lender>,
}

/// All of a transfer except its pages.
#[derive(Clone, Default)]
pub(super) struct Job {
    /// Each page names one of these by its index.
    pub regions: Vec<Regions>,
    pub immediate: Option<Immediate>,
    pub notice: Option<Notice>,
    /// A mistake in building the transfer, which is reported when it is awaited.
    mistake: Option<&'static str>,
}

/// A local memory, and the remote region that it is copied to or from.
#[derive(Clone)]
pub(super) struct Regions {
    pub lender: Arc<Lender>,
    pub purpose: Purpose,
    pub remote: RemoteRegion,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Immediate {
    PerConnection(u32),
    PerPage(u32),
}

impl<'a> Transfer<'a> {
    /// Writes all of `memory` to the start of `remote`, or only some [`pages`](Self::pages).
    pub fn write<T: Storage>(memory: &'a LocalMemory<T>, remote: RemoteRegion) -> Self {
        Self::new(memory.lender(), Purpose::Source, remote)
    }

    /// Fills all of `memory` from the start of `remote`, or only some [`pages`](Self::pages).
    pub fn read<T: Storage>(memory: &'a LocalMemory<T>, remote: RemoteRegion) -> Self {
        Self::new(memory.lender(), Purpose::Destination, remote)
    }

    fn new(lender: &Arc<Lender>, purpose: Purpose, remote: RemoteRegion) -> Self {
        let regions = vec![Regions { lender: lender.clone(), purpose, remote }];
        let pages = vec![Page::new(0, 0, lender.len())];
        Self { job: Job { regions, ..Job::default() }, pages, memories: PhantomData }
    }

    /// Transfers these pages and nothing else.
    pub fn pages(self, pages: impl IntoIterator<Item = Page>) -> Self {
        Self { pages: pages.into_iter().collect(), ..self }
    }

    /// Adds the pages of `other`, with its memory and its remote region, after this transfer's.
    /// The two become one future with one notice. Choose the pages of each before joining them, and
    /// add the notice afterwards.
    pub fn and(mut self, other: Transfer<'a>) -> Self {
        let Job { regions, immediate, notice, mistake } = other.job;
        let has_own = (immediate.is_some() || notice.is_some())
            .then_some("a transfer has one notice or immediate value; add it after the last `and`");
        self.job.mistake = self.job.mistake.or(mistake).or(has_own);
        let first = self.job.regions.len();
        self.pages.extend(other.pages.iter().map(|page| page.in_region(first + page.region())));
        self.job.regions.extend(regions);
        self
    }

    /// Ends the transfer with a notice that carries `payload`, of up to 240 bytes.
    ///
    /// The notice is sent once all of the data is in place, and the target gets it exactly once,
    /// however many connections carried the transfer and however often it was
    /// [resumed](Progress::resume). The target takes it from rdma-async's `WriteCounter::notice`,
    /// or from a [`NoticeFilter`](crate::NoticeFilter). It uses up one receive of 256 bytes or more.
    pub fn with_notice(mut self, payload: &[u8]) -> Self {
        self.job.notice = Some(Notice::new(payload));
        self
    }

    /// Ends a write with one empty write that carries `value` on each connection. All of the data
    /// has landed when the target has had as many as there are connections.
    ///
    /// After a failure the target's count means nothing, so such a transfer cannot be resumed.
    /// [`with_notice`](Self::with_notice) has no such limit.
    pub fn with_immediate(mut self, value: u32) -> Self {
        self.job.immediate = Some(Immediate::PerConnection(value));
        self
    }

    /// Makes each page, of at most 8 MiB, one write that carries `value`, so that the target can
    /// count pages however they are shared among writers and connections. Each uses up one of the
    /// target's receives, which makes this slower than [`with_immediate`](Self::with_immediate).
    ///
    /// A page can land and be counted without the writer hearing of it. So after a failure the
    /// count means nothing, and such a transfer cannot be resumed.
    pub fn with_immediate_per_page(mut self, value: u32) -> Self {
        self.job.immediate = Some(Immediate::PerPage(value));
        self
    }

    /// The future of the transfer, over one connection or queue pair, or striped over several: a
    /// faster one carries more. At each end, all must be in the memory's protection domain.
    pub fn over<P: AsQueuePair + 'a>(
        self,
        connections: impl IntoIterator<Item = &'a P>,
    ) -> RunningTransfer<'a> {
        let is_per_page = matches!(self.job.immediate, Some(Immediate::PerPage(_)));
        let plan = Plan::new(self.pages, if is_per_page { MAX_PAGE_WITH_IMMEDIATE } else { PIECE });
        RunningTransfer::new(self.job, plan, connections.into_iter().map(P::as_queue_pair))
    }
}

impl Job {
    /// Checks everything, so that a mistake moves no byte, and claims the pages of each region.
    pub fn admit(&self, pages: &[Page], pairs: &[&QueuePair]) -> Result<Vec<SharedLease>> {
        self.check(pairs).map_err(Error::invalid)?;
        let mut ranges = vec![Vec::new(); self.regions.len()];
        for (index, page) in pages.iter().enumerate() {
            self.check_page(page).map_err(|error| in_page(index, &error))?;
            ranges[page.region()].push(page.local_range());
        }
        let lease = |(region, (regions, ranges)): (usize, (&Regions, _))| {
            let leased = regions.lender.lease(regions.purpose, ranges)?;
            leased.map(SharedLease::new).map_err(|conflict: Conflict| {
                let has_it = |it: &Page| {
                    it.region() == region && it.local_range().contains(&conflict.offset())
                };
                in_page(pages.iter().rposition(has_it).unwrap_or(0), &conflict.into())
            })
        };
        self.regions.iter().zip(ranges).enumerate().map(lease).collect()
    }

    fn check(&self, pairs: &[&QueuePair]) -> Result<(), &'static str> {
        self.mistake.map_or(Ok(()), Err)?;
        let domain = pairs.first().ok_or("a transfer needs at least one connection")?.domain();
        if pairs.iter().any(|pair| pair.domain() != domain)
            || self.regions.iter().any(|regions| regions.lender.domain != *domain)
        {
            return Err(super::OTHER_DOMAIN);
        }
        let reads = self.regions.iter().any(|regions| regions.purpose == Purpose::Destination);
        if reads && self.immediate.is_some() {
            return Err("a read cannot carry immediate data");
        }
        if self.notice.as_ref().is_some_and(|notice| notice.payload.len() > MAX_PAYLOAD) {
            return Err("a notice carries at most 240 bytes; send the rest as a message");
        }
        Ok(())
    }

    fn check_page(&self, page: &Page) -> Result<()> {
        let regions = self.regions.get(page.region());
        let regions =
            regions.ok_or_else(|| Error::invalid("it is from a transfer of more regions"))?;
        if matches!(self.immediate, Some(Immediate::PerPage(_)))
            && page.len() > MAX_PAGE_WITH_IMMEDIATE
        {
            let message =
                "a page with its own immediate value holds at most 8 MiB; use `with_immediate`";
            return Err(Error::invalid(message));
        }
        regions.remote.slice(page.remote(), page.len() as u64)?;
        regions.lender.check_range(page.local(), page.len())
    }
}

fn in_page(index: usize, error: &Error) -> Error {
    Error::new(error.kind(), format!("page {index}: {error}"))
}

impl fmt::Debug for Transfer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").field("pages", &self.pages.len()).finish_non_exhaustive()
    }
}

/// How far a transfer got: its pages, in their order, cut where only a part is done.
#[derive(Default)]
pub struct Progress {
    done: Vec<Page>,
    remaining: Vec<Page>,
    failed_connection: Option<usize>,
    job: AssertUnwindSafe<Job>,
}

impl Progress {
    pub(super) fn new(job: &Job, plan: &Plan, failed_connection: Option<usize>) -> Self {
        let (done, remaining) = plan.done_and_remaining();
        Self { done, remaining, failed_connection, job: AssertUnwindSafe(job.clone()) }
    }

    /// What is known to have arrived.
    pub fn done(&self) -> &[Page] {
        &self.done
    }

    /// What may or may not have arrived.
    pub fn remaining(&self) -> &[Page] {
        &self.remaining
    }

    /// The connection that failed first, as an index into those that the transfer was given.
    /// `None` if the failure was not a connection's.
    pub fn failed_connection(&self) -> Option<usize> {
        self.failed_connection
    }

    /// The rest of the transfer: the [remaining](Self::remaining) pages, and the notice unless the
    /// target is known to have it. Run it [over](Transfer::over) connections that work.
    ///
    /// It fails with `InvalidInput` if a memory has been released or dropped meanwhile, or if the
    /// transfer had an immediate value.
    pub fn resume(&self) -> Transfer<'static> {
        let mut job = self.job.clone();
        if job.immediate.is_some() {
            job.mistake = Some(
                "a transfer with an immediate value cannot be resumed, because the target would \
                 miscount; use `with_notice`",
            );
        }
        Transfer { job, pages: self.remaining.clone(), memories: PhantomData }
    }
}

impl Failure<Progress> {
    /// The rest of the transfer, as [`Progress::resume`] gives it.
    pub fn resume(&self) -> Transfer<'static> {
        self.returned().map_or_else(|| Progress::default().resume(), Progress::resume)
    }

    /// See [`Progress::failed_connection`].
    pub fn failed_connection(&self) -> Option<usize> {
        self.returned()?.failed_connection
    }
}

impl Clone for Progress {
    fn clone(&self) -> Self {
        let (done, remaining) = (self.done.clone(), self.remaining.clone());
        Self { done, remaining, job: AssertUnwindSafe(self.job.clone()), ..*self }
    }
}

/// Two are equal if the same pages are done and remain.
impl PartialEq for Progress {
    fn eq(&self, other: &Self) -> bool {
        (&self.done, &self.remaining) == (&other.done, &other.remaining)
    }
}

impl Eq for Progress {}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Progress")
            .field("done", &self.done)
            .field("remaining", &self.remaining)
            .field("failed_connection", &self.failed_connection)
            .finish()
    }
}
