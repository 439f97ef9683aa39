//! Memory that peers may read or write.

use std::fmt;
use std::marker::PhantomData;

use super::storage::Pinned;
use super::{ProtectionDomain, Storage};
use crate::buffer::{Access, Buffer, RemoteMemory, RemoteRegion, Span};
use crate::error::{Error, Result};
use crate::work::Failure;

/// A copy locks the embedded provider out of the memory, so it goes in steps of this many bytes.
const COPY_STEP: usize = 64 * 1024;

/// [`Storage`] that peers may access at any moment, under a key of its own.
///
/// Since a peer may be writing, the bytes are never lent: copy them in and out, or
/// [`revoke`](Self::revoke) access to get the storage back. A copy that overlaps a peer's WRITE may
/// see part of it. Dropping revokes access too.
///
/// # Examples
///
/// ```
/// use rdma_core::*;
///
/// let domain = ProtectionDomain::new(&Device::open(Device::SOFT)?)?;
/// let memory = domain.expose(vec![0; 8], Access::READ | Access::WRITE)?;
/// let for_the_peer = memory.remote().to_bytes();
/// assert_eq!(RemoteRegion::from_bytes(&for_the_peer)?.len(), 8);
///
/// memory.write_at(3, b"hello")?;
/// assert_eq!(memory.revoke()?, b"\0\0\0hello");
/// # Ok::<_, rdma_core::Error>(())
/// ```
#[doc(alias("ibv_mr", "MR"))]
pub struct ExposedMemory<T = Buffer> {
    pinned: Pinned,
    /// This is invariant, because the storage comes back as exactly the type that went in.
    storage: PhantomData<fn(T) -> T>,
}

impl<T: Storage> ExposedMemory<T> {
    pub(super) fn new(
        domain: &ProtectionDomain,
        storage: T,
        access: Access,
    ) -> Result<Self, Failure<T>> {
        if !access.admits_peers() {
            let message = "nothing to expose: the access allows peers no operation";
            return Err(Failure::new(Error::invalid(message), storage));
        }
        Ok(Self { pinned: Pinned::new(domain, storage, access)?, storage: PhantomData })
    }

    /// What a peer needs to access the memory.
    pub fn remote(&self) -> RemoteRegion {
        let (memory, key) = (self.pinned.location.span, self.pinned.registration().remote_key());
        RemoteRegion::new(memory.address(), memory.len() as u64, key)
    }

    /// Exposes the memory in `domain` too, with the same access, so that peers can reach it through
    /// another device. Doing so again changes nothing.
    ///
    /// # Errors
    ///
    /// As for [`ProtectionDomain::register`], and `InvalidInput` past 64 domains.
    pub fn register_in(&self, domain: &ProtectionDomain) -> Result<()> {
        self.pinned.register_in(domain)
    }

    /// What a peer needs to access the memory through any of the domains that it is in now.
    pub fn remote_memory(&self) -> RemoteMemory {
        RemoteMemory::new(self.remote(), None, self.pinned.remote_keys())
    }

    /// Copies the bytes from `offset` on into `bytes`.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if the range is not within the memory, and `Unsupported` for a GPU's memory.
    pub fn read_at(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.copy_in_steps(offset, bytes.len(), |part, done| {
            part.read_volatile(&mut bytes[done..][..part.len()]);
        })
    }

    /// Copies `bytes` in at `offset`.
    ///
    /// # Errors
    ///
    /// As for [`read_at`](Self::read_at), and `InvalidInput` if the memory is read-only.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.pinned.location.check_writable()?;
        self.copy_in_steps(offset, bytes.len(), |part, done| {
            part.write_volatile(&bytes[done..][..part.len()]);
        })
    }

    /// Ends remote access and returns the storage. A peer that uses the key afterwards fails its
    /// connection.
    ///
    /// # Errors
    ///
    /// Fails if the device will not let go of the memory. The storage is then leaked.
    #[doc(alias("ibv_dereg_mr"))]
    pub fn revoke(self) -> Result<T> {
        self.pinned.into_inner()
    }

    /// Calls `copy` for each step, while no other thread touches the memory. Between the steps the
    /// embedded provider can serve peers.
    fn copy_in_steps(
        &self,
        offset: usize,
        len: usize,
        mut copy: impl FnMut(Span, usize),
    ) -> Result<()> {
        let range = self.pinned.location.part(offset, len)?;
        for done in (0..len).step_by(COPY_STEP) {
            if let Some(part) = range.get(done, COPY_STEP.min(len - done)) {
                let _copying = self.pinned.location.span.lock_for_copy();
                copy(part, done);
            }
        }
        Ok(())
    }
}

impl<T> fmt::Debug for ExposedMemory<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = self.pinned.location.span.len();
        f.debug_struct("ExposedMemory").field("len", &len).finish_non_exhaustive()
    }
}
