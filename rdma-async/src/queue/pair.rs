//! Queue pairs whose operations are futures.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use futures::FutureExt;
use tokio::task::coop::cooperative;

use super::{CompletionQueue, shared};
use crate::{
    Buffer, BufferPool, Completion, Failure, ProtectionDomain, QueuePairOptions, RemoteRegion,
    Request, Result, Wait, Work,
};

/// A reliable connection's send and receive queues. Clones are the same queue pair, and any number
/// of tasks may await operations on it at once.
///
/// It dereferences to rdma-core's queue pair for all that does not wait, such as connecting by
/// hand and posting receives:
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
///
/// An operation is posted when first polled, so only batches and sequential awaits are ordered. If
/// the send queue is full, it waits its turn. Cancelled, it either was never posted or runs to its
/// end, and the queue pair drops its buffers then.
#[derive(Clone, Debug)]
pub struct QueuePair {
    pair: rdma_core::QueuePair,
    queue: CompletionQueue,
    /// Where atomic operations put what they fetch.
    words: Arc<OnceLock<BufferPool>>,
}

impl QueuePair {
    /// A queue pair in `domain`, on a completion queue that it shares with others of this runtime.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime with I/O enabled.
    pub fn new(domain: &ProtectionDomain, options: &QueuePairOptions) -> Result<Self> {
        Self::on_shared_queue(domain, Wait::default(), options)
    }

    /// A queue pair in `domain` whose operations finish on `queue`.
    pub fn with_queue(
        domain: &ProtectionDomain,
        queue: &CompletionQueue,
        options: &QueuePairOptions,
    ) -> Result<Self> {
        let pair = rdma_core::QueuePair::new(domain, &queue.0.queue, options)?;
        Ok(Self::wrap(pair, queue))
    }

    pub(super) fn wrap(pair: rdma_core::QueuePair, queue: &CompletionQueue) -> Self {
        Self { pair, queue: queue.clone(), words: Arc::default() }
    }

    pub(crate) fn on_shared_queue(
        domain: &ProtectionDomain,
        wait: Wait,
        options: &QueuePairOptions,
    ) -> Result<Self> {
        shared::with_room(domain.device(), wait, options.room(), |queue| {
            Self::with_queue(domain, queue, options)
        })
    }

    /// The queue that operations finish on.
    pub fn completion_queue(&self) -> &CompletionQueue {
        &self.queue
    }

    /// Carries out a [`Request`], or a `Vec` of them as a batch: one doorbell, one completion.
    ///
    /// Cancelled, the work either was never posted or runs to its end.
    #[inline]
    pub fn execute<W: Into<Work>>(
        &self,
        work: W,
    ) -> impl Future<Output = Result<Completion, Failure<Work>>> + Send + use<'_, W> {
        cooperative(self.pair.execute(work))
    }

    /// Sends `buffer` as one message, and returns it once the peer has acknowledged.
    ///
    /// Cancelled, the message either was never posted or goes out whole.
    #[inline]
    pub fn send(&self, buffer: Buffer) -> impl Future<Output = Returned> + Send {
        self.execute(Request::send(buffer)).map(only_buffer)
    }

    /// Writes `buffer` to the start of `remote`, and returns it once the peer has acknowledged.
    ///
    /// Cancelled, the write either was never posted or goes out whole.
    #[inline]
    pub fn write(
        &self,
        buffer: Buffer,
        remote: RemoteRegion,
    ) -> impl Future<Output = Returned> + Send {
        self.execute(Request::write(buffer, remote)).map(only_buffer)
    }

    /// Fills `buffer`, up to its length, from the start of `remote`. An empty buffer, as it comes
    /// from a pool, takes as much of `remote` as it has room for.
    ///
    /// Cancelled, the buffer is dropped once the device has finished with it.
    #[inline]
    pub fn read(
        &self,
        buffer: Buffer,
        remote: RemoteRegion,
    ) -> impl Future<Output = Returned> + Send {
        self.execute(Request::read(buffer, remote)).map(only_buffer)
    }

    /// Adds `addend` to the word at the start of `remote`, and returns what it held before. See
    /// [`Request::fetch_add`].
    ///
    /// Cancelled, the operation either was never posted or takes effect.
    pub async fn fetch_add(&self, remote: RemoteRegion, addend: u64) -> Result<u64> {
        self.atomically(|word| Request::fetch_add(word, remote, addend)).await
    }

    /// Replaces the word at the start of `remote` with `new` if it is `expected`, and returns what
    /// it held before. See [`Request::compare_swap`].
    ///
    /// Cancelled, the operation either was never posted or takes effect.
    pub async fn compare_swap(&self, remote: RemoteRegion, expected: u64, new: u64) -> Result<u64> {
        self.atomically(|word| Request::compare_swap(word, remote, expected, new)).await
    }

    async fn atomically(&self, request: impl FnOnce(Buffer) -> Request) -> Result<u64> {
        // More than a device has in flight at once, so that the rest lose nothing by waiting.
        const WORDS: usize = 64;
        let words = match self.words.get() {
            Some(words) => words,
            None => BufferPool::new(self.domain(), 8, WORDS)
                .map(|new| self.words.get_or_init(|| new))?,
        };
        let mut word = words.take().await?;
        word.copy_from(&[0; 8])?;
        Ok(self.execute(request(word)).await?.fetched().expect("the request was an atomic one"))
    }

    /// Posts a request or a batch, waiting for room if need be. Its result comes out of
    /// [`CompletionQueue::completions`] with `tag`, and keeps its room until it is taken there.
    /// Use a queue of your own, since a shared one's stream has every user's tags.
    ///
    /// Cancelled, the work was not posted.
    pub async fn submit(&self, tag: u64, work: impl Into<Work>) -> Result<(), Failure<Work>> {
        cooperative(self.pair.submit(tag, work)).await
    }

    /// Takes the oldest finished receive from [`post_recv`](rdma_core::QueuePair::post_recv).
    /// After a failure it yields the messages that had arrived, then the cause.
    ///
    /// Cancelling loses nothing: the receives belong to the queue pair.
    #[inline]
    pub fn recv(&self) -> impl Future<Output = Result<Completion, Failure<Work>>> + Send {
        cooperative(self.pair.recv())
    }
}

/// How an operation on one buffer ends.
pub(super) type Returned = Result<Buffer, Failure<Buffer>>;

#[inline]
pub(super) fn only_buffer(result: Result<Completion, Failure<Work>>) -> Returned {
    match result {
        Ok(completion) => Ok(completion.into_buffer().expect("the request had a buffer")),
        Err(failure) => Err(failure.and_then(Work::into_buffer)),
    }
}

impl Deref for QueuePair {
    type Target = rdma_core::QueuePair;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.pair
    }
}

impl AsRef<rdma_core::QueuePair> for QueuePair {
    fn as_ref(&self) -> &rdma_core::QueuePair {
        &self.pair
    }
}
