//! A message straight from a user's memory.

use std::ops::RangeBounds;

use super::AsQueuePair;
use crate::buffer::MAX_LEN;
use crate::error::{Error, Result};
use crate::memory::{LocalMemory, Purpose, SharedLease, Storage};
use crate::queue::QueuePair;
use crate::work::Request;

impl<T: Storage> LocalMemory<T> {
    /// Sends `range` as one message, without copying it, and waits until the peer has acknowledged.
    ///
    /// # Errors
    ///
    /// `WouldBlock` if something is writing in the range. `InvalidInput` if the range is not within
    /// the memory, or the connection is in another protection domain. The peer's limit on the size
    /// of a message is not known here: a longer one fails the connection with `MessageTooLarge`.
    ///
    /// # Cancel safety
    ///
    /// The message either was never posted or goes out whole. Its range stays in use until the
    /// memory has [settled](Self::settled).
    pub async fn send(
        &self,
        range: impl RangeBounds<usize>,
        connection: &(impl AsQueuePair + ?Sized),
    ) -> Result<()> {
        let (pair, range) = (connection.as_queue_pair(), self.bounded(range));
        if self.lender().key_in(pair.domain()).is_none() {
            return Err(Error::invalid(super::OTHER_DOMAIN));
        } else if range.len() > MAX_LEN {
            let len = range.len();
            return Err(Error::invalid(format!(
                "a message of {len} bytes is past the limit of {MAX_LEN}"
            )));
        }
        let lease = SharedLease::new(self.lender().lease_range(Purpose::Source, &range)?.0);
        // SAFETY: the lease claims the range, which is short enough. The request only reads it, and
        // is dropped unseen when it comes back.
        #[allow(unsafe_code)]
        let view = unsafe { lease.view(range.start, range.len() as u32, pair.domain()) };
        let _sending = Sending(Some(lease), pair);
        pair.execute(Request::send(view)).await?;
        Ok(())
    }
}

/// Leaves the lease to the posted request if the send is cancelled.
struct Sending<'a>(Option<SharedLease>, &'a QueuePair);

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        if let Some(lease) = self.0.take() {
            lease.abandon(std::iter::once(self.1.abandoned().clone()));
        }
    }
}
