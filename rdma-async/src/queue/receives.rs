//! Queues that only receive.

use std::pin::Pin;
use std::task::{Context, Poll};

use rdma_core::{
    Buffer, Completion, Failure, ProtectionDomain, QueuePairOptions, Result, TakeBuffer, Work,
};
use tokio::task::coop::cooperative;

use super::wrapper::impl_deref;
use super::{CompletionQueue, QueuePair};

/// The receiving side of a [`SharedReceiveQueue`], a [`RawPacketPair`](crate::RawPacketPair) or one
/// queue of a [`HashingPair`](crate::HashingPair). Clones refer to the same queue.
///
/// It dereferences to [`rdma_core::ReceiveQueue`] for everything that does not wait, such as
/// posting receives.
#[derive(Clone, Debug)]
pub struct ReceiveQueue {
    receives: rdma_core::ReceiveQueue,
    queue: CompletionQueue,
}

impl ReceiveQueue {
    pub(super) fn wrap(receives: &rdma_core::ReceiveQueue, queue: &CompletionQueue) -> Self {
        Self { receives: receives.clone(), queue: queue.clone() }
    }

    /// Waits for the oldest receive from [`post_recv`](rdma_core::ReceiveQueue::post_recv) to
    /// complete, and returns it.
    ///
    /// # Errors
    ///
    /// Fails if that receive failed, or once the queue has.
    /// [`error`](rdma_core::ReceiveQueue::error) tells the two apart.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses nothing, because the receives belong to the queue and not to the future.
    pub async fn recv(&self) -> Result<Completion, Failure<Work>> {
        cooperative(self.receives.recv()).await
    }
}

impl_deref!(ReceiveQueue, receives: rdma_core::ReceiveQueue);

/// A receive queue for many queue pairs, so that memory grows with the traffic and not with the
/// number of connections. Clones refer to the same queue, and it lives at least as long as its
/// queue pairs.
///
/// # Examples
///
/// ```
/// use rdma_async::*;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<()> {
/// let (device, options) = (Device::preferred()?, QueuePairOptions::new());
/// let domain = ProtectionDomain::new(&device)?;
/// let queue = CompletionQueue::new(&device, &CompletionQueueOptions::new())?;
/// let shared = SharedReceiveQueue::with_queue(&domain, &queue, &options)?;
/// shared.post_recv(domain.allocate(64)?)?;
///
/// let (server, client) = (shared.queue_pair(&options)?, QueuePair::new(&domain, &options)?);
/// server.connect(&client.endpoint()?)?;
/// client.connect(&server.endpoint()?)?;
/// client.send(domain.allocate(5)?).await?;
/// // The completion says on which queue pair the message arrived.
/// assert_eq!(shared.recv().await?.queue_pair_number(), Some(server.number()));
/// # Ok(()) }
/// ```
#[doc(alias("ibv_srq", "ibv_create_srq", "SRQ"))]
#[derive(Clone, Debug)]
pub struct SharedReceiveQueue {
    shared: rdma_core::SharedReceiveQueue,
    receives: ReceiveQueue,
}

impl SharedReceiveQueue {
    /// Creates a queue with the `receive_depth` and `max_segments` of `options`. Its receives, and
    /// the operations of its queue pairs, complete on `queue`.
    ///
    /// # Errors
    ///
    /// Fails as [`QueuePair::with_queue`] does, and with
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device has no shared receive queues.
    pub fn with_queue(
        domain: &ProtectionDomain,
        queue: &CompletionQueue,
        options: &QueuePairOptions,
    ) -> Result<Self> {
        let shared = rdma_core::SharedReceiveQueue::new(domain, &queue.0.queue, options)?;
        Ok(Self { receives: ReceiveQueue::wrap(&shared, queue), shared })
    }

    /// Creates a queue pair that takes its receives from this queue. Its `receive_depth` is
    /// therefore this queue's, and asking for any other than that or the default logs a warning.
    ///
    /// # Errors
    ///
    /// Fails as [`QueuePair::with_queue`] does.
    pub fn queue_pair(&self, options: &QueuePairOptions) -> Result<QueuePair> {
        Ok(QueuePair::wrap(self.shared.queue_pair(options)?, &self.receives.queue))
    }
}

impl_deref!(SharedReceiveQueue, receives: ReceiveQueue);

/// Offers `post` the buffers that a pool has now. If they run out, this arranges for the task to be
/// woken when one is returned.
pub(crate) fn post_receives(
    next_buffer: &mut TakeBuffer<'_>,
    cx: &mut Context<'_>,
    post: impl FnOnce(&mut dyn Iterator<Item = Buffer>) -> Result<()>,
) -> Result<()> {
    let mut taken = Ok(());
    post(&mut std::iter::from_fn(|| match Pin::new(&mut *next_buffer).poll(cx) {
        Poll::Ready(buffer) => buffer.map_err(|error| taken = Err(error)).ok(),
        Poll::Pending => None,
    }))?;
    taken
}
