//! The buffer that an operation owns.

#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::panic::AssertUnwindSafe;
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, io, slice};

use super::span::Span;
use super::store::Pooled;
use crate::error::{Error, ErrorKind, Result};

/// Keeps the bytes of some buffers registered, and hears when each is dropped.
pub(crate) struct Owner {
    is_on_host: bool,
    keeper: AssertUnwindSafe<Box<dyn TakeBack>>,
}

pub(crate) trait TakeBack: Send + Sync {
    /// Called with the whole capacity of a buffer that has been dropped.
    fn take_back(&self, span: Span);
}

impl Owner {
    pub fn of_pool(pool: impl TakeBack + 'static) -> Arc<Self> {
        Arc::new(Self { is_on_host: true, keeper: AssertUnwindSafe(Box::new(pool)) })
    }

    /// The owner of views of a user's memory. It keeps `claim` until the last view is gone.
    pub fn of_views<T: Send + Sync + 'static>(claim: T, is_on_host: bool) -> Arc<Self> {
        struct Keep<T>(T);
        impl<T: Send + Sync> TakeBack for Keep<T> {
            fn take_back(&self, _: Span) {}
        }
        Arc::new(Self { is_on_host, keeper: AssertUnwindSafe(Box::new(Keep(claim))) })
    }
}

/// Registered bytes with one owner: you, or the operation that you gave them to.
///
/// A buffer has a fixed capacity and a length within it. It dereferences to its first
/// [`len`](Self::len) bytes, which are what a send or a write carries and what a read fills. A
/// receive may fill the whole capacity, and sets the length. Dropping a buffer returns it to its
/// [pool](crate::BufferPool), if it has one.
///
/// # Examples
///
/// ```
/// use std::io::Write;
///
/// use rdma_core::{BufferPool, Device, ProtectionDomain};
///
/// let domain = ProtectionDomain::new(&Device::open(Device::SOFT)?)?;
/// let mut buffer = BufferPool::new(&domain, 64, 1)?.try_take()?;
/// write!(buffer, "page {}", 7)?;
/// assert_eq!((&*buffer, buffer.capacity()), (&b"page 7"[..], 64));
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[doc(alias("ibv_sge", "lkey"))]
pub struct Buffer {
    start: NonNull<u8>,
    len: u32,
    capacity: u32,
    key: u32,
    domain: u32,
    /// A store keeps the bytes registered if this is set, and an owner beside it only counts the
    /// buffer against a quota. Otherwise the owner keeps them.
    pooled: Option<Pooled>,
    owner: Option<Arc<Owner>>,
}

// SAFETY: a buffer is the sole owner of its bytes, as a `Box<[u8]>` is, or else a view,
// which is never dereferenced.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// An empty buffer over the bytes that `pooled` has the right to.
    #[inline(always)]
    pub(super) fn pooled(
        pooled: Pooled,
        start: NonNull<u8>,
        capacity: u32,
        key: u32,
        domain: u32,
    ) -> Self {
        Self { start, len: 0, capacity, key, domain, pooled: Some(pooled), owner: None }
    }

    /// A full buffer over `span`: a part of a pool's block, or a view of a user's memory.
    ///
    /// # Safety
    ///
    /// `owner` must keep `span`, of at most [`MAX_LEN`](super::MAX_LEN) bytes, registered under
    /// `key` in the domain with the id `domain`. Unless the bytes are initialised, writable and the
    /// buffer's alone, it must never be dereferenced, and so never reach a user.
    pub(crate) unsafe fn owned_by(owner: Arc<Owner>, span: Span, key: u32, domain: u32) -> Self {
        let start = NonNull::new(span.as_ptr()).expect("no span starts at address zero");
        let len = span.len() as u32;
        Self { start, len, capacity: len, key, domain, pooled: None, owner: Some(owner) }
    }

    /// Has `owner` told when this buffer of a store is dropped.
    #[inline]
    pub(crate) fn add_owner(&mut self, owner: &Arc<Owner>) -> Result<()> {
        if self.owner.is_some() {
            let message = "only a buffer from a `BufferPool` takes a quota's permit, and only one";
            return Err(Error::invalid(message));
        }
        self.owner = Some(owner.clone());
        Ok(())
    }

    pub(crate) fn emptied(mut self) -> Self {
        self.len = 0;
        self
    }

    /// The length of the contents.
    // Unlike the slice's `len`, this creates no reference to bytes that a device may be using.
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
    ///
    /// # Errors
    ///
    /// `MessageTooLarge` if `len` is past the capacity.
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
    ///
    /// # Errors
    ///
    /// `MessageTooLarge` if they do not fit. The contents are then unchanged.
    #[inline]
    pub fn copy_from(&mut self, bytes: &[u8]) -> Result<()> {
        self.set_len(bytes.len())?;
        self.copy_from_slice(bytes);
        Ok(())
    }

    /// Sets the length to as much of `remaining` as fits, and subtracts that from `remaining`.
    #[inline(always)]
    pub(crate) fn fill_from(&mut self, remaining: &mut u32) {
        self.len = self.capacity.min(*remaining);
        *remaining -= self.len;
    }

    /// Whether the CPU can read the bytes, as posting them inline does.
    #[inline]
    pub(crate) fn is_on_host(&self) -> bool {
        self.owner.as_ref().is_none_or(|owner| owner.is_on_host)
    }

    pub(crate) fn local_key(&self) -> u32 {
        self.key
    }

    pub(crate) fn domain_id(&self) -> u32 {
        self.domain
    }

    /// The bytes of the whole capacity if `whole` is set, and otherwise only the contents.
    ///
    /// # Safety
    ///
    /// While the span is in use, the buffer must stay alive and must not be dereferenced.
    #[inline]
    pub(crate) unsafe fn span(&self, whole: bool) -> Span {
        // SAFETY: the bytes are this buffer's, and the caller keeps references away from them.
        // Those of a view are claimed, and shared only among readers.
        unsafe { Span::new(self.start, if whole { self.capacity } else { self.len } as usize) }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped while the store or the owner lives, were zeroed by the kernel, and are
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
        // The store comes first, because a task that the quota wakes expects to find the buffer.
        self.pooled = None;
        if let Some(owner) = &self.owner {
            // SAFETY: the span only says which bytes are free. Nothing is accessed through it.
            owner.keeper.take_back(unsafe { self.span(true) });
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len).field("capacity", &self.capacity).finish()
    }
}
