//! Queues that only receive.

use std::ops::Deref;

use super::work_queues::WorkQueues;
use super::{CompletionQueue, QueuePair, QueuePairType};
use crate::buffer::{Buffer, Buffers};
use crate::description::Capabilities;
use crate::error::{Error, Result};
use crate::log;
use crate::memory::ProtectionDomain;
use crate::options::QueuePairOptions;
use crate::work::{Completion, Failure, Work};

/// Posted receives that belong to no single connection. Clones are the same queue.
///
/// One receive can fail while the queue goes on. [`error`](Self::error) tells the two apart.
#[doc(alias("ibv_wq"))]
#[derive(Clone, Debug)]
pub struct ReceiveQueue(pub(crate) QueuePair);

impl ReceiveQueue {
    /// See [`QueuePair::post_recv`].
    #[doc(alias("ibv_post_srq_recv", "ibv_post_wq_recv"))]
    #[inline]
    pub fn post_recv(&self, buffers: impl Into<Buffers>) -> Result<(), Failure<Work>> {
        self.0.post_recv(buffers)
    }

    /// See [`QueuePair::post_recv_all`].
    pub fn post_recv_all(&self, buffers: impl IntoIterator<Item = Buffer>) -> Result<()> {
        self.0.post_recv_all(buffers)
    }

    /// See [`QueuePair::submit_recv`].
    #[inline]
    pub fn submit_recv(&self, tag: u64, buffers: impl Into<Buffers>) -> Result<(), Failure<Work>> {
        self.0.submit_recv(tag, buffers)
    }

    /// How many more receives can be posted now.
    #[inline]
    pub fn receive_room(&self) -> usize {
        self.0.receive_room()
    }

    /// Takes the oldest finished receive from [`post_recv`](Self::post_recv).
    ///
    /// # Errors
    ///
    /// A receive that failed hands its buffers back. See [`error`](Self::error) for whether the
    /// queue goes on.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses nothing, because the receives belong to the queue.
    pub async fn recv(&self) -> Result<Completion, Failure<Work>> {
        self.0.recv().await
    }

    /// The domain whose buffers can be posted here.
    pub fn domain(&self) -> &ProtectionDomain {
        self.0.domain()
    }

    /// Why the whole queue has stopped, if it has.
    pub fn error(&self) -> Option<Error> {
        self.0.error()
    }
}

/// Receives for many queue pairs, so that memory grows with the traffic and not with the number
/// of connections. Clones are the same queue, and it lives as long as its queue pairs.
///
/// [`Completion::queue_pair_number`] says which of them a message came from.
///
/// # Examples
///
/// ```
/// use rdma_core::*;
///
/// let domain = ProtectionDomain::new(&Device::open(Device::SOFT)?)?;
/// let (queue, _channel) = CompletionQueue::new(domain.device(), &CompletionQueueOptions::new())?;
/// let shared = SharedReceiveQueue::new(&domain, &queue, &QueuePairOptions::new())?;
/// shared.post_recv(domain.allocate(4096)?)?;
/// // A message to either of these takes that receive.
/// let first = shared.queue_pair(&QueuePairOptions::new())?;
/// let second = shared.queue_pair(&QueuePairOptions::new())?;
/// assert_ne!(first.number(), second.number());
/// # Ok::<_, rdma_core::Error>(())
/// ```
#[doc(alias("ibv_srq", "SRQ"))]
#[derive(Clone, Debug)]
pub struct SharedReceiveQueue(ReceiveQueue);

impl SharedReceiveQueue {
    /// A queue with the `receive_depth` and `max_segments` of `options`. Its receives, and the
    /// operations of its queue pairs, finish on `queue`.
    ///
    /// # Errors
    ///
    /// As for [`QueuePair::new`], and `Unsupported` if the device has no shared receive queues.
    #[doc(alias("ibv_create_srq"))]
    pub fn new(
        domain: &ProtectionDomain,
        queue: &CompletionQueue,
        options: &QueuePairOptions,
    ) -> Result<Self> {
        domain.device().info().require(Capabilities::SHARED_RECEIVES)?;
        options.check_for(domain.device().info())?;
        let options = options.clone().send_depth(0);
        let create = || domain.raw().create_shared_receive_queue(queue.raw(), &options);
        QueuePair::with_type(domain, queue, (QueuePairType::SharedReceives, &options), create)
            .map(|pair| Self(ReceiveQueue(pair)))
    }

    /// A queue pair that takes its receives from here. Its `receive_depth` is therefore this
    /// queue's. Adapters cannot limit one queue pair's share, so asking for any other depth than
    /// that or the default logs a warning.
    ///
    /// # Errors
    ///
    /// As for [`QueuePair::new`].
    pub fn queue_pair(&self, options: &QueuePairOptions) -> Result<QueuePair> {
        let receives = &self.0.0.0;
        let (domain, queue) = (self.domain(), &receives.queue);
        options.check_for(domain.device().info())?;
        let (asked, shared) = (options.receive_depth, receives.state.receive_depth);
        if asked != shared && asked != QueuePairOptions::new().receive_depth {
            log::warn!(
                "a queue pair on a shared receive queue has that queue's `receive_depth`, \
                 {shared}, and not {asked}; leave the option out"
            );
        }
        let options = options.clone().receive_depth(0);
        let create =
            || domain.raw().create_connected_pair(queue.raw(), &options, Some(&receives.provider));
        let pair_type = (QueuePairType::Connected, &options);
        WorkQueues::new(domain, queue, pair_type, Some(receives.clone()), create).map(QueuePair)
    }
}

impl Deref for SharedReceiveQueue {
    type Target = ReceiveQueue;

    #[inline]
    fn deref(&self) -> &ReceiveQueue {
        &self.0
    }
}
