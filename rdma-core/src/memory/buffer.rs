//! Registered memory, and the buffers that it is cut into.

#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::{fmt, io, slice};

use crossbeam_queue::ArrayQueue;

use super::storage::Pinned;
use super::{Access, Lease, MAX_LEN, Mapping, ProtectionDomain, Span};
use crate::sync::{Semaphore, lock};
use crate::{Error, ErrorKind, Result};

/// Buffers start on their own cache line, so that neighbours do not share one with the device.
const ALIGNMENT: usize = 64;

/// The part of a block that belongs to one buffer. There is one `Place` for each part.
struct Place {
    start: NonNull<u8>,
    key: u32,
}

// SAFETY: a place is the sole owner of its bytes, as a `Box<[u8]>` is.
unsafe impl Send for Place {}
// SAFETY: as above.
unsafe impl Sync for Place {}

/// Equal buffers, registered in blocks as they are first needed.
pub(crate) struct Store {
    /// It has a permit for each buffer that is not out, whether or not it exists yet.
    pub semaphore: Semaphore,
    free: ArrayQueue<Place>,
    blocks: Mutex<(Vec<Pinned>, usize)>,
    buffer_len: u32,
    domain: ProtectionDomain,
}

impl Store {
    const MAX_BUFFERS: usize = 1 << 20;

    pub fn new(
        domain: &ProtectionDomain,
        buffer_len: usize,
        initial: usize,
        limit: usize,
    ) -> Result<Arc<Self>> {
        if buffer_len > MAX_LEN {
            return Err(Error::invalid(format!(
                "a buffer of {buffer_len} bytes is past the limit of {MAX_LEN}; use several"
            )));
        }
        if !(initial.max(1)..=Self::MAX_BUFFERS).contains(&limit) {
            return Err(Error::invalid(format!(
                "a pool's limit must be from {} to {} buffers, not {limit}",
                initial.max(1),
                Self::MAX_BUFFERS
            )));
        }
        let store = Self {
            semaphore: Semaphore::new(limit),
            free: ArrayQueue::new(limit),
            blocks: Mutex::default(),
            buffer_len: buffer_len as u32,
            domain: domain.clone(),
        };
        if initial > 0 {
            store.add_block(&mut lock(&store.blocks), initial)?;
        }
        Ok(Arc::new(store))
    }

    pub fn buffer_len(&self) -> usize {
        self.buffer_len as usize
    }

    /// Turns a permit into an empty buffer. On failure the permit goes back.
    #[inline]
    pub fn redeem(self: &Arc<Self>) -> Result<Buffer> {
        let place = match self.free.pop() {
            Some(place) => place,
            None => self.grow().inspect_err(|_| self.semaphore.release(1))?,
        };
        Ok(Buffer {
            start: place.start,
            key: place.key,
            len: 0,
            capacity: self.buffer_len,
            domain: self.domain.id(),
            store: Some(self.clone()),
            lease: None,
        })
    }

    /// Grows by half, so that registrations stay few and little locked memory lies unused.
    #[cold]
    fn grow(&self) -> Result<Place> {
        let mut blocks = lock(&self.blocks);
        loop {
            if let Some(place) = self.free.pop() {
                return Ok(place);
            }
            let count = blocks.1.div_ceil(2).max(1).min(self.free.capacity() - blocks.1);
            // At the limit, the caller's permit stands for a buffer on its way into `free`.
            if count > 0 {
                self.add_block(&mut blocks, count)?;
            }
        }
    }

    fn add_block(&self, (blocks, total): &mut (Vec<Pinned>, usize), count: usize) -> Result<()> {
        let stride = self.buffer_len().max(1).next_multiple_of(ALIGNMENT);
        let mapping = Mapping::new(stride.saturating_mul(count))?;
        let block = Pinned::new(&self.domain, mapping, Access::empty())?;
        let (memory, key) = (block.location.span, block.registration().local_key());
        let parts = (0..count).filter_map(|index| memory.get(index * stride, stride));
        for start in parts.filter_map(|part| NonNull::new(part.as_ptr())) {
            let _ = self.free.push(Place { start, key });
        }
        blocks.push(block);
        *total += count;
        Ok(())
    }
}

