//! A completion queue with the task that drives it.

use std::sync::Arc;

use futures::Stream;
use rdma_core::{CompletionQueueOptions, Device, Fields, Result, Tagged};
use tokio::task::coop::cooperative;

use crate::reactor::Registered;
use crate::task::Task;

/// The queue on which the operations of any number of queue pairs complete. Clones refer to the
/// same queue.
///
/// Each queue has a background task, which sleeps on its completion channel and runs only while
/// some future is waiting. [`QueuePair::new`](crate::QueuePair::new) finds a queue by itself.
/// Create your own to choose how it waits, to ask for optional [`Fields`], or to read its
/// [`completions`](Self::completions).
///
/// # Examples
///
/// Submitting with a tag needs no future for each operation:
///
/// ```
/// use futures::StreamExt;
/// use rdma_async::*;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<()> {
/// let device = Device::preferred()?;
/// let domain = ProtectionDomain::new(&device)?;
/// let queue = CompletionQueue::new(&device, &CompletionQueueOptions::new())?;
/// let left = QueuePair::with_queue(&domain, &queue, &QueuePairOptions::new())?;
/// let right = QueuePair::with_queue(&domain, &queue, &QueuePairOptions::new())?;
/// left.connect(&right.endpoint()?)?;
/// right.connect(&left.endpoint()?)?;
///
/// let target = domain.expose(domain.allocate(64)?, Access::WRITE)?;
/// left.submit(7, Request::write(domain.allocate(64)?, target.remote())).await?;
/// let (tag, result) = queue.completions().next().await.unwrap();
/// assert_eq!((tag, result?.byte_len()), (7, 64));
/// # Ok(()) }
/// ```
#[doc(alias("ibv_cq", "CQ"))]
#[derive(Clone, Debug)]
pub struct CompletionQueue(pub(super) Arc<Inner>);

#[derive(Debug)]
pub(super) struct Inner {
    pub queue: rdma_core::CompletionQueue,
    _driver: Task,
}

impl CompletionQueue {
    /// Creates a queue on `device`, and spawns its task. Each queue pair reserves its
    /// [room](crate::QueuePairOptions::room) in the queue, so the queue cannot overrun.
    ///
    /// # Errors
    ///
    /// Fails if the capacity is beyond the device's limit, if the device lacks a required field
    /// ([`Unsupported`](crate::ErrorKind::Unsupported)), or if it is out of resources.
    ///
    /// # Panics
    ///
    /// Panics outside a tokio runtime that has I/O enabled.
    #[doc(alias("ibv_create_cq", "ibv_create_cq_ex"))]
    pub fn new(device: &Device, options: &CompletionQueueOptions) -> Result<Self> {
        let (queue, channel) = rdma_core::CompletionQueue::new(device, options)?;
        let _driver = Task::spawn(Registered::new(channel)?.drive());
        Ok(Self(Arc::new(Inner { queue, _driver })))
    }

    /// The device that the queue is on.
    pub fn device(&self) -> &Device {
        self.0.queue.device()
    }

    /// The optional fields that completions carry: the required ones, and the wanted ones that the
    /// device has.
    pub fn fields(&self) -> Fields {
        self.0.queue.fields()
    }

    /// How many entries are still free for further queue pairs to reserve.
    pub fn room(&self) -> usize {
        self.0.queue.room()
    }

    /// A stream of the results of operations that were [submitted](crate::QueuePair::submit) with a
    /// tag. If there are several streams, each result goes to one of them. A stream ends only when
    /// the device or the runtime is gone.
    ///
    /// # Cancel safety
    ///
    /// Dropping the stream, or cancelling a wait for its next item, loses no result.
    #[doc(alias = "ibv_poll_cq")]
    pub fn completions(&self) -> impl Stream<Item = Tagged> + Send + Unpin + use<> {
        Box::pin(futures::stream::unfold(self.clone(), |this| async {
            let tagged = cooperative(this.0.queue.next()).await?;
            Some((tagged, this))
        }))
    }
}

/// Two handles are equal if they refer to the same queue.
impl PartialEq for CompletionQueue {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for CompletionQueue {}
