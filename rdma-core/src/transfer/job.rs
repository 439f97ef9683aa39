//! Checks a transfer, claims its pages, and makes its requests.

use std::sync::Arc;

use super::Page;
use super::notice::{MAX_PAYLOAD, Notice};
use crate::buffer::{RemoteMemory, RemoteRegion};
use crate::error::{Error, Result};
use crate::memory::{Conflict, Lender, ProtectionDomain, Purpose, SharedLease};
use crate::queue::QueuePair;
use crate::work::Request;

/// The longest page that can have its own immediate value. Such a page must go as one write, and
/// every device takes a write of this length.
pub(super) const MAX_PAGE_WITH_IMMEDIATE: usize = 8 << 20;

/// All of a transfer except its pages.
#[derive(Clone, Default)]
pub(super) struct Job {
    /// Each page names one of these by its index.
    pub regions: Vec<Regions>,
    pub immediate: Option<Immediate>,
    pub notice: Option<Notice>,
    /// A mistake in building the transfer, which is reported when it is awaited.
    pub mistake: Option<&'static str>,
}

/// A local memory, and the remote region that it is copied to or from.
#[derive(Clone)]
pub(super) struct Regions {
    pub lender: Arc<Lender>,
    pub purpose: Purpose,
    pub remote: RemoteRegion,
    /// If this is set, it has the keys, and `remote` only the address and the length.
    pub descriptor: Option<RemoteMemory>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Immediate {
    PerConnection(u32),
    PerPage(u32),
}

impl Job {
    /// Checks everything, so that a mistake moves no byte, and claims the pages of each region.
    pub fn claim(&self, pages: &[Page]) -> Result<Vec<SharedLease>> {
        self.check().map_err(Error::invalid)?;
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

    pub fn check_pairs(&self, pairs: &[&QueuePair]) -> Result<(), &'static str> {
        let is_foreign =
            |it: &Regions| pairs.iter().any(|pair| it.lender.key_in(pair.domain()).is_none());
        if pairs.is_empty() {
            Err("a transfer needs at least one connection")
        } else if self.regions.iter().any(|regions| regions.descriptor.is_some()) {
            Err("a transfer with a `RemoteMemory` runs on a `Peer`, which knows which key to use")
        } else if self.regions.iter().any(is_foreign) {
            Err(super::OTHER_DOMAIN)
        } else {
            Ok(())
        }
    }

    /// The request for one piece, on a queue pair in `domain`, where the peer's key is `key`.
    pub fn request(
        &self,
        lease: &SharedLease,
        piece: Page,
        domain: &ProtectionDomain,
        key: u32,
    ) -> Request {
        // SAFETY: the piece is from the pages that the lease claims. The request only goes to a queue
        // pair, and is dropped unseen when it comes back. It writes the buffer only if the claim is a
        // destination, whose pages do not overlap. The plan yields a piece again only after its
        // request has failed, when at worst an adapter that was given up still writes there.
        #[allow(unsafe_code)]
        let buffer = unsafe { lease.view(piece.local(), piece.len() as u32, domain) };
        let Regions { purpose, remote, .. } = &self.regions[piece.region()];
        let address = remote.address().wrapping_add(piece.remote());
        let remote = RemoteRegion::new(address, piece.len() as u64, key);
        match (purpose, self.immediate) {
            (Purpose::Destination, _) => Request::read(buffer, remote),
            (_, Some(Immediate::PerPage(value))) => {
                Request::write(buffer, remote).with_immediate(value)
            }
            _ => Request::write(buffer, remote),
        }
    }

    fn check(&self) -> Result<(), &'static str> {
        self.mistake.map_or(Ok(()), Err)?;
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
