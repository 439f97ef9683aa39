//! Receive work queues, and the queue pair that spreads frames over them.

use std::fmt;

use crate::description::Capabilities;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::ProtectionDomain;
use crate::options::FrameOptions;
use crate::provider;
use crate::queue::{CompletionQueue, QueuePair, QueuePairType, ReceiveQueue};

/// Spreads received frames over several work queues, so that each can have its own thread. One
/// flow's frames stay in one queue: an adapter hashes the IPv4 addresses, and the embedded provider
/// the kernel's notion of a flow. It needs `CAP_NET_RAW`.
///
/// Dropping it stops the queues.
#[doc(alias("RSS", "ibv_create_rwq_ind_table", "ibv_create_wq"))]
pub struct HashingPair {
    /// This is `None` only inside `drop`, which must stop the steering before the queues.
    group: Option<provider::RssGroup>,
    queues: Vec<ReceiveQueue>,
}

impl HashingPair {
    const MAX_QUEUES: usize = 256;

    /// Makes a work queue for each of `queues`, on which its receives finish. Their number is a
    /// power of two up to 256, and they need not differ.
    ///
    /// # Errors
    ///
    /// As for [`RawPacketPair::new`](crate::RawPacketPair::new), and `InvalidInput` for another
    /// number of queues.
    pub fn new(
        domain: &ProtectionDomain,
        queues: &[CompletionQueue],
        options: &FrameOptions,
    ) -> Result<Self> {
        domain.device().info().require(Capabilities::HASHING)?;
        options.check_for(domain.device().info())?;
        let (count, limit) = (queues.len(), Self::MAX_QUEUES);
        if !count.is_power_of_two() || count > limit {
            return Err(Error::invalid(format!(
                "frames are spread over a power of two of queues, up to {limit}, not {count}"
            )));
        }
        let sizes = options.pair.clone().send_depth(0);
        let work_queue = |queue: &CompletionQueue| {
            let create = || domain.raw().create_rss_queue(queue.raw(), options);
            QueuePair::with_type(domain, queue, (QueuePairType::Frames, &sizes), create)
                .map(ReceiveQueue)
        };
        let queues = queues.iter().map(work_queue).collect::<Result<Vec<_>>>()?;
        let members: Vec<_> = queues.iter().map(|queue| queue.0.raw()).collect();
        let group = Some(domain.raw().create_rss_group(&members, options)?);
        Ok(Self { group, queues })
    }

    /// The work queues, in the order of their completion queues.
    pub fn queues(&self) -> &[ReceiveQueue] {
        &self.queues
    }
}

impl Drop for HashingPair {
    fn drop(&mut self) {
        drop(self.group.take());
        for queue in &self.queues {
            queue.0.fail(Error::new(ErrorKind::Disconnected, "the hashing queue pair was dropped"));
        }
    }
}

impl fmt::Debug for HashingPair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HashingPair").field("queues", &self.queues.len()).finish()
    }
}
