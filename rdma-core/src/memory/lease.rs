//! Lends ranges of registered memory, and knows when they are all back.

#![allow(unsafe_code)]

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::ops::Range;
use std::pin::pin;
use std::slice;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;

use futures::future::select;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use super::affinity::{Affinity, Placement};
use super::claims::{Claim, Claims, Conflict, Purpose};
use super::reclaim::drop_in_background;
use super::storage::Pinned;
use super::{BufferPool, ProtectionDomain};
use crate::buffer::{Access, Buffer, Location, Medium, Owner};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::provider::{Window, WorkQueue};
use crate::sync::{Latch, Notify, lock};

/// What a [`LocalMemory`](super::LocalMemory) shares with the requests that name it.
pub(crate) struct Lender {
    pub domain: ProtectionDomain,
    location: Location,
    key: u32,
    state: Mutex<State>,
    returned: Notify,
    /// Buffers for the notices of transfers, from the first that has one.
    small_buffers: OnceLock<BufferPool>,
    placement: Placement,
}

struct State {
    /// The storage. It is taken out only while there is no claim.
    pinned: Option<Arc<Pinned>>,
    claims: Claims,
    /// The claims that only posted requests still hold, each with a latch for every queue pair that
    /// those are on, which is set if that queue pair may never give them back.
    abandoned: BTreeMap<u64, Vec<Arc<Latch<Error>>>>,
}

impl Lender {
    pub(super) fn new(pinned: Pinned) -> Arc<Self> {
        let (domain, returned) = (pinned.domain.clone(), Notify::default());
        let (location, key) = (pinned.location, pinned.registration().local_key());
        let state = State {
            pinned: Some(Arc::new(pinned)),
            claims: Claims::default(),
            abandoned: BTreeMap::new(),
        };
        Arc::new(Self {
            domain,
            location,
            key,
            state: Mutex::new(state),
            returned,
            small_buffers: OnceLock::new(),
            placement: Placement::default(),
        })
    }

    pub fn len(&self) -> usize {
        self.location.span.len()
    }

    /// The caller must be the memory's owner or hold a lease, which keeps the storage in place.
    fn pinned(&self) -> Arc<Pinned> {
        lock(&self.state).pinned.clone().expect("the storage is not taken while it is in use")
    }

    pub fn register_in(&self, domain: &ProtectionDomain) -> Result<()> {
        if *domain == self.domain { Ok(()) } else { self.pinned().register_in(domain) }
    }

    /// The local key, if the memory is registered in `domain`.
    pub fn key_in(&self, domain: &ProtectionDomain) -> Option<u32> {
        if *domain == self.domain {
            return Some(self.key);
        }
        lock(&self.state).pinned.as_ref()?.with_registration_in(domain, |it| it.local_key())
    }

    pub(super) fn prefer(&self, names: Vec<String>) {
        self.placement.prefer(names);
    }

    pub fn affinity(&self, device: &Device) -> Affinity {
        self.placement.affinity(self.location, device)
    }

    pub fn check_range(&self, offset: usize, len: usize) -> Result<()> {
        self.location.get(offset, len).map(drop)
    }

    /// Claims `ranges`, which must have passed [`check_range`](Self::check_range). The inner error
    /// says that they are in use, and the outer one that the memory cannot serve the purpose.
    pub fn lease(
        self: &Arc<Self>,
        purpose: Purpose,
        ranges: Vec<Range<usize>>,
    ) -> Result<Result<Lease, Conflict>> {
        if purpose == Purpose::Destination {
            self.location.check_writable()?;
        }
        let claim = Claim::new(purpose, ranges);
        let mut state = lock(&self.state);
        if state.pinned.is_none() {
            return Err(Error::invalid("the transfer's memory has been released or dropped"));
        }
        Ok(claim
            .and_then(|claim| state.claims.add(claim))
            .map(|id| Lease { id, lender: self.clone() }))
    }

