//! What a transfer is to do.

use std::fmt;
use std::sync::Arc;

use super::plan::{PIECE, Plan};
use super::{Page, RunningTransfer};
use crate::buffer::RemoteRegion;
use crate::error::{Error, Result};
use crate::memory::{Lease, Lender, LocalMemory, Purpose, Storage};
use crate::queue::QueuePair;

/// The longest page that can have its own immediate value. Such a page must go as one write, and
/// every device takes a write of this length.
const MAX_NOTIFYING_PAGE: usize = 8 << 20;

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
    job: Job<'a>,
    pages: Vec<Page>,
}

/// What a transfer's requests have in common.
pub(super) struct Job<'a> {
    lender: &'a Arc<Lender>,
    pub purpose: Purpose,
    pub remote: RemoteRegion,
    pub notice: Option<Notice>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Notice {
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

    fn new(lender: &'a Arc<Lender>, purpose: Purpose, remote: RemoteRegion) -> Self {
        let pages = vec![Page::new(0, 0, lender.len())];
        Self { job: Job { lender, purpose, remote, notice: None }, pages }
    }

    /// Transfers these pages and nothing else.
    pub fn pages(self, pages: impl IntoIterator<Item = Page>) -> Self {
        Self { pages: pages.into_iter().collect(), ..self }
    }

    /// Ends a write with one empty write that carries `value` on each connection. All of the data
    /// has landed when the target has had as many as there are connections.
    pub fn with_immediate(mut self, value: u32) -> Self {
        self.job.notice = Some(Notice::PerConnection(value));
        self
    }

    /// Makes each page, of at most 8 MiB, one write that carries `value`, so that the target can
    /// count pages however they are shared among writers and connections. Each uses up one of the
    /// target's receives, which makes this slower than [`with_immediate`](Self::with_immediate).
    pub fn with_immediate_per_page(mut self, value: u32) -> Self {
        self.job.notice = Some(Notice::PerPage(value));
        self
    }

    /// The future of the transfer, over one connection or queue pair, or striped over several: a
    /// faster one carries more. At each end, all must be in the memory's protection domain.
    pub fn over<P: AsRef<QueuePair> + 'a>(
        self,
        connections: impl IntoIterator<Item = &'a P>,
    ) -> RunningTransfer<'a> {
        let plan = Plan::new(self.pages, self.job.longest_request());
        RunningTransfer::new(self.job, plan, connections.into_iter().map(P::as_ref))
    }
}

impl Job<'_> {
    fn longest_request(&self) -> usize {
        if matches!(self.notice, Some(Notice::PerPage(_))) { MAX_NOTIFYING_PAGE } else { PIECE }
    }

    /// Checks everything, so that a mistake moves no byte, and claims the pages.
    pub fn admit<'p>(
        &self,
        pages: &[Page],
        mut pairs: impl ExactSizeIterator<Item = &'p QueuePair>,
    ) -> Result<Lease> {
        let is_cut = |page: &Page| page.len() > MAX_NOTIFYING_PAGE;
        let problem = if pairs.len() == 0 {
            "a transfer needs at least one connection"
        } else if pairs.any(|pair| *pair.domain() != self.lender.domain) {
            "the memory is registered in another protection domain than the connection's"
        } else if self.purpose == Purpose::Destination && self.notice.is_some() {
            "a read cannot carry immediate data"
        } else if matches!(self.notice, Some(Notice::PerPage(_))) && pages.iter().any(is_cut) {
            "a page with its own immediate value holds at most 8 MiB; use `with_immediate`"
        } else {
            for page in pages {
                self.remote.slice(page.remote(), page.len() as u64)?;
            }
            let parts = pages.iter().map(|page| (page.local(), page.len()));
            return self.lender.lease(self.purpose, parts);
        };
        Err(Error::invalid(problem))
    }
}

impl fmt::Debug for Transfer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").field("pages", &self.pages.len()).finish_non_exhaustive()
    }
}
