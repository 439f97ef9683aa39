//! Whole Ethernet frames.

use std::ops::Deref;

use futures::FutureExt;
use tokio::task::coop::cooperative;

use super::pair::{Returned, only_buffer};
use super::{CompletionQueue, ReceiveQueue};
use crate::{Buffer, Completion, Failure, FrameOptions, ProtectionDomain, Request, Result, Work};

/// A queue pair that sends and receives Ethernet frames, from the destination address up to but
/// without the checksum. Clones are the same queue pair. It needs `CAP_NET_RAW`.
#[derive(Clone, Debug)]
pub struct RawPacketPair {
    pair: rdma_core::RawPacketPair,
    receives: ReceiveQueue,
}

impl RawPacketPair {
    /// A queue pair in `domain` whose operations finish on `queue`.
    pub fn with_queue(
        domain: &ProtectionDomain,
        queue: &CompletionQueue,
        options: &FrameOptions,
    ) -> Result<Self> {
        let pair = rdma_core::RawPacketPair::new(domain, &queue.0.queue, options)?;
        Ok(Self { receives: ReceiveQueue::wrap(&pair, queue), pair })
    }

    /// Sends the frame of a [`Request::send`], or a `Vec` of them as a batch.
    ///
    /// Cancelled, the work either was never posted or runs to its end.
    #[inline]
    pub fn execute<W: Into<Work>>(
        &self,
        work: W,
    ) -> impl Future<Output = Result<Completion, Failure<Work>>> + Send + use<'_, W> {
        cooperative(self.pair.execute(work))
    }

    /// Sends `frame`, and returns it once it has left.
    ///
    /// Cancelled, the frame either was never posted or goes out whole.
    #[inline]
    pub fn send(&self, frame: Buffer) -> impl Future<Output = Returned> + Send {
        self.execute(Request::send(frame)).map(only_buffer)
    }
}

impl Deref for RawPacketPair {
    type Target = ReceiveQueue;

    #[inline]
    fn deref(&self) -> &ReceiveQueue {
        &self.receives
    }
}

/// Spreads received frames over several work queues, so that each can have its own thread. See
/// [`rdma_core::HashingPair`].
///
/// Dropping it stops the queues.
#[derive(Debug)]
pub struct HashingPair {
    _pair: rdma_core::HashingPair,
    queues: Vec<ReceiveQueue>,
}

impl HashingPair {
    /// Makes a work queue for each of `queues`, on which its receives finish. Their number is a
    /// power of two up to 256, and they need not differ.
    pub fn with_queues(
        domain: &ProtectionDomain,
        queues: &[CompletionQueue],
        options: &FrameOptions,
    ) -> Result<Self> {
        let inner: Vec<_> = queues.iter().map(|queue| queue.0.queue.clone()).collect();
        let _pair = rdma_core::HashingPair::new(domain, &inner, options)?;
        let queues = _pair.queues().iter().zip(queues);
        Ok(Self {
            queues: queues.map(|(work, queue)| ReceiveQueue::wrap(work, queue)).collect(),
            _pair,
        })
    }

    /// The work queues, in the order of their completion queues.
    pub fn queues(&self) -> &[ReceiveQueue] {
        &self.queues
    }
}
