//! The raw packet queue pair.

use std::ops::Deref;

use crate::error::Result;
use crate::memory::ProtectionDomain;
use crate::options::FrameOptions;
use crate::queue::{CompletionQueue, Operation, QueuePair, QueuePairType, ReceiveQueue};
use crate::work::{Failure, Work};

/// A queue pair that sends and receives Ethernet frames, from the destination address up to but
/// without the checksum. Clones are the same queue pair. It needs `CAP_NET_RAW`.
#[doc(alias("IBV_QPT_RAW_PACKET", "ibv_create_flow"))]
#[derive(Clone, Debug)]
pub struct RawPacketPair(ReceiveQueue);

impl RawPacketPair {
    /// A queue pair in `domain` whose operations finish on `queue`.
    ///
    /// # Errors
    ///
    /// As for [`QueuePair::new`]. `PermissionDenied` without `CAP_NET_RAW`, and `Unsupported` if
    /// the device lacks what the options ask for.
    pub fn new(
        domain: &ProtectionDomain,
        queue: &CompletionQueue,
        options: &FrameOptions,
    ) -> Result<Self> {
        options.check_for(domain.device().info())?;
        let create = || domain.raw().create_raw_packet_pair(queue.raw(), options);
        QueuePair::with_type(domain, queue, (QueuePairType::Frames, &options.pair), create)
            .map(|pair| Self(ReceiveQueue(pair)))
    }

    /// Sends the frame of a [`Request::send`](crate::Request::send), or a batch of them. See
    /// [`QueuePair::execute`], also for what cancelling does.
    #[inline]
    pub fn execute(&self, work: impl Into<Work>) -> Operation<'_> {
        self.0.0.execute(work)
    }

    /// See [`QueuePair::try_submit`].
    #[inline]
    pub fn try_submit(&self, tag: u64, work: impl Into<Work>) -> Result<(), Failure<Work>> {
        self.0.0.try_submit(tag, work)
    }
}

impl Deref for RawPacketPair {
    type Target = ReceiveQueue;

    #[inline]
    fn deref(&self) -> &ReceiveQueue {
        &self.0
    }
}
