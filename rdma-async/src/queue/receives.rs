//! Queues that only receive.

use std::ops::Deref;

use tokio::task::coop::cooperative;

use super::{CompletionQueue, QueuePair};
use crate::{Completion, Failure, ProtectionDomain, QueuePairOptions, Result, Work};

/// Posted receives that belong to no single connection. Clones are the same queue.
///
/// It dereferences to rdma-core's for all that does not wait, such as posting receives.
#[derive(Clone, Debug)]
pub struct ReceiveQueue {
    receives: rdma_core::ReceiveQueue,
    queue: CompletionQueue,
}

impl ReceiveQueue {
    pub(super) fn wrap(receives: &rdma_core::ReceiveQueue, queue: &CompletionQueue) -> Self {
        Self { receives: receives.clone(), queue: queue.clone() }
    }

    /// Takes the oldest finished receive from [`post_recv`](rdma_core::ReceiveQueue::post_recv).
    ///
    /// Cancelling loses nothing: the receives belong to the queue.
    pub async fn recv(&self) -> Result<Completion, Failure<Work>> {
        cooperative(self.receives.recv()).await
    }
}

impl Deref for ReceiveQueue {
    type Target = rdma_core::ReceiveQueue;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.receives
    }
}

/// Receives for many queue pairs, so that memory grows with the traffic and not with the number
/// of connections. Clones are the same queue, and it lives as long as its queue pairs.
///
/// [`Completion::queue_pair_number`] says which of them a message came from.
#[derive(Clone, Debug)]
pub struct SharedReceiveQueue {
    shared: rdma_core::SharedReceiveQueue,
    receives: ReceiveQueue,
}

impl SharedReceiveQueue {
    /// A queue with the `receive_depth` and `max_segments` of `options`. Its receives, and the
    /// operations of its queue pairs, finish on `queue`.
    pub fn with_queue(
        domain: &ProtectionDomain,
        queue: &CompletionQueue,
        options: &QueuePairOptions,
    ) -> Result<Self> {
        let shared = rdma_core::SharedReceiveQueue::new(domain, &queue.0.queue, options)?;
        Ok(Self { receives: ReceiveQueue::wrap(&shared, queue), shared })
    }

    /// A queue pair that takes its receives from here. The `receive_depth` is ignored.
    pub fn queue_pair(&self, options: &QueuePairOptions) -> Result<QueuePair> {
        Ok(QueuePair::wrap(self.shared.queue_pair(options)?, &self.receives.queue))
    }
}

impl Deref for SharedReceiveQueue {
    type Target = ReceiveQueue;

    #[inline]
    fn deref(&self) -> &ReceiveQueue {
        &self.receives
    }
}
