//! A limit on one user's share of a pool's buffers.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;

use crate::buffer::{Buffer, Owner, Span, TakeBack};
use crate::error::Result;
use crate::sync::Semaphore;

/// Limits how many buffers of a shared [`BufferPool`](crate::BufferPool) one of its users holds.
/// Clones are the same quota.
///
/// # Examples
///
/// ```
/// use futures::FutureExt;
/// use rdma_core::*;
///
/// let domain = ProtectionDomain::new(&Device::open(Device::SOFT)?)?;
/// let (pool, quota) = (BufferPool::new(&domain, 4096, 100)?, BufferQuota::new(1));
/// let mut buffer = pool.try_take()?;
/// quota.acquire().now_or_never().unwrap().attach(&mut buffer)?;
/// assert_eq!(quota.available(), 0);
/// drop(buffer);
/// assert_eq!(quota.available(), 1);
/// # Ok::<_, Error>(())
/// ```
#[derive(Clone)]
pub struct BufferQuota {
    permits: Arc<Semaphore>,
    /// Each buffer that has a permit holds this, which releases the permit.
    owner: Arc<Owner>,
}

impl TakeBack for Arc<Semaphore> {
    fn take_back(&self, _: Span) {
        self.release(1);
    }
}

impl BufferQuota {
    /// A quota of `limit` buffers.
    pub fn new(limit: u32) -> Self {
        let permits = Arc::new(Semaphore::new(limit as usize));
        Self { owner: Owner::of_pool(permits.clone()), permits }
    }

    /// How many permits can be had without waiting.
    pub fn available(&self) -> usize {
        self.permits.available()
    }

    /// Waits in turn for the permit to hold one more buffer.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses no permit.
    pub async fn acquire(&self) -> QuotaPermit<'_> {
        let mut acquire = self.permits.acquire(1);
        poll_fn(|cx| acquire.poll(cx.waker())).await;
        QuotaPermit(self)
    }
}

impl fmt::Debug for BufferQuota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferQuota").field("available", &self.available()).finish()
    }
}

/// One buffer's part of a [`BufferQuota`]. Dropping the permit returns it.
#[derive(Debug)]
#[must_use]
pub struct QuotaPermit<'a>(&'a BufferQuota);

impl QuotaPermit<'_> {
    /// Hands the permit to `buffer`, which returns it when it is dropped.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if the buffer is not from a `BufferPool`, or has a permit already.
    pub fn attach(self, buffer: &mut Buffer) -> Result<()> {
        buffer.add_owner(&self.0.owner).map(|()| std::mem::forget(self))
    }
}

impl Drop for QuotaPermit<'_> {
    fn drop(&mut self) {
        self.0.permits.release(1);
    }
}