    /// Checks and claims one range, and says where it is.
    pub fn lease_range(
        self: &Arc<Self>,
        purpose: Purpose,
        range: &Range<usize>,
    ) -> Result<(Lease, Location)> {
        if range.start > range.end {
            return Err(Error::invalid(format!("the range {range:?} ends before it starts")));
        }
        let part = self.location.get(range.start, range.len())?;
        Ok((self.lease(purpose, vec![range.clone()])??, part))
    }

    /// An empty buffer of `capacity` bytes, which must be the same in every call. It comes from a
    /// pool while that lasts, because registering is slow on an adapter.
    pub fn small_buffer(&self, domain: &ProtectionDomain, capacity: usize) -> Result<Buffer> {
        let pool = match self.small_buffers.get() {
            _ if *domain != self.domain => return domain.allocate(capacity),
            Some(pool) => pool,
            None => BufferPool::growing(&self.domain, capacity, 16, 1024)
                .map(|new| self.small_buffers.get_or_init(|| new))?,
        };
        pool.try_take().or_else(|_| self.domain.allocate(capacity))
    }

    pub(super) fn with_bytes<R>(
        self: &Arc<Self>,
        range: Range<usize>,
        look: impl FnOnce(&[u8]) -> R,
    ) -> Result<R> {
        let (_lease, start) = self.lease_for_cpu(Purpose::Source, &range)?;
        // SAFETY: the range is the host's, and the lease keeps it alive and writers away.
        Ok(look(unsafe { slice::from_raw_parts(start, range.len()) }))
    }

    pub(super) fn with_bytes_mut<R>(
        self: &Arc<Self>,
        range: Range<usize>,
        change: impl FnOnce(&mut [u8]) -> R,
    ) -> Result<R> {
        let (_lease, start) = self.lease_for_cpu(Purpose::Destination, &range)?;
        // SAFETY: the range is the host's, and the lease keeps it alive and everybody else away.
        Ok(change(unsafe { slice::from_raw_parts_mut(start, range.len()) }))
    }

    fn lease_for_cpu(
        self: &Arc<Self>,
        purpose: Purpose,
        range: &Range<usize>,
    ) -> Result<(Lease, *mut u8)> {
        let (lease, part) = self.lease_range(purpose, range)?;
        Ok((lease, part.part(0, range.len())?.as_ptr()))
    }

    /// Waits for the leases that have been abandoned so far.
    pub(super) async fn settled(&self) -> Result<()> {
        let abandoned = lock(&self.state).abandoned.clone();
        for (id, pairs) in abandoned {
            let mut notified = self.returned.notified();
            let returned = poll_fn(|cx| {
                notified.register(cx.waker());
                let is_out = lock(&self.state).abandoned.contains_key(&id);
                if is_out { Poll::Pending } else { Poll::Ready(Ok(())) }
            });
            let latches = FuturesUnordered::from_iter(pairs.iter().map(|pair| pair.wait()));
            let never_returned = latches.chain(futures::stream::pending()).into_future();
            let never_returned =
                never_returned.map(|(cause, _)| cause.cloned().map_or(Ok(()), Err));
            select(pin!(returned), never_returned).await.factor_first().0?;
        }
        Ok(())
    }

    /// Takes the storage out, unless some of it is claimed.
    pub(super) fn take(&self) -> Option<Pinned> {
        let mut state = lock(&self.state);
        if state.claims.is_empty() { state.pinned.take().and_then(Arc::into_inner) } else { None }
    }
}

impl Drop for Lender {
    fn drop(&mut self) {
        // The memory's owner takes the storage if it can, so here a request was the last to hold it.
        if let Some(storage) = lock(&self.state).pinned.take().and_then(Arc::into_inner) {
            drop_in_background(storage);
        }
    }
}

/// A claim, which lasts until this is dropped.
pub(crate) struct Lease {
    id: u64,
    lender: Arc<Lender>,
}