/// Registered bytes with one owner: you, or the operation that you gave them to.
///
/// A buffer has a fixed capacity and a length within it. It dereferences to its first
/// [`len`](Self::len) bytes, which are what a send or a write carries and what a read fills. A
/// receive may fill the whole capacity, and sets the length. Dropping a buffer returns it to its
/// [pool](crate::BufferPool), if it has one.
pub struct Buffer {
    start: NonNull<u8>,
    len: u32,
    capacity: u32,
    key: u32,
    domain: u32,
    /// One of these keeps the bytes registered. With a lease, the buffer is a transfer's view of a
    /// user's memory, and no user sees it. They are no enum for the sake of a request's layout.
    store: Option<Arc<Store>>,
    lease: Option<Arc<Lease>>,
}

// SAFETY: a buffer is the sole owner of its bytes, as a `Box<[u8]>` is, or else a leased view,
// which is never dereferenced.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// # Safety
    ///
    /// `lease` must keep `span`, of at most [`MAX_LEN`] bytes, registered under `key`. The buffer
    /// must never be dereferenced.
    pub(super) unsafe fn leased(
        lease: Arc<Lease>,
        span: Span,
        key: u32,
        domain: &ProtectionDomain,
    ) -> Self {
        let start = NonNull::new(span.as_ptr()).expect("no span starts at address zero");
        let len = span.len() as u32;
        Self {
            start,
            len,
            capacity: len,
            key,
            domain: domain.id(),
            store: None,
            lease: Some(lease),
        }
    }

    /// The length of the contents.
    // Unlike the slice's, this makes no reference to bytes that a device may have.
    #[inline]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    /// Whether the length is zero.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The most bytes that the buffer holds.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity as usize
    }

    /// Changes the length and none of the bytes. Growing uncovers zeros, or what an earlier user
    /// of a pooled buffer left.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        if len > self.capacity() {
            let message = format!("{len} bytes do not fit a buffer of {}", self.capacity);
            return Err(Error::new(ErrorKind::MessageTooLarge, message));
        }
        self.len = len as u32;
        Ok(())
    }

    /// Replaces the contents with `bytes`.
    #[inline]
    pub fn copy_from(&mut self, bytes: &[u8]) -> Result<()> {
        self.set_len(bytes.len())?;
        self.copy_from_slice(bytes);
        Ok(())
    }

    /// Takes as much of `remaining` as fits for its length.
    pub(crate) fn fill_from(&mut self, remaining: &mut u32) {
        self.len = self.capacity.min(*remaining);
        *remaining -= self.len;
    }

    /// Whether the CPU can read the bytes, as posting them inline does.
    #[inline]
    pub(crate) fn is_on_host(&self) -> bool {
        self.lease.as_ref().is_none_or(|lease| lease.is_on_host())
    }

    pub(crate) fn local_key(&self) -> u32 {
        self.key
    }

    pub(crate) fn domain_id(&self) -> u32 {
        self.domain
    }

    /// The whole capacity, or only the contents.
    ///
    /// # Safety
    ///
    /// While the span is in use, the buffer must stay alive and must not be dereferenced.
    #[inline]
    pub(crate) unsafe fn span(&self, whole: bool) -> Span {
        // SAFETY: the bytes are this buffer's, and the caller keeps references away from them.
        // Those of a leased view are claimed, and shared only among readers.
        unsafe { Span::new(self.start, if whole { self.capacity } else { self.len } as usize) }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped while `store` lives, were zeroed by the kernel, and are
        // lent to a device only while no user can reach the buffer.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len as usize) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`; no other buffer has these bytes.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len as usize) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

/// Appends, up to the capacity.
impl io::Write for Buffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let start = self.len();
        let count = bytes.len().min(self.capacity() - start);
        self.set_len(start + count)?;
        self[start..].copy_from_slice(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        if let Some(store) = &self.store {
            let _ = store.free.push(Place { start: self.start, key: self.key });
            store.semaphore.release(1);
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len).field("capacity", &self.capacity).finish()
    }
}
