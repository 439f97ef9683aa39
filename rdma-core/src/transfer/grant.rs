//! One connection's access to one range of registered memory.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::{Arc, Mutex};

use super::AsQueuePair;
use crate::buffer::{Access, Location, RemoteRegion};
use crate::error::{Error, Result};
use crate::memory::{Lease, LocalMemory, Purpose, SharedLease, Storage};
use crate::queue::{QueuePair, WeakQueuePair};
use crate::sync::{Latch, lock};
use crate::work::{Request, RequestKind};
use crate::{log, provider};

/// A peer's access to one range of a [`LocalMemory`], which ends when this is dropped or
/// [revoked](Self::revoke).
///
/// A grant counts as a reader of its range, or as the one writer if the peer may change it. So the
/// rest of the memory stays usable, and so does a range that peers can only read.
///
/// With [`Capabilities::WINDOWS`](crate::Capabilities::WINDOWS) the key works on one connection
/// alone, and a grant registers nothing. Without that capability, each grant is a registration, and
/// its key works from every connection of the domain. So it is on any adapter for a dma-buf, and for
/// pages that the process cannot write, such as a mapped file's.
///
/// A peer that oversteps a grant, or uses one that has ended, changes nothing and fails its
/// connection with `RemoteAccess`.
///
/// # Examples
///
/// ```
/// use rdma_core::*;
///
/// /// Lets the peer fill a page, and returns the page's checksum once the peer says that it has.
/// async fn receive(arena: &LocalMemory<Mapping>, pair: &QueuePair) -> Result<u8> {
///     let grant = arena.grant(4096..8192, Access::WRITE, pair).await?;
///     let mut offer = pair.domain().allocate(RemoteRegion::ENCODED_LEN)?;
///     offer.copy_from(&grant.remote().to_bytes())?;
///     pair.execute(Request::send(offer)).await?;
///     pair.recv().await?;
///     grant.revoke().await?;
///     arena.with_bytes(4096..8192, |page| page.iter().fold(0, |sum, byte| sum ^ byte))
/// }
/// ```
#[must_use = "dropping a grant ends the access"]
#[doc(alias("ibv_mw", "ibv_alloc_mw", "IBV_WR_BIND_MW"))]
pub struct Grant {
    remote: RemoteRegion,
    key: Arc<Mutex<Key>>,
    range: GrantedRange,
    /// This is `None` only inside `drop`.
    lease: Option<SharedLease>,
    pair: WeakQueuePair,
    abandoned: Arc<Latch<Error>>,
}

/// What grants that are [shared](Grant::share) have in common.
#[derive(Clone)]
struct GrantedRange {
    claim: Arc<Lease>,
    part: Location,
    access: Access,
}

/// What makes the remote key work.
enum Key {
    Window(provider::Window),
    Registration(provider::Registration),
    Ended(Result<()>),
}

impl Key {
    /// Ends the access, if that has not been tried yet, and says whether it has ended.
    fn end(key: &Mutex<Self>, was_invalidated: bool) -> Result<()> {
        let mut key = lock(key);
        let ended = match std::mem::replace(&mut *key, Self::Ended(Ok(()))) {
            Self::Window(window) => window.close(was_invalidated),
            Self::Registration(registration) => registration.deregister(),
            Self::Ended(ended) => ended,
        };
        *key = Self::Ended(ended.clone());
        ended
    }
}

/// Keeps the range claimed until the access has ended. A grant shares this with a posted request
/// that binds or invalidates its window, because that request would fail without the window.
struct Hold(Arc<Mutex<Key>>, Option<Arc<Lease>>);

impl Drop for Hold {
    fn drop(&mut self) {
        if let Err(error) = Key::end(&self.0, false) {
            log::warn!(%error, "a grant cannot be ended; leaking its memory");
            std::mem::forget(self.1.take());
        }
    }
}

