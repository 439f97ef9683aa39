//! Buffers that are registered once and used many times.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::ProtectionDomain;
use super::storage::Pinned;
use crate::buffer::{Buffer, BufferStore, Take};
use crate::error::{Error, ErrorKind, Result};

/// Equal registered buffers, which come back when dropped. Clones share the buffers.
///
/// Taking and returning one allocates nothing, and takes a lock only while somebody waits. The
/// buffer that came back last goes out first, since it is the likeliest to be in the cache.
///
/// # Examples
///
/// ```
/// use rdma_core::*;
///
/// let domain = ProtectionDomain::new(&Device::open(Device::SOFT)?)?;
/// let pool = BufferPool::new(&domain, 4096, 1)?;
/// let buffer = pool.try_take()?;
/// assert_eq!(pool.try_take().unwrap_err().kind(), ErrorKind::WouldBlock);
/// drop(buffer);
/// assert!(pool.try_take()?.is_empty());
/// # Ok::<_, rdma_core::Error>(())
/// ```
#[derive(Clone)]
pub struct BufferPool(Arc<BufferStore>);

impl BufferPool {
    /// Registers `count` buffers of `capacity` bytes each.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if `count` is zero or a size is past its limit, and `ResourcesExhausted` if
    /// the process may lock no more memory.
    pub fn new(domain: &ProtectionDomain, capacity: usize, count: usize) -> Result<Self> {
        Self::growing(domain, capacity, count, count)
    }

    /// Registers `initial` buffers now, and more on demand up to `limit` (at most 1,048,576).
    /// The pool never shrinks.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new), and `InvalidInput` if `initial` is past `limit`.
    pub fn growing(
        domain: &ProtectionDomain,
        capacity: usize,
        initial: usize,
        limit: usize,
    ) -> Result<Self> {
        let owned = domain.clone();
        let register = Box::new(move |len| Pinned::new_block(&owned, len));
        BufferStore::new(domain.id(), capacity, (initial, limit), register)
            .map(|store| Self(Arc::new(store)))
    }

    /// The capacity of each buffer.
    pub fn buffer_capacity(&self) -> usize {
        self.0.buffer_len()
    }

    /// Takes an empty buffer without waiting.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::WouldBlock`] if all are in use, and otherwise as for [`take`](Self::take).
    #[inline]
    pub fn try_take(&self) -> Result<Buffer> {
        self.0.try_take().unwrap_or_else(|| {
            Err(Error::new(ErrorKind::WouldBlock, "every buffer of the pool is in use"))
        })
    }

    /// Takes an empty buffer, and waits its turn if all are in use.
    ///
    /// # Errors
    ///
    /// Fails only if the pool has to grow and cannot register more memory.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses no buffer.
    #[inline]
    pub fn take(&self) -> TakeBuffer<'_> {
        TakeBuffer(self.0.take())
    }
}

impl fmt::Debug for BufferPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferPool")
            .field("buffer_capacity", &self.buffer_capacity())
            .field("limit", &self.0.limit())
            .finish()
    }
}

/// The future of [`BufferPool::take`]. Polled again after finishing, it takes another buffer.
#[must_use = "futures do nothing unless polled"]
pub struct TakeBuffer<'a>(Take<'a>);

impl Future for TakeBuffer<'_> {
    type Output = Result<Buffer>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll(cx.waker())
    }
}

impl fmt::Debug for TakeBuffer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TakeBuffer").finish_non_exhaustive()
    }
}
