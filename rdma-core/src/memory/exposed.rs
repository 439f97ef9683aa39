//! Memory that peers may read or write.

#![allow(unsafe_code)]

use std::fmt;

use super::{Buffer, ProtectionDomain, RemoteRegion, Span};
use crate::provider::Registration;
use crate::{Error, Failure, Result};

bitflags::bitflags! {
    /// What peers may do to [`ExposedMemory`].
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Access: u32 {
        /// RDMA READ.
        const READ = 1;
        /// RDMA WRITE.
        const WRITE = 1 << 1;
        /// Fetch-and-add and compare-and-swap.
        const ATOMIC = 1 << 2;
    }
}

/// Copies hold a software device off for at most this many bytes at a time.
const COPY_STEP: usize = 64 * 1024;

/// A buffer that peers may access at any moment, under a key of its own.
///
/// Since a peer may be writing, the bytes are never lent: copy them in and out, or
/// [`revoke`](Self::revoke) access to get the buffer back. A copy that overlaps a peer's WRITE may
/// see part of it. Dropping revokes access too.
pub struct ExposedMemory {
    /// `None` once revoked.
    exposed: Option<(Buffer, Registration)>,
    memory: Span,
    remote: RemoteRegion,
}

impl ExposedMemory {
    pub(super) fn new(
        domain: &ProtectionDomain,
        buffer: Buffer,
        access: Access,
    ) -> Result<Self, Failure<Buffer>> {
        if buffer.is_empty() || access.is_empty() {
            let message = "nothing to expose: the buffer's length is 0, or the access is empty";
            return Err(Failure::new(Error::invalid(message), buffer));
        }
        // SAFETY: the buffer is kept, and not dereferenced, until deregistration has succeeded.
        // The provider and `copy_in_steps` take turns through `Registration::exclusively`.
        let memory = unsafe { buffer.span(false) };
        match domain.provider().register(memory, access) {
            Ok(registration) => {
                let key = registration.remote_key();
                let remote = RemoteRegion::new(memory.address(), memory.len() as u64, key);
                Ok(Self { exposed: Some((buffer, registration)), memory, remote })
            }
            Err(error) => Err(Failure::new(error, buffer)),
        }
    }

    /// What a peer needs to access the memory.
    pub fn remote(&self) -> RemoteRegion {
        self.remote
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

    /// Ends remote access and returns the buffer. A peer that uses the key afterwards fails its
    /// connection. If the device will not let go of the memory, the buffer is leaked.
    pub fn revoke(mut self) -> Result<Buffer> {
        self.withdraw().expect("only revoke and drop withdraw, and each consumes the memory")
    }

    fn withdraw(&mut self) -> Option<Result<Buffer>> {
        let (buffer, registration) = self.exposed.take()?;
        let buffer = std::mem::ManuallyDrop::new(buffer);
        Some(registration.deregister().map(|()| std::mem::ManuallyDrop::into_inner(buffer)))
    }

    fn copy_in_steps(
        &self,
        offset: usize,
        len: usize,
        mut copy: impl FnMut(Span, usize),
    ) -> Result<()> {
        let (Some(range), Some((_, registration))) = (self.memory.get(offset, len), &self.exposed)
        else {
            return Err(Error::invalid(format!(
                "{len} bytes at offset {offset} lie outside the {} that are exposed",
                self.memory.len()
            )));
        };
        for done in (0..len).step_by(COPY_STEP) {
            if let Some(part) = range.get(done, COPY_STEP.min(len - done)) {
                registration.exclusively(|| copy(part, done));
            }
        }
        Ok(())
    }
}

impl Drop for ExposedMemory {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.withdraw() {
            tracing::warn!(%error, bytes = self.memory.len(), "leaking exposed memory");
        }
    }
}

impl fmt::Debug for ExposedMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExposedMemory").field("len", &self.memory.len()).finish_non_exhaustive()
    }
}