impl<T: Storage> LocalMemory<T> {
    /// Lets the peer of `connection` access `range`, and nothing around it.
    ///
    /// On an adapter this posts a request, which finishes after those that were posted before it.
    ///
    /// # Errors
    ///
    /// `WouldBlock` if the range is in use in a way that conflicts. `InvalidInput` if it is empty
    /// or not within the memory, if `access` allows no operation or would change read-only memory,
    /// or if the connection is in another protection domain. None of these changes anything. A
    /// connection that has failed gives its cause.
    ///
    /// # Cancel safety
    ///
    /// Nobody has been told the key, and the range is free again once the memory has
    /// [settled](Self::settled).
    pub async fn grant(
        &self,
        range: impl RangeBounds<usize>,
        access: Access,
        connection: &(impl AsQueuePair + ?Sized),
    ) -> Result<Grant> {
        let (lender, pair, range) =
            (self.lender(), connection.as_queue_pair(), self.bounded(range));
        if lender.key_in(pair.domain()).is_none() {
            return Err(Error::invalid(super::OTHER_DOMAIN));
        } else if !access.admits_peers() || range.start == range.end {
            return Err(Error::invalid(
                "nothing to grant: the range is empty, or no operation is allowed",
            ));
        }
        pair.check_connected()?;
        let purpose =
            if access.lets_peers_write() { Purpose::Destination } else { Purpose::Source };
        let (lease, part) = lender.lease_range(purpose, &range)?;
        let grant = Grant::unbound(GrantedRange { claim: Arc::new(lease), part, access }, pair)?;
        grant.post(pair, RequestKind::BindWindow).await?;
        Ok(grant)
    }
}

impl Grant {
    fn unbound(range: GrantedRange, pair: &QueuePair) -> Result<Self> {
        let GrantedRange { ref claim, part, access } = range;
        let (remote_key, key) = match claim.window((pair.raw(), pair.domain()), part, access) {
            Some(window) => window.map(|it| (it.remote_key(), Key::Window(it))),
            None => (pair.domain().raw().register(part, access))
                .map(|it| (it.remote_key(), Key::Registration(it))),
        }?;
        let key = Arc::new(Mutex::new(key));
        Ok(Self {
            remote: RemoteRegion::new(part.span.address(), part.span.len() as u64, remote_key),
            lease: Some(SharedLease::wrapped(claim.clone(), |it| Hold(key.clone(), Some(it)))),
            key,
            range,
            pair: pair.downgrade(),
            abandoned: pair.abandoned().clone(),
        })
    }

    /// What the peer needs to access the range.
    pub fn remote(&self) -> RemoteRegion {
        self.remote
    }

    /// Opens the same range, with the same access, to another connection, under a key of its own.
    /// The memory is registered in that connection's domain if it is not yet. The range is free
    /// again once both grants have ended.
    ///
    /// # Errors
    ///
    /// Fails if the connection has, or if the memory cannot be registered.
    ///
    /// # Cancel safety
    ///
    /// As for [`LocalMemory::grant`].
    pub fn share<P: AsQueuePair + ?Sized>(
        &self,
        connection: &P,
    ) -> impl Future<Output = Result<Self>> + Send + use<P> {
        let (range, pair) = (self.range.clone(), connection.as_queue_pair().clone());
        async move {
            pair.check_connected()?;
            range.claim.lender().register_in(pair.domain())?;
            let grant = Self::unbound(range, &pair)?;
            grant.post(&pair, RequestKind::BindWindow).await?;
            Ok(grant)
        }
    }

    /// Ends the access. Once this returns, the peer changes nothing more, and the range is free.
    ///
    /// Dropping the grant does the same at once, but on an adapter that takes a system call, and
    /// so does the next grant. This instead posts a request, which finishes after those that were
    /// posted before it, and keeps the window for the next grant.
    ///
    /// # Errors
    ///
    /// Fails only if the device will not end the access. The memory is then leaked.
    ///
    /// # Cancel safety
    ///
    /// The access still ends, at the latest when the memory has [settled](LocalMemory::settled).
    #[doc(alias = "IBV_WR_LOCAL_INV")]
    pub async fn revoke(self) -> Result<()> {
        let was_invalidated = match self.pair.upgrade() {
            Some(pair) => self.post(&pair, RequestKind::InvalidateWindow).await.is_ok(),
            None => false,
        };
        Key::end(&self.key, was_invalidated)
    }

    /// Binds or invalidates the window, on a device that does so by a posted request.
    async fn post(&self, pair: &QueuePair, kind: RequestKind) -> Result<()> {
        let binding = match &*lock(&self.key) {
            Key::Window(window) => window.binding(),
            _ => None,
        };
        if let (Some(binding), Some(lease)) = (binding, &self.lease) {
            pair.execute(Request::for_window(kind, binding, lease.empty_view(pair.domain())))
                .await?;
        }
        Ok(())
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        if let Some(lease) = self.lease.take() {
            lease.abandon(std::iter::once(self.abandoned.clone()));
        }
    }
}

impl fmt::Debug for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grant").field("len", &self.remote.len()).finish_non_exhaustive()
    }
}
