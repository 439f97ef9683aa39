//! Memory that peers may read or write.

use std::fmt;
use std::marker::PhantomData;

use super::storage::Pinned;
use super::{ProtectionDomain, Storage};
use crate::buffer::{Access, Buffer, RemoteRegion, Span};
use crate::error::{Error, Result};
use crate::work::Failure;

/// Copies hold a software device off for at most this many bytes at a time.
const COPY_STEP: usize = 64 * 1024;

/// [`Storage`] that peers may access at any moment, under a key of its own.
///
/// Since a peer may be writing, the bytes are never lent: copy them in and out, or
/// [`revoke`](Self::revoke) access to get the storage back. A copy that overlaps a peer's WRITE may
/// see part of it. Dropping revokes access too.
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

    /// Copies the bytes from `offset` on into `bytes`.
    pub fn read_at(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.copy_in_steps(offset, bytes.len(), |part, done| {
            part.read_volatile(&mut bytes[done..][..part.len()]);
        })
    }

    /// Copies `bytes` in at `offset`.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.copy_in_steps(offset, bytes.len(), |part, done| {
            part.write_volatile(&bytes[done..][..part.len()]);
        })
    }

    /// Ends remote access and returns the storage. A peer that uses the key afterwards fails its
    /// connection. If the device will not let go of the memory, the storage is leaked.
    pub fn revoke(self) -> Result<T> {
        self.pinned.into_inner()
    }

    /// This thread takes turns with others, a software device's included.
    fn copy_in_steps(
        &self,
        offset: usize,
        len: usize,
        mut copy: impl FnMut(Span, usize),
    ) -> Result<()> {
        let range = self.pinned.location.part(offset, len)?;
        for done in (0..len).step_by(COPY_STEP) {
            if let Some(part) = range.get(done, COPY_STEP.min(len - done)) {
                self.pinned.registration().exclusively(|| copy(part, done));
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
