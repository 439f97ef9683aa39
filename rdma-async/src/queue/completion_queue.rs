//! A completion queue with the task that drives it.

use std::sync::Arc;

use futures::Stream;
use tokio::task::coop::cooperative;

use crate::reactor::{Registered, Task};
use crate::{CompletionQueueOptions, Device, Fields, Result, Tagged};

/// Where the operations of any number of queue pairs finish. Clones are the same queue.
///
/// One task for each queue sleeps on its completion channel, and runs only while some future has
/// to wait. [`QueuePair::new`](crate::QueuePair::new) finds a queue by itself: make one to choose
/// how it waits, to ask for optional [`Fields`], or to read its
/// [`completions`](Self::completions).
#[derive(Clone, Debug)]
pub struct CompletionQueue(pub(super) Arc<Driven>);

#[derive(Debug)]
pub(super) struct Driven {
    pub queue: rdma_core::CompletionQueue,
    _driver: Task,
}

impl CompletionQueue {
    /// A queue on `device`. Each queue pair reserves its [room](crate::QueuePairOptions::room), so
    /// the queue cannot overrun.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime with I/O enabled.
    pub fn new(device: &Device, options: &CompletionQueueOptions) -> Result<Self> {
        let (queue, channel) = rdma_core::CompletionQueue::new(device, options)?;
        let _driver = Task::spawn(Registered::new(channel)?.drive());
        Ok(Self(Arc::new(Driven { queue, _driver })))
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

    /// The room that no queue pair has reserved.
    pub fn room(&self) -> usize {
        self.0.queue.room()
    }

    /// The results of the operations that were [submitted](crate::QueuePair::submit) with a tag.
    /// Several streams share them. A stream ends only when the device or the runtime is gone.
    ///
    /// Dropping the stream, or a wait for its next item, loses nothing.
    pub fn completions(&self) -> impl Stream<Item = Tagged> + Send + Unpin + use<> {
        Box::pin(futures::stream::unfold(self.clone(), |this| async {
            let tagged = cooperative(this.0.queue.next()).await?;
            Some((tagged, this))
        }))
    }
}
