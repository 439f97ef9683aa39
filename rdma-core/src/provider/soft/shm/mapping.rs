//! Sealed memory that another process maps too, and may write at any moment.
//!
//! No reference to its bytes is ever made. Words are accessed atomically, and everything else is
//! only copied. The seals keep the peer from shrinking it, after which an access would raise SIGBUS.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io;
use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::buffer::Span;
use crate::sync::primitive::Ordering;
use crate::transport::shm::RingMemory;

/// Each ring starts on a page, for pages of up to this size.
const MAX_PAGE: usize = 64 * 1024;
const RING_LEN: usize = MappedRing::LEN.next_multiple_of(MAX_PAGE);
const FILE_LEN: usize = 2 * RING_LEN;

/// With strict accounting, the first write to a shared page raises SIGBUS if no memory is left, and
/// the peer can make any page new again.
pub(super) fn check_overcommit() -> io::Result<()> {
    match std::fs::read_to_string("/proc/sys/vm/overcommit_memory").is_ok_and(|it| it.trim() == "2")
    {
        true => Err(io::Error::other("vm.overcommit_memory is 2")),
        false => Ok(()),
    }
}

/// Makes the memory of a new link.
pub(super) fn create() -> io::Result<OwnedFd> {
    // Growing a file past this limit raises SIGXFSZ.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < FILE_LEN as u64) {
        return Err(io::Error::other(format!("`ulimit -f` is below {FILE_LEN} bytes")));
    }
    let file =
        rustix::fs::memfd_create("rdma-link", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::ftruncate(&file, FILE_LEN as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Maps memory from [`create`], which may have come from the peer. The first ring is written by the
/// end that made it.
pub(super) fn map(file: &OwnedFd) -> io::Result<[MappedRing; 2]> {
    // The seal is checked first, since the size means nothing without it. Huge pages can be sealed
    // too, but raise SIGBUS when their pool is empty.
    let is_sound = rustix::fs::fcntl_get_seals(file).is_ok_and(|it| it.contains(SealFlags::SHRINK))
        && rustix::fs::fstatfs(file)?.f_type == libc::TMPFS_MAGIC as rustix::fs::FsWord
        && rustix::fs::fstat(file)?.st_size == FILE_LEN as i64;
    if !is_sound {
        return Err(io::Error::other("the descriptor is not sealed memory of the right size"));
    }
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel chooses the address, so no existing memory is affected.
    let start =
        unsafe { rustix::mm::mmap(ptr::null_mut(), FILE_LEN, access, MapFlags::SHARED, file, 0)? };
    let start = NonNull::new(start.cast::<u8>()).ok_or(io::ErrorKind::OutOfMemory)?;
    let mapping = Arc::new(Mapping(start));
    // SAFETY: the offset is within the mapping.
    let second = unsafe { start.add(RING_LEN) };
    Ok([start, second].map(|start| MappedRing { start, _mapping: mapping.clone() }))
}

struct Mapping(NonNull<u8>);

// SAFETY: the pointer is only used to unmap, which any thread may do.
unsafe impl Send for Mapping {}
// SAFETY: a shared reference gives no access.
unsafe impl Sync for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and each ring in it has kept it alive.
        let _ = unsafe { rustix::mm::munmap(self.0.as_ptr().cast(), FILE_LEN) };
    }
}

#[derive(Clone)]
pub(crate) struct MappedRing {
    start: NonNull<u8>,
    _mapping: Arc<Mapping>,
}

// SAFETY: every access already has to be sound while another process makes its own.
unsafe impl Send for MappedRing {}
// SAFETY: as above.
unsafe impl Sync for MappedRing {}

impl MappedRing {
    #[inline]
    fn range(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(len <= Self::LEN && offset <= Self::LEN - len, "the ring's offsets are its own");
        self.start.as_ptr().wrapping_add(offset)
    }

