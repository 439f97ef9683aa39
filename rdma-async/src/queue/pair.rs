//! Queue pairs whose operations are futures.

use std::sync::{Arc, OnceLock};

use rdma_core::{
    Buffer, BufferPool, Completion, Failure, ProtectionDomain, QueuePairOptions, RemoteRegion,
    Request, Result, Wait, Work,
};
use tokio::task::coop::cooperative;

use super::wrapper::{Returned, fn_execute, impl_deref, returning_buffer};
use super::{CompletionQueue, Pipeline, default_queues};
use crate::budget::Budgeted;

/// A reliable connection (RC) queue pair. Clones refer to the same queue pair, and any number of
/// tasks may await operations on it at once.
///
/// It dereferences to [`rdma_core::QueuePair`] for everything that does not wait, such as
/// connecting by hand and posting receives.
///
/// An operation is posted when its future is first polled, so only a [`pipeline`](Self::pipeline),
/// batches and sequential awaits are ordered. If the send queue is full, operations wait in turn.
///
/// # Examples
///
/// ```
/// use rdma_async::{Access, Device, ProtectionDomain, QueuePair, QueuePairOptions};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> rdma_async::Result<()> {
/// let domain = ProtectionDomain::new(&Device::preferred()?)?;
/// let left = QueuePair::new(&domain, &QueuePairOptions::new())?;
/// let right = QueuePair::new(&domain, &QueuePairOptions::new())?;
/// // An endpoint is a line of text, to be carried by any means.
/// left.connect(&right.endpoint()?.to_string().parse()?)?;
/// right.connect(&left.endpoint()?)?;
///
/// let memory = domain.expose(domain.allocate(4096)?, Access::READ)?;
/// memory.write_at(0, b"hello")?;
/// let buffer = left.read(domain.allocate(5)?, memory.remote()).await?;
/// assert_eq!(*buffer, *b"hello");
/// # Ok(())
/// # }
/// ```
#[doc(alias("ibv_qp", "QP"))]
#[derive(Clone, Debug)]
pub struct QueuePair {
    pair: rdma_core::QueuePair,
    queue: CompletionQueue,
    /// The buffers into which atomic operations fetch, created on first use.
    atomic_buffers: Arc<OnceLock<BufferPool>>,
}

impl QueuePair {
    /// Creates a queue pair in `domain`, on a completion queue that it shares with others of this
    /// runtime.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) or
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device cannot provide what `options`
    /// ask for, or with [`ResourcesExhausted`](crate::ErrorKind::ResourcesExhausted).
    ///
    /// # Panics
    ///
    /// Panics outside a tokio runtime that has I/O enabled.
    #[doc(alias = "ibv_create_qp")]
    pub fn new(domain: &ProtectionDomain, options: &QueuePairOptions) -> Result<Self> {
        Self::on_shared_queue(domain, Wait::default(), options)
    }

    /// Creates a queue pair in `domain` whose operations complete on `queue`.
    ///
    /// # Errors
    ///
    /// Fails as [`new`](Self::new) does, and if `queue` is on another device or has too little
    /// [room](CompletionQueue::room) left.
    pub fn with_queue(
        domain: &ProtectionDomain,
        queue: &CompletionQueue,
        options: &QueuePairOptions,
    ) -> Result<Self> {
        let pair = rdma_core::QueuePair::new(domain, &queue.0.queue, options)?;
        Ok(Self::wrap(pair, queue))
    }

    pub(super) fn wrap(pair: rdma_core::QueuePair, queue: &CompletionQueue) -> Self {
        Self { pair, queue: queue.clone(), atomic_buffers: Arc::default() }
    }

    pub(crate) fn on_shared_queue(
        domain: &ProtectionDomain,
        wait: Wait,
        options: &QueuePairOptions,
    ) -> Result<Self> {
        default_queues::with_room(domain.device(), wait, options.room(), |queue| {
            Self::with_queue(domain, queue, options)
        })
    }

    /// The queue on which this queue pair's operations complete.
    pub fn completion_queue(&self) -> &CompletionQueue {
        &self.queue
    }

    fn_execute! {
        /// Carries out a [`Request`], or a `Vec` of them as a batch. A batch is posted with one
        /// doorbell, and has one completion.
    }

