//! A user's own memory, registered for transfers.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use super::storage::Pinned;
use super::{Lender, ProtectionDomain, Storage};
use crate::buffer::Access;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::work::Failure;

/// [`Storage`] of any size that [transfers](crate::Transfer) read and write, and of which
/// peers reach only the ranges that they are [granted](Self::grant).
///
/// Any number of transfers, grants and borrows may use it at once, each byte by many readers or by one
/// writer. One that would break this rule fails with [`ErrorKind::WouldBlock`].
///
/// Dropping it does not wait. If a cancelled transfer is still in flight, the storage is dropped
/// once the device has let go of it, on a background thread.
///
/// # Examples
///
/// ```
/// use rdma_core::*;
///
/// let domain = ProtectionDomain::new(&Device::open(Device::SOFT)?)?;
/// let memory = domain.register(vec![0; 8])?;
/// memory.with_bytes_mut(..5, |bytes| bytes.copy_from_slice(b"hello"))?;
/// assert_eq!(memory.with_bytes(1..3, <[u8]>::to_vec)?, b"el");
/// # Ok::<_, rdma_core::Error>(())
/// ```
#[doc(alias("ibv_mr"))]
pub struct LocalMemory<T> {
    lender: Arc<Lender>,
    /// This is invariant, because the storage comes back as exactly the type that went in.
    storage: PhantomData<fn(T) -> T>,
}

impl<T: Storage> LocalMemory<T> {
    pub(super) fn new(domain: &ProtectionDomain, storage: T) -> Result<Self, Failure<T>> {
        // Nobody sees a byte before its completion, so the order of arrival cannot matter.
        let pinned = Pinned::new(domain, storage, Access::RELAXED_ORDERING)?;
        Ok(Self { lender: Lender::new(pinned), storage: PhantomData })
    }

    /// The length in bytes, which is never zero.
    #[expect(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.lender.len()
    }

    /// Lends `range` to `look`, unless something is writing there.
    ///
    /// # Errors
    ///
    /// `WouldBlock` if something is, `InvalidInput` if the range is not within the memory, and
    /// `Unsupported` for a GPU's memory.
    pub fn with_bytes<R>(
        &self,
        range: impl RangeBounds<usize>,
        look: impl FnOnce(&[u8]) -> R,
    ) -> Result<R> {
        self.lender.with_bytes(self.bounded(range), look)
    }

    /// Lends `range` to `change`, unless something is reading or writing there.
    ///
    /// # Errors
    ///
    /// As for [`with_bytes`](Self::with_bytes).
    pub fn with_bytes_mut<R>(
        &self,
        range: impl RangeBounds<usize>,
        change: impl FnOnce(&mut [u8]) -> R,
    ) -> Result<R> {
        self.lender.with_bytes_mut(self.bounded(range), change)
    }

    /// Registers the memory in `domain` too, so that connections on another device can use it.
    /// Doing so again changes nothing.
    ///
    /// # Errors
    ///
    /// As for [`ProtectionDomain::register`].
    pub fn register_in(&self, domain: &ProtectionDomain) -> Result<()> {
        self.lender.register_in(domain)
    }

    /// Names the devices that are closest to this memory, such as those on a GPU's PCIe switch. A
    /// transfer over several rails then uses other devices only while none of these works. With no
    /// devices, the memory's NUMA node decides again.
    pub fn prefer<'a>(&self, devices: impl IntoIterator<Item = &'a Device>) {
        self.lender.prefer(devices.into_iter().map(|device| device.name().to_owned()).collect());
    }

    /// Waits until the device has let go of the transfers that have been cancelled so far.
    ///
    /// Their posted requests run to the end; to cut that short, drop the connection or
    /// [fail](crate::QueuePair::fail) the queue pair.
    ///
    /// # Errors
    ///
    /// Fails if the device or the runtime has gone, in which case the memory is held until the
    /// queue pair is dropped.
    ///
    /// # Cancel safety
    ///
    /// Cancelling changes nothing.
    pub async fn settled(&self) -> Result<()> {
        self.lender.settled().await
    }

    /// Waits until the memory has [settled](Self::settled), deregisters it and returns the storage.
    ///
    /// # Errors
    ///
    /// As for `settled`, with the memory handed back. If the device will not deregister the memory,
    /// the storage is leaked.
    ///
    /// # Cancel safety
    ///
    /// Cancelling drops the memory. After `settled` this does not wait, so it cannot be cancelled.
    pub async fn release(self) -> Result<T, Failure<Self>> {
        if let Err(error) = self.settled().await {
            return Err(Failure::new(error, self));
        }
        let Some(pinned) = self.lender.take() else {
            let message =
                "the memory is held by a grant, or by a transfer that was resumed or leaked";
            return Err(Failure::new(Error::new(ErrorKind::WouldBlock, message), self));
        };
        pinned.into_inner().map_err(Failure::empty_handed)
    }

    pub(crate) fn lender(&self) -> &Arc<Lender> {
        &self.lender
    }

    pub(crate) fn bounded(&self, range: impl RangeBounds<usize>) -> Range<usize> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        match range.end_bound() {
            Bound::Included(&end) => start..end.saturating_add(1),
            Bound::Excluded(&end) => start..end,
            Bound::Unbounded => start..self.len(),
        }
    }
}

impl<T> Drop for LocalMemory<T> {
    fn drop(&mut self) {
        drop(self.lender.take());
    }
}

impl<T> fmt::Debug for LocalMemory<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LocalMemory").field("len", &self.lender.len()).finish_non_exhaustive()
    }
}
