//! Memory that a user owns, and keeping it in place while it is registered.

#![allow(unsafe_code)]

use std::any::Any;
use std::ptr::NonNull;
use std::sync::Mutex;

use super::{Mapping, ProtectionDomain};
use crate::buffer::{Access, Block, Location, RemoteMemory, Span};
use crate::error::{Error, Result};
use crate::log;
use crate::provider::Registration;
use crate::sync::lock;
use crate::work::Failure;

/// Memory that can be [registered](ProtectionDomain::register) or
/// [exposed](ProtectionDomain::expose), and later taken back.
///
/// That is [`ForeignMemory`](crate::ForeignMemory), and anything that is `AsMut<[u8]>`: a
/// `Vec<u8>` (up to its length), a `Box<[u8]>`, a [`Mapping`](crate::Mapping), a
/// [`Buffer`](crate::Buffer), or another crate's memory map. Bytes that are shared or
/// read-only go in a [`ReadOnly`](crate::ReadOnly).
pub trait Storage: Locate + Send + 'static {}

impl<T: AsMut<[u8]> + Send + 'static> Storage for T {}

/// Finds the bytes of a storage. Users cannot name this trait, so they cannot implement
/// [`Storage`].
pub trait Locate {
    /// The result holds for as long as `self` is neither moved nor used.
    fn locate(&mut self) -> Location;
}

impl<T: AsMut<[u8]>> Locate for T {
    fn locate(&mut self) -> Location {
        let bytes = NonNull::from(self.as_mut());
        // SAFETY: the span continues an exclusive borrow, which lasts while `self` is left alone.
        Location::host(unsafe { Span::new(bytes.cast(), bytes.len()) })
    }
}

/// Registered storage, which nothing moves or uses until the device has let go of it.
pub(crate) struct Pinned {
    /// The storage and its registration, or `None` once it has been deregistered. The storage is in
    /// a leaked box, because moving a live `Box` would assert that nothing points into it.
    parts: Option<(NonNull<dyn Any + Send>, Registration)>,
    pub location: Location,
    /// The domain of the first registration.
    pub domain: ProtectionDomain,
    access: Access,
    /// Registrations in further domains, which end together with the first.
    others: Mutex<Vec<(ProtectionDomain, Registration)>>,
}

// SAFETY: the owner is `Send`.
unsafe impl Send for Pinned {}
// SAFETY: a shared reference gives no access to the owner.
unsafe impl Sync for Pinned {}

impl Pinned {
    pub fn new<T: Storage>(
        domain: &ProtectionDomain,
        storage: T,
        access: Access,
    ) -> Result<Self, Failure<T>> {
        let mut owner = NonNull::from(Box::leak(Box::new(storage)));
        // SAFETY: the box is live, and this is the only pointer to it.
        let location = unsafe { owner.as_mut() }.locate();
        let register = || {
            if location.span.len() == 0 {
                return Err(Error::invalid(
                    "there is nothing to register: the memory's length is 0",
                ));
            } else if access.lets_peers_write() {
                location.check_writable()?;
            }
            domain.raw().register(location, access)
        };
        match register() {
            Ok(registration) => {
                let (domain, others) = (domain.clone(), Mutex::default());
                Ok(Self { parts: Some((owner, registration)), location, domain, access, others })
            }
            // SAFETY: the box was leaked above, and no device has its bytes.
            Err(error) => Err(Failure::new(error, *unsafe { Box::from_raw(owner.as_ptr()) })),
        }
    }

    /// Maps and registers `len` bytes for a pool.
    pub fn new_block(domain: &ProtectionDomain, len: usize) -> Result<Block> {
        let pinned = Self::new(domain, Mapping::new(len)?, Access::empty())?;
        let (span, key) = (pinned.location.span, pinned.registration().local_key());
        // SAFETY: the mapping is new and zeroed, peers have no access, and the block owns it.
        Ok(unsafe { Block::new(span, key, pinned) })
    }

    pub fn registration(&self) -> &Registration {
        &self.parts.as_ref().expect("withdrawing consumes the storage").1
    }

    /// Registers the storage in `domain` too, with the same access, unless that has been done.
    pub fn register_in(&self, domain: &ProtectionDomain) -> Result<()> {
        if self.with_registration_in(domain, |_| ()).is_some() {
            return Ok(());
        }
        let limit = RemoteMemory::MAX_KEYS;
        if self.access.admits_peers() && lock(&self.others).len() + 1 >= limit {
            return Err(Error::invalid(format!("a memory is exposed in at most {limit} domains")));
        }
        // Registering can take seconds, so it is done outside the lock. If two threads race, the
        // second registration is never used, and ends with the others.
        let registration = domain.raw().register(self.location, self.access)?;
        lock(&self.others).push((domain.clone(), registration));
        Ok(())
    }

    pub fn with_registration_in<R>(
        &self,
        domain: &ProtectionDomain,
        use_it: impl FnOnce(&Registration) -> R,
    ) -> Option<R> {
        if *domain == self.domain {
            return Some(use_it(self.registration()));
        }
        lock(&self.others).iter().find(|other| other.0 == *domain).map(|other| use_it(&other.1))
    }

    /// The `uid` of each domain, and the remote key there.
    pub fn remote_keys(&self) -> Vec<(u64, u32)> {
        let others = lock(&self.others);
        let all = others.iter().map(|(domain, registration)| (domain, registration));
        let all = [(&self.domain, self.registration())].into_iter().chain(all);
        all.map(|(domain, registration)| (domain.uid(), registration.remote_key())).collect()
    }

    /// Deregisters. If the device will not let go, the storage is leaked.
    pub fn into_inner<T: 'static>(mut self) -> Result<T> {
        let owner = self.withdraw().expect("withdrawing consumes the storage")?;
        Ok(*owner.downcast().expect("the caller's type is the one that was pinned"))
    }

    fn withdraw(&mut self) -> Option<Result<Box<dyn Any + Send>>> {
        let (owner, registration) = self.parts.take()?;
        let others = std::mem::take(&mut *lock(&self.others)).into_iter();
        let ended =
            others.map(|other| other.1.deregister()).fold(registration.deregister(), Result::and);
        // SAFETY: the box was leaked by `new`. Peers have lost access, and each local request
        // keeps this value from being consumed or dropped.
        Some(ended.map(|()| unsafe { Box::from_raw(owner.as_ptr()) }))
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.withdraw() {
            log::warn!(%error, bytes = self.location.span.len(), "leaking memory");
        }
    }
}
