//! What a transfer is to do, and what is left of it after a failure.

use std::fmt;
use std::marker::PhantomData;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use super::job::{Immediate, Job, MAX_PAGE_WITH_IMMEDIATE, Regions};
use super::notice::Notice;
use super::plan::{PIECE, Plan};
use super::{AsQueuePair, Page, RunningTransfer, SlicedTransfer};
use crate::buffer::{RemoteMemory, RemoteRegion};
use crate::error::Result;
use crate::memory::{Lender, LocalMemory, Purpose, Storage};
use crate::work::Failure;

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

impl<'a> Transfer<'a> {
    /// Writes all of `memory` to the start of `remote`, or only some [`pages`](Self::pages).
    pub fn write<T: Storage>(memory: &'a LocalMemory<T>, remote: RemoteRegion) -> Self {
        Self::new(memory.lender(), Purpose::Source, remote)
    }

    /// Fills all of `memory` from the start of `remote`, or only some [`pages`](Self::pages).
    pub fn read<T: Storage>(memory: &'a LocalMemory<T>, remote: RemoteRegion) -> Self {
        Self::new(memory.lender(), Purpose::Destination, remote)
    }

    /// Like [`write`](Self::write), for a peer that is reached over several rails. Give the result
    /// to rdma-async's `Peer::transfer`.
    pub fn write_to<T: Storage>(memory: &'a LocalMemory<T>, remote: &RemoteMemory) -> Self {
        Self::write(memory, remote.with_key(0)).described_by(remote)
    }

    /// Like [`read`](Self::read), for a peer that is reached over several rails. Give the result to
    /// rdma-async's `Peer::transfer`.
    pub fn read_from<T: Storage>(memory: &'a LocalMemory<T>, remote: &RemoteMemory) -> Self {
        Self::read(memory, remote.with_key(0)).described_by(remote)
    }

    fn described_by(mut self, remote: &RemoteMemory) -> Self {
        self.job.regions[0].descriptor = Some(remote.clone());
        self
    }

    fn new(lender: &Arc<Lender>, purpose: Purpose, remote: RemoteRegion) -> Self {
        let regions = vec![Regions { lender: lender.clone(), purpose, remote, descriptor: None }];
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
    /// faster one carries more. The memory must be registered in the domain of each, and at the peer
    /// all must be in the domain of the remote region.
    pub fn over<P: AsQueuePair + 'a>(
        self,
        connections: impl IntoIterator<Item = &'a P>,
    ) -> RunningTransfer<'a> {
        let is_per_page = matches!(self.job.immediate, Some(Immediate::PerPage(_)));
        let plan = Plan::new(self.pages, if is_per_page { MAX_PAGE_WITH_IMMEDIATE } else { PIECE });
        RunningTransfer::new(self.job, plan, connections.into_iter().map(P::as_queue_pair))
    }

    /// Checks the transfer and claims its pages, for a scheduler that posts it slice by slice.
    ///
    /// # Errors
    ///
    /// Fails as a [`RunningTransfer`] does before any byte moves, and if the transfer has an
    /// immediate value.
    pub fn sliced(self) -> Result<SlicedTransfer<'a>, Failure<Progress>> {
        SlicedTransfer::new(self.job, self.pages)
    }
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
    job: AssertUnwindSafe<Box<Job>>,
}

impl Progress {
    pub(super) fn new(job: &Job, plan: &Plan, failed_connection: Option<usize>) -> Self {
        let (done, remaining) = plan.done_and_remaining();
        Self { done, remaining, failed_connection, job: AssertUnwindSafe(Box::new(job.clone())) }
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
        let mut job = Job::clone(&self.job);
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
