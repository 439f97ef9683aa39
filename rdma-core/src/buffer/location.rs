//! What a registration is asked for: where the memory is, and what peers may do to it.

use std::os::fd::RawFd;

use super::span::Span;
use crate::error::{Error, ErrorKind, Result};

bitflags::bitflags! {
    /// What peers may do to [`ExposedMemory`](crate::ExposedMemory), or under a [`Grant`](crate::Grant).
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    #[doc(alias = "ibv_access_flags")]
    pub struct Access: u32 {
        /// RDMA READ.
        const READ = 1;
        /// RDMA WRITE.
        const WRITE = 1 << 1;
        /// Fetch-and-add and compare-and-swap.
        const ATOMIC = 1 << 2;
        /// Lets an adapter that offers it place writes in any order, which on some hosts is
        /// faster. They have still all landed before a later message or immediate value arrives.
        const RELAXED_ORDERING = 1 << 16;
    }
}

impl Access {
    pub(crate) fn lets_peers_write(self) -> bool {
        self.intersects(Self::WRITE | Self::ATOMIC)
    }

    pub(crate) fn admits_peers(self) -> bool {
        !self.difference(Self::RELAXED_ORDERING).is_empty()
    }
}

/// This is `pub` only because the sealed part of `Storage` returns it. Users cannot name it.
#[derive(Clone, Copy, Debug)]
pub struct Location {
    pub(crate) span: Span,
    pub(crate) medium: Medium,
    /// Whether anything may write through the span.
    pub(crate) is_writable: bool,
}

/// Where memory is. Outside the host's own, a span is only a range of addresses for an adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Medium {
    Host,
    Device,
    DmaBuf { descriptor: RawFd, offset: u64 },
}

impl Location {
    pub(crate) fn host(span: Span) -> Self {
        Self { span, medium: Medium::Host, is_writable: true }
    }

    /// Returns a range for the CPU to access, and refuses memory that it cannot reach.
    pub(crate) fn part(self, offset: usize, len: usize) -> Result<Span> {
        if self.medium != Medium::Host {
            let message = "the CPU cannot reach a device's memory; copy with that device's own API";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(self.get(offset, len)?.span)
    }

    /// The `len` bytes from `offset` on.
    pub(crate) fn get(self, offset: usize, len: usize) -> Result<Self> {
        let span = self.span.get(offset, len).ok_or_else(|| {
            let size = self.span.len();
            Error::invalid(format!("{len} bytes at offset {offset} lie outside a memory of {size}"))
        })?;
        let medium = match self.medium {
            Medium::DmaBuf { descriptor, offset: start } => {
                Medium::DmaBuf { descriptor, offset: start.saturating_add(offset as u64) }
            }
            medium => medium,
        };
        Ok(Self { span, medium, ..self })
    }

    pub(crate) fn check_writable(self) -> Result<()> {
        let message = "the memory is read-only, so nothing may be written into it";
        if self.is_writable { Ok(()) } else { Err(Error::invalid(message)) }
    }
}