    /// Starts an ordered pipeline of any operations. They share doorbells and completion entries,
    /// so this is the fastest way to keep many in flight.
    ///
    /// # Examples
    ///
    /// ```
    /// use rdma_async::{Buffer, QueuePair, RemoteRegion, Request, Result};
    ///
    /// /// Reads `remote` through a few buffers, and passes on the parts in order.
    /// async fn scan(
    ///     pair: &QueuePair,
    ///     remote: RemoteRegion,
    ///     mut visit: impl FnMut(&[u8]),
    /// ) -> Result<()> {
    ///     let mut offsets = (0..remote.len()).step_by(4096);
    ///     let read = |mut buffer: Buffer, offset: u64| {
    ///         buffer.set_len((remote.len() - offset).min(4096) as usize)?;
    ///         let part = remote.slice(offset, buffer.len() as u64)?;
    ///         Ok::<_, rdma_async::Error>(Request::read(buffer, part))
    ///     };
    ///     let mut pipeline = pair.pipeline();
    ///     for offset in offsets.by_ref().take(pipeline.room()) {
    ///         pipeline.push(read(pair.domain().allocate(4096)?, offset)?)?;
    ///     }
    ///     while let Some(result) = pipeline.next().await {
    ///         let buffer = result?.into_buffer().expect("a read has a buffer");
    ///         visit(&buffer);
    ///         if let Some(offset) = offsets.next() {
    ///             pipeline.push(read(buffer, offset)?)?;
    ///         }
    ///     }
    ///     Ok(())
    /// }
    /// ```
    pub fn pipeline(&self) -> Pipeline<'_> {
        Pipeline::new(self.pair.pipeline())
    }

    /// Sends `buffer` as one message, and returns it once the peer has acknowledged it.
    ///
    /// # Errors
    ///
    /// Fails as [`execute`](Self::execute) does, and hands the buffer back.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, the message either was never posted or is sent whole.
    #[doc(alias = "IBV_WR_SEND")]
    #[inline]
    pub fn send(&self, buffer: Buffer) -> impl Future<Output = Returned> + Send {
        returning_buffer(self.pair.execute(Request::send(buffer)))
    }

    /// Writes `buffer` to the start of `remote`, and returns it once the peer has acknowledged
    /// that.
    ///
    /// # Errors
    ///
    /// Fails as [`execute`](Self::execute) does, and hands the buffer back. If the peer refuses the
    /// key, range or access, the error is [`RemoteAccess`](crate::ErrorKind::RemoteAccess), and the
    /// queue pair fails.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, the write either was never posted or is carried out whole.
    #[doc(alias = "IBV_WR_RDMA_WRITE")]
    #[inline]
    pub fn write(
        &self,
        buffer: Buffer,
        remote: RemoteRegion,
    ) -> impl Future<Output = Returned> + Send {
        returning_buffer(self.pair.execute(Request::write(buffer, remote)))
    }

    /// Fills `buffer`, up to its length, from the start of `remote`. An empty buffer, such as a
    /// pool gives, is filled with as much of `remote` as its capacity allows.
    ///
    /// # Errors
    ///
    /// Fails as [`write`](Self::write) does.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, the buffer is dropped once the device has finished with it.
    #[doc(alias = "IBV_WR_RDMA_READ")]
    #[inline]
    pub fn read(
        &self,
        buffer: Buffer,
        remote: RemoteRegion,
    ) -> impl Future<Output = Returned> + Send {
        returning_buffer(self.pair.execute(Request::read(buffer, remote)))
    }

    /// Atomically adds `addend` to the 64-bit word at the start of `remote`, and returns its
    /// previous value. See [`Request::fetch_add`].
    ///
    /// # Errors
    ///
    /// Fails as [`write`](Self::write) does, and if the word is not aligned or the device has no
    /// atomic operations.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, the operation either was never posted or takes effect.
    #[doc(alias = "IBV_WR_ATOMIC_FETCH_AND_ADD")]
    pub async fn fetch_add(&self, remote: RemoteRegion, addend: u64) -> Result<u64> {
        self.execute_atomic(|word| Request::fetch_add(word, remote, addend)).await
    }

    /// Atomically replaces the 64-bit word at the start of `remote` with `new` if it equals
    /// `expected`, and returns its previous value. See [`Request::compare_swap`].
    ///
    /// # Errors
    ///
    /// Fails as [`fetch_add`](Self::fetch_add) does.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, the operation either was never posted or takes effect.
    #[doc(alias = "IBV_WR_ATOMIC_CMP_AND_SWP")]
    pub async fn compare_swap(&self, remote: RemoteRegion, expected: u64, new: u64) -> Result<u64> {
        self.execute_atomic(|word| Request::compare_swap(word, remote, expected, new)).await
    }

    async fn execute_atomic(&self, request: impl FnOnce(Buffer) -> Request) -> Result<u64> {
        // Devices keep fewer atomic operations than this in flight, so waiting for a buffer costs
        // no throughput.
        const BUFFERS: usize = 64;
        let atomic_buffers = match self.atomic_buffers.get() {
            Some(atomic_buffers) => atomic_buffers,
            None => BufferPool::new(self.domain(), 8, BUFFERS)
                .map(|new| self.atomic_buffers.get_or_init(|| new))?,
        };
        let mut word = atomic_buffers.take().await?;
        word.copy_from(&[0; 8])?;
        Ok(self.execute(request(word)).await?.fetched().expect("the request was an atomic one"))
    }

    /// Posts a request or a batch, waiting if the send queue is full, but does not wait for it to
    /// complete. Its result comes out of [`CompletionQueue::completions`] with `tag`, and it
    /// occupies the send queue until it is taken from there.
    ///
    /// Use a completion queue of your own, because a shared one's stream has every user's tags.
    ///
    /// # Errors
    ///
    /// Fails, and hands the work back, if it cannot be posted. Later failures come out of the
    /// stream.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, the work was not posted.
    pub async fn submit(&self, tag: u64, work: impl Into<Work>) -> Result<(), Failure<Work>> {
        cooperative(self.pair.submit(tag, work)).await
    }

    /// Waits for the oldest receive from [`post_recv`](rdma_core::QueuePair::post_recv) to
    /// complete, and returns it.
    ///
    /// # Errors
    ///
    /// Once the queue pair has failed, this returns the messages that had already arrived, and then
    /// the cause.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses nothing, because the receives belong to the queue pair and not to the
    /// future.
    #[inline]
    pub fn recv(&self) -> impl Future<Output = Result<Completion, Failure<Work>>> + Send {
        Budgeted(self.pair.recv(), std::convert::identity)
    }
}

impl_deref!(QueuePair, pair: rdma_core::QueuePair);

impl rdma_core::WrapsQueuePair for QueuePair {}

impl AsRef<rdma_core::QueuePair> for QueuePair {
    fn as_ref(&self) -> &rdma_core::QueuePair {
        &self.pair
    }
}