impl Lease {
    pub fn lender(&self) -> &Lender {
        &self.lender
    }

    /// Makes a window onto `part` for the peer of `pair`, which is in `domain`, if the memory can
    /// have windows there. The caller must close it before it drops the lease.
    pub fn window(
        &self,
        (pair, domain): (&WorkQueue, &ProtectionDomain),
        part: Location,
        access: Access,
    ) -> Option<Result<Window>> {
        self.lender.pinned().with_registration_in(domain, |base| {
            base.can_have_windows().then(|| base.create_window(pair.connected(), part, access))
        })?
    }
}

impl From<Conflict> for Error {
    fn from(conflict: Conflict) -> Self {
        let (offset, user) = match conflict {
            Conflict::Overlap(offset) => {
                return Self::invalid(format!("two pages are read into local offset {offset}"));
            }
            Conflict::Readers(offset) => (offset, "reads"),
            Conflict::Writer(offset) => (offset, "writes"),
        };
        let message = format!(
            "the memory at offset {offset} is in use by a transfer, a grant or a borrow that {user} \
             it; await that transfer, or `settled` if it was cancelled, or revoke that grant"
        );
        Self::new(ErrorKind::WouldBlock, message)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = lock(&self.lender.state);
        state.claims.remove(self.id);
        if state.abandoned.remove(&self.id).is_some() {
            drop(state);
            self.lender.returned.notify_all();
        }
    }
}

/// A lease that a transfer shares with its posted requests. It lasts until the last has let go.
pub(crate) struct SharedLease {
    id: u64,
    lender: Arc<Lender>,
    owner: Arc<Owner>,
}

impl SharedLease {
    pub fn new(lease: Lease) -> Self {
        Self::wrapped(lease, |lease| lease)
    }

    /// Shares what `wrap` makes of the lease, which must keep that for as long as it lives.
    pub fn wrapped<L: Borrow<Lease>, T: Send + Sync + 'static>(
        lease: L,
        wrap: impl FnOnce(L) -> T,
    ) -> Self {
        let (id, lender) = (lease.borrow().id, lease.borrow().lender.clone());
        Self {
            owner: Owner::of_views(wrap(lease), lender.location.medium == Medium::Host),
            id,
            lender,
        }
    }

    /// A buffer of no bytes, which only keeps the lease for as long as a request has it.
    pub fn empty_view(&self, domain: &ProtectionDomain) -> Buffer {
        // SAFETY: an empty range has no byte to claim, and none to dereference.
        unsafe { self.view(0, 0, domain) }
    }

    /// Gives back a part of a destination before the rest.
    ///
    /// # Safety
    ///
    /// The lease must still have the range, and no view of it may be in use from now on.
    pub unsafe fn release(&self, range: Range<usize>) {
        lock(&self.lender.state).claims.release(self.id, range);
    }

    /// A buffer that keeps the lease for as long as a request has it.
    ///
    /// # Safety
    ///
    /// The range must be claimed by this lease. The buffer must never be dereferenced, and so
    /// never reach a user. It may be written only if it is a destination that no other view has.
    pub unsafe fn view(&self, offset: usize, len: u32, domain: &ProtectionDomain) -> Buffer {
        let key = self.lender.key_in(domain).expect("the caller has checked the domain");
        let span =
            self.lender.location.span.get(offset, len as usize).expect("the range was claimed");
        // SAFETY: the lease keeps the range registered, and the caller promises the rest.
        unsafe { Buffer::owned_by(self.owner.clone(), span, key, domain.id()) }
    }

    /// Leaves the lease to any views that are still posted. Each of `pairs` is set if one
    /// of their queue pairs may never give them back.
    pub fn abandon(self, pairs: impl Iterator<Item = Arc<Latch<Error>>>) {
        if Arc::strong_count(&self.owner) > 1 {
            lock(&self.lender.state).abandoned.insert(self.id, pairs.collect());
        }
    }
}
