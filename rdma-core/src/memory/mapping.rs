//! Memory maps.

#![allow(unsafe_code)]

use std::fs::File;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::{fmt, slice};

use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

use crate::error::{Error, ErrorKind, Result};

const HUGE_PAGE: usize = 2 << 20;

/// Where a [`Mapping`] gets its 2 MiB pages, which need fewer of an adapter's translations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum HugePages {
    /// From the kernel's transparent huge pages, as far as it has any. The rest are normal pages.
    Transparent,
    /// From those set aside by `vm.nr_hugepages`. Fails if there are too few.
    Reserved,
}

/// Zeroed, page-aligned memory that shares no page with anything else.
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
    mapped: usize,
}

// SAFETY: a mapping is the sole owner of its bytes, as a `Box<[u8]>` is.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `len` bytes, at least one.
    ///
    /// # Errors
    ///
    /// Fails if `len` is zero, or the kernel has no room for it.
    pub fn new(len: usize) -> Result<Self> {
        Self::map(len, len, MapFlags::empty()).map_err(|error| not_mapped(len, error))
    }

    /// Maps `len` bytes, at least one, in whole huge pages.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new), and `ResourcesExhausted` if too few reserved pages are free.
    pub fn with_huge_pages(len: usize, pages: HugePages) -> Result<Self> {
        let mapped = len.checked_next_multiple_of(HUGE_PAGE).unwrap_or(usize::MAX);
        if pages == HugePages::Reserved {
            let flags = MapFlags::HUGETLB | MapFlags::HUGE_2MB;
            return Self::map(len, mapped, flags).map_err(|error| match error {
                Errno::NOMEM => too_few_reserved(mapped / HUGE_PAGE),
                _ => not_mapped(len, error),
            });
        }
        let mapping = Self::map(len, mapped, MapFlags::empty()).map_err(|e| not_mapped(len, e))?;
        // SAFETY: the range is the new mapping, and this advice changes none of its bytes. A
        // kernel without transparent huge pages refuses it, which leaves normal ones.
        let _ = unsafe { madvise(mapping.start.as_ptr().cast(), mapped, Advice::LinuxHugepage) };
        Ok(mapping)
    }

    /// Maps a file's first `len` bytes for reading. The result must never be borrowed mutably.
    pub(super) fn of_file(file: &File, len: usize) -> Result<Self> {
        if isize::try_from(len).is_err() || len == 0 {
            return Err(Error::invalid(format!("a file of {len} bytes cannot be mapped")));
        }
        // SAFETY: the kernel chooses the address, so no existing mapping is replaced.
        let start =
            unsafe { mmap(ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, file, 0) }
                .map_err(|error| Error::os(format_args!("map a file of {len} bytes"), error))?;
        let start = NonNull::new(start.cast()).expect("the kernel never chooses address zero");
        Ok(Self { start, len, mapped: len })
    }

    fn map(len: usize, mapped: usize, flags: MapFlags) -> Result<Self, Errno> {
        // No slice may be longer.
        isize::try_from(mapped).map_err(|_| Errno::NOMEM)?;
        let (protection, flags) = (ProtFlags::READ | ProtFlags::WRITE, flags | MapFlags::PRIVATE);
        // SAFETY: the kernel chooses the address, so no existing mapping is replaced.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), mapped, protection, flags) }?;
        let start = NonNull::new(start.cast()).expect("the kernel never chooses address zero");
        Ok(Self { start, len, mapped })
    }
}

fn not_mapped(len: usize, error: Errno) -> Error {
    Error::os(format_args!("map {len} bytes of memory"), error)
}

fn too_few_reserved(count: usize) -> Error {
    let message = format!(
        "fewer than {count} reserved huge pages of 2 MiB are free; raise `vm.nr_hugepages`, or use \
         `HugePages::Transparent`"
    );
    Error::new(ErrorKind::ResourcesExhausted, message)
}

impl Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped, were zeroed by the kernel, and have no other owner.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Mapping {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl AsMut<[u8]> for Mapping {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping's, and nothing borrows it any more.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.mapped) };
    }
}

impl fmt::Debug for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mapping").field("len", &self.len).finish()
    }
}
