//! Memory that Rust does not own.

#![allow(unsafe_code)]

use std::fmt;
use std::fs::File;
use std::num::NonZeroUsize;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::NonNull;

use super::Mapping;
use super::storage::{Locate, Storage};
use crate::buffer::{Location, Medium, Span};
use crate::error::{Error, Result};

/// A dma-buf has no address, so requests use one that is made up. It must share its offset within
/// a page, of any size, with the real offset.
const DMA_BUF_BASE: NonZeroUsize = NonZeroUsize::new(1 << 30).unwrap();

/// Memory from C, a file or a GPU, to [register](crate::ProtectionDomain::register) or
/// [expose](crate::ProtectionDomain::expose).
///
/// Each constructor takes a `keeper`, which is dropped with this value and never while an adapter
/// can reach the memory: let its destructor free the memory, or pass `()`.
///
/// A device's memory needs an adapter, and the methods that copy or lend bytes refuse it. It has
/// been tested against a double of libibverbs only, never on a GPU.
pub struct ForeignMemory {
    location: Location,
    _keeper: Box<dyn Send>,
}

impl ForeignMemory {
    /// `len` bytes that the CPU can reach, such as a C library's or a mapped file's.
    ///
    /// # Safety
    ///
    /// Until `keeper` is dropped, the bytes must stay initialised, readable and writable; for a
    /// file, that rules out truncation. While they are registered or exposed, nothing else may
    /// access those that a transfer, a peer or a method of this crate is accessing, unless both
    /// only read.
    pub unsafe fn from_raw(start: NonNull<u8>, len: usize, keeper: impl Send + 'static) -> Self {
        // SAFETY: the caller's promise is the span's.
        let location = Location::host(unsafe { Span::new(start, len) });
        Self { location, _keeper: Box::new(keeper) }
    }

    /// The whole of `file`, mapped for reading only. Like [`ReadOnly`](crate::ReadOnly) storage, it
    /// can be sent, written to peers and opened for reading.
    ///
    /// # Errors
    ///
    /// Fails if the file is empty, is not open for reading, or cannot be mapped.
    ///
    /// # Safety
    ///
    /// Nothing, in this process or another, may change or truncate the file while the result lives.
    pub unsafe fn map_file(file: &File) -> Result<Self> {
        let len = file.metadata().map_err(|error| Error::os("read a file's length", error))?.len();
        let mapping = Mapping::of_file(file, usize::try_from(len).unwrap_or(usize::MAX))?;
        // SAFETY: the mapping keeps the bytes readable, the caller promises that they do not
        // change, and the location is not writable.
        let span = unsafe { Span::new(NonNull::from(&*mapping).cast(), mapping.len()) };
        let location = Location { is_writable: false, ..Location::host(span) };
        Ok(Self { location, _keeper: Box::new(mapping) })
    }

    /// `len` bytes at an address that only a peer-memory driver, such as `nvidia-peermem`, knows.
    ///
    /// # Safety
    ///
    /// As for [`from_dma_buf`](Self::from_dma_buf).
    pub unsafe fn from_device_address(
        address: NonZeroUsize,
        len: usize,
        keeper: impl Send + 'static,
    ) -> Self {
        Self::on_device(address, len, Medium::Device, Box::new(keeper))
    }

    /// `len` bytes from `offset` on in a dma-buf, such as one that a GPU's driver exported. Needs
    /// libibverbs 34 and Linux 5.12.
    ///
    /// # Safety
    ///
    /// The memory must stay allocated until `keeper` is dropped. While it is registered or
    /// exposed, an adapter may read and write it, so no Rust reference may point into it, and the
    /// caller orders the device's own work with transfers.
    pub unsafe fn from_dma_buf(
        descriptor: OwnedFd,
        offset: u64,
        len: usize,
        keeper: impl Send + 'static,
    ) -> Self {
        let address = DMA_BUF_BASE | (offset % DMA_BUF_BASE.get() as u64) as usize;
        let medium = Medium::DmaBuf { descriptor: descriptor.as_raw_fd(), offset };
        Self::on_device(address, len, medium, Box::new((descriptor, keeper)))
    }

    fn on_device(address: NonZeroUsize, len: usize, medium: Medium, keeper: Box<dyn Send>) -> Self {
        // SAFETY: with this medium, nothing reads or writes through the span.
        let span = unsafe { Span::new(NonNull::without_provenance(address), len) };
        Self { location: Location { span, medium, is_writable: true }, _keeper: keeper }
    }
}

impl Storage for ForeignMemory {}

impl Locate for ForeignMemory {
    fn locate(&mut self) -> Location {
        self.location
    }
}

impl fmt::Debug for ForeignMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Location { span, medium, .. } = self.location;
        f.debug_struct("ForeignMemory").field("len", &span.len()).field("medium", &medium).finish()
    }
}