    #[inline]
    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the word is aligned, lies within the mapping, and lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.range(offset & !7, 8).cast()) }
    }

    /// Gives the records' pages back to the kernel, after which they read as zeros. Only the ring's
    /// writer may do this, and only once the reader has consumed everything.
    pub fn release_pages(&self) {
        let len = (Self::CAPACITY + Self::MAX_PAYLOAD) / MAX_PAGE * MAX_PAGE;
        // SAFETY: the range is within the mapping, whose bytes may change at any time anyway.
        let _ = unsafe { rustix::mm::madvise(self.range(0, len).cast(), len, Advice::LinuxRemove) };
    }
}

type Memcpy = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;

/// The C library's `memcpy`, as a foreign call that the compiler knows nothing about. Otherwise it
/// could assume that the shared bytes stay as they are, and read them again in place of the copy.
#[inline]
fn opaque_memcpy() -> Memcpy {
    static MEMCPY: Memcpy = libc::memcpy;
    // SAFETY: the static is valid for reads.
    unsafe { ptr::read_volatile(&raw const MEMCPY) }
}

impl RingMemory for MappedRing {
    const CAPACITY: usize = 256 * 1024;
    const MAX_PAYLOAD: usize = 32 * 1024;

    #[inline]
    fn load(&self, offset: usize, ordering: Ordering) -> u64 {
        self.word(offset).load(ordering)
    }

    #[inline]
    fn store(&self, offset: usize, value: u64, ordering: Ordering) {
        self.word(offset).store(value, ordering);
    }

    #[inline]
    fn swap(&self, offset: usize, value: u64, ordering: Ordering) -> u64 {
        self.word(offset).swap(value, ordering)
    }

    #[inline]
    fn copy_in(&self, offset: usize, from: Span) {
        let to = self.range(offset, from.len());
        // SAFETY: a span is readable, the range is within the mapping, and no span points into that.
        unsafe { opaque_memcpy()(to.cast(), from.as_ptr().cast(), from.len()) };
    }

    #[inline]
    fn copy_out(&self, offset: usize, to: Span) {
        let from = self.range(offset, to.len());
        // SAFETY: a span is writable, the range is within the mapping, and no span points into that.
        // If the peer writes meanwhile, the copy gets some of its old bytes and some of its new ones.
        unsafe { opaque_memcpy()(to.as_ptr().cast(), from.cast(), to.len()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_sealed_memory_of_the_right_size_is_mapped() {
        let memory = |flags, len: usize, seals| {
            let file = rustix::fs::memfd_create("test", MemfdFlags::ALLOW_SEALING | flags)?;
            rustix::fs::ftruncate(&file, len as u64)?;
            rustix::fs::fcntl_add_seals(&file, seals).map(|()| file)
        };
        let plain = MemfdFlags::empty();
        assert!(map(&memory(plain, FILE_LEN, SealFlags::SHRINK).unwrap()).is_ok());
        assert!(map(&memory(plain, FILE_LEN, SealFlags::GROW).unwrap()).is_err());
        assert!(map(&memory(plain, FILE_LEN - 1, SealFlags::SHRINK).unwrap()).is_err());
        assert!(
            map(&memory(plain, FILE_LEN, SealFlags::SHRINK | SealFlags::WRITE).unwrap()).is_err()
        );
        let on_disk = tempfile::tempfile().unwrap();
        on_disk.set_len(FILE_LEN as u64).unwrap();
        assert!(map(&on_disk.into()).is_err());
    }

    #[test]
    fn the_peer_cannot_shrink_new_memory_and_punching_it_is_harmless() {
        let file = create().unwrap();
        let [ring, _] = map(&file).unwrap();
        ring.store(0, 7, Ordering::Relaxed);
        assert_eq!(rustix::fs::ftruncate(&file, 0), Err(rustix::io::Errno::PERM));
        let punch = rustix::fs::FallocateFlags::PUNCH_HOLE | rustix::fs::FallocateFlags::KEEP_SIZE;
        rustix::fs::fallocate(&file, punch, 0, FILE_LEN as u64).unwrap();
        assert_eq!(ring.load(0, Ordering::Relaxed), 0);
    }
}
