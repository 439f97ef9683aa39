//! Lends ranges of registered memory, and knows when they are all back.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::ops::Range;
use std::pin::pin;
use std::slice;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use futures::FutureExt;
use futures::future::{select, select_all};

use super::ProtectionDomain;
use super::claims::{Claim, Claims, Purpose};
use super::reclaim::drop_in_background;
use super::storage::Pinned;
use crate::buffer::{Buffer, Location, Medium, ViewOwner};
use crate::error::{Error, Result};
use crate::sync::{Latch, Notify, lock};

/// What a [`LocalMemory`](super::LocalMemory) shares with the requests that name it.
pub(crate) struct Lender {
    pub domain: ProtectionDomain,
    location: Location,
    key: u32,
    state: Mutex<State>,
    returned: Notify,
}

struct State {
    /// The storage. It is taken out only while there is no claim.
    pinned: Option<Pinned>,
    claims: Claims,
    /// The claims that only posted requests still hold, each with a latch for every queue pair that
    /// those are on, which is set if that queue pair may never give them back.
    abandoned: BTreeMap<u64, Vec<Arc<Latch<Error>>>>,
}

impl Lender {
    pub(super) fn new(domain: &ProtectionDomain, pinned: Pinned) -> Arc<Self> {
        let (location, key) = (pinned.location, pinned.registration().local_key());
        let state =
            State { pinned: Some(pinned), claims: Claims::default(), abandoned: BTreeMap::new() };
        let (domain, returned) = (domain.clone(), Notify::default());
        Arc::new(Self { domain, location, key, state: Mutex::new(state), returned })
    }

    pub fn len(&self) -> usize {
        self.location.span.len()
    }

    /// Claims each of `parts`, given as an offset and a length.
    pub fn lease(
        self: &Arc<Self>,
        purpose: Purpose,
        parts: impl Iterator<Item = (usize, usize)>,
    ) -> Result<Lease> {
        let checked = parts.map(|(offset, len)| match self.location.span.get(offset, len) {
            Some(_) => Ok(offset..offset + len),
            None => Err(self.location.outside(offset, len)),
        });
        let claim = Claim::new(purpose, checked.collect::<Result<_>>()?)?;
        let mut state = lock(&self.state);
        assert!(state.pinned.is_some(), "releasing the memory consumes its only handle");
        Ok(Lease { id: state.claims.add(claim)?, lender: self.clone() })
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
        if range.start > range.end {
            return Err(Error::invalid(format!("the range {range:?} ends before it starts")));
        }
        let span = self.location.part(range.start, range.len())?;
        Ok((self.lease(purpose, [(range.start, range.len())].into_iter())?, span.as_ptr()))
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
            let never_returned = select_all(pairs.iter().map(|pair| Box::pin(pair.wait())))
                .map(|(cause, ..)| Err(cause.clone()));
            select(pin!(returned), never_returned).await.factor_first().0?;
        }
        Ok(())
    }

    /// Takes the storage out, unless some of it is claimed.
    pub(super) fn take(&self) -> Option<Pinned> {
        let mut state = lock(&self.state);
        if state.claims.is_empty() { state.pinned.take() } else { None }
    }
}

impl Drop for Lender {
    fn drop(&mut self) {
        // The memory's owner takes the storage if it can, so here a request was the last to hold it.
        if let Some(storage) = lock(&self.state).pinned.take() {
            drop_in_background(storage);
        }
    }
}

/// A claim, which lasts until this is dropped.
pub(crate) struct Lease {
    id: u64,
    lender: Arc<Lender>,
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
    owner: Arc<ViewOwner>,
}

impl SharedLease {
    pub fn new(lease: Lease) -> Self {
        let (id, lender) = (lease.id, lease.lender.clone());
        Self { owner: ViewOwner::new(lease, lender.location.medium == Medium::Host), id, lender }
    }

    /// A buffer that keeps the lease for as long as a request has it.
    ///
    /// # Safety
    ///
    /// The range must be claimed by this lease. The buffer must never be dereferenced, and so
    /// never reach a user. It may be written only if it is a destination that no other view has.
    pub unsafe fn view(&self, offset: usize, len: u32) -> Buffer {
        let Lender { location, key, domain, .. } = &*self.lender;
        let span = location.span.get(offset, len as usize).expect("the range was claimed");
        // SAFETY: the lease keeps the range registered, and the caller promises the rest.
        unsafe { Buffer::view(self.owner.clone(), span, *key, domain.id()) }
    }

    /// Leaves the lease to any views that are still posted. `pairs` has one or more latches, each
    /// of which is set if one of their queue pairs may never give them back.
    pub fn abandon(self, pairs: impl Iterator<Item = Arc<Latch<Error>>>) {
        if Arc::strong_count(&self.owner) > 1 {
            lock(&self.lender.state).abandoned.insert(self.id, pairs.collect());
        }
    }
}
