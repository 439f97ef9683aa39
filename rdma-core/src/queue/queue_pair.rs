//! The queue pair, as its users see it.

use std::fmt;
use std::future::poll_fn;
use std::sync::{Arc, Weak};

use super::completion_queue::CompletionQueue;
use super::operation::Operation;
use super::pair_type::QueuePairType;
use super::pipeline::Pipeline;
use super::recv::Recv;
use super::sink::RequestSink;
use super::slot::{Entry, Recipient};
use super::waiter::Waiter;
use super::work_queues::WorkQueues;
use crate::address::Endpoint;
use crate::buffer::{Buffer, Buffers};
use crate::description::{Counters, DataPath};
use crate::device::SlotUsage;
use crate::error::{Error, Result};
use crate::memory::ProtectionDomain;
use crate::options::QueuePairOptions;
use crate::sync::Latch;
use crate::sync::primitive::{AtomicU32, Ordering};
use crate::work::{Completion, Failure, Request, Work};
use crate::{log, provider};

/// A reliable connection's send and receive queues. Clones are the same queue pair, and any
/// number of tasks and threads may use it at once.
///
/// Connect it by hand with [`endpoint`](Self::endpoint) and [`connect`](Self::connect), or through
/// the [connection manager](crate::cm). Receives can be posted before that. After any failure of a
/// posted operation the queue pair has failed for good, and everything on it reports that cause.
///
/// A result comes back in one of these ways:
///
/// | Posted by | Taken from |
/// |---|---|
/// | [`execute`](Self::execute) | Its own future |
/// | A [`pipeline`](Self::pipeline) | That pipeline, in order |
/// | A [`sink`](Self::sink) | Nowhere, but [`flush`](Self::flush) reports a failure |
/// | [`post_recv`](Self::post_recv) | [`recv`](Self::recv) |
/// | [`submit`](Self::submit), [`submit_recv`](Self::submit_recv) | The [`CompletionQueue`], with a tag |
///
/// Dropping the last clone stops whatever is in flight. Tagged operations that had not finished
/// come out of the completion queue as failures.
///
/// # Examples
///
/// ```
/// use rdma_core::*;
///
/// let domain = ProtectionDomain::new(&Device::open(Device::SOFT)?)?;
/// let (queue, _channel) = CompletionQueue::new(domain.device(), &CompletionQueueOptions::new())?;
/// let left = QueuePair::new(&domain, &queue, &QueuePairOptions::new())?;
/// let right = QueuePair::new(&domain, &queue, &QueuePairOptions::new())?;
/// left.connect(&right.endpoint()?)?;
/// right.connect(&left.endpoint()?)?;
///
/// let target = domain.expose(vec![0; 5], Access::WRITE)?;
/// let mut buffer = domain.allocate(5)?;
/// buffer.copy_from(b"hello")?;
/// left.try_submit(7, Request::write(buffer, target.remote()))?;
/// let (tag, result) = std::iter::repeat_with(|| queue.try_next()).flatten().next().unwrap();
/// assert_eq!((tag, result?.byte_len()), (7, 5));
/// assert_eq!(target.revoke()?, b"hello");
/// # Ok::<_, Error>(())
/// ```
#[derive(Clone)]
#[doc(alias("ibv_qp", "QP"))]
pub struct QueuePair(pub(super) Arc<WorkQueues>);

impl QueuePair {
    /// A queue pair in `domain` whose operations finish on `queue`.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if an option is past the device's [limits](crate::Device::limits), or `queue`
    /// is on another device. `ResourcesExhausted` if `queue` lacks the
    /// [room](QueuePairOptions::room), or the process may lock no more memory.
    #[doc(alias = "ibv_create_qp")]
    pub fn new(
        domain: &ProtectionDomain,
        queue: &CompletionQueue,
        options: &QueuePairOptions,
    ) -> Result<Self> {
        options.check_for(domain.device().info())?;
        Self::with_type(domain, queue, (QueuePairType::Connected, options), || {
            domain.raw().create_connected_pair(queue.raw(), options, None)
        })
    }

    /// Puts any type of queue on the completion path. `create` makes the device's part, no deeper
    /// than the options say.
    pub(crate) fn with_type(
        domain: &ProtectionDomain,
        queue: &CompletionQueue,
        type_and_options: (QueuePairType, &QueuePairOptions),
        create: impl FnOnce() -> Result<provider::WorkQueue>,
    ) -> Result<Self> {
        WorkQueues::new(domain, queue, type_and_options, None, create).map(Self)
    }

    /// The number that peers address the queue pair by.
    #[doc(alias("qp_num", "qpn"))]
    pub fn number(&self) -> u32 {
        self.0.provider.number()
    }

    /// The domain whose buffers can be posted here.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.0.rules.domain
    }

    /// What the peer needs for its [`connect`](Self::connect).
    ///
    /// # Errors
    ///
    /// Fails if the port has no usable GID, or lacks the [one asked for](QueuePairOptions::gid).
    pub fn endpoint(&self) -> Result<Endpoint> {
        self.0.provider.connected().endpoint()
    }

    /// Connects to the peer's [`endpoint`](Self::endpoint), with the smaller of the two MTUs.
    /// Nothing is sent. Requests that reach a peer before it has connected too are retried, for
    /// as long as the peer timeout.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if the queue pair has been connected before, or the peer is on another link
    /// layer. If the device cannot reach the peer's address, the queue pair fails with that error.
    #[doc(alias = "ibv_modify_qp")]
    pub fn connect(&self, peer: &Endpoint) -> Result<()> {
        let local = self.endpoint()?;
        local.check_peer(peer)?;
        self.claim()?;
        self.0
            .provider
            .connected()
            .connect(&local, peer)
            .inspect_err(|error| self.fail(error.clone()))?;
        self.mark_connected();
        log::debug!(number = self.number(), %peer, "queue pair connected");
        Ok(())
    }

    /// Posts a request or a batch when first polled, and resolves when all of it has completed.
    /// If the send queue is full, it waits its turn.
    ///
    /// # Errors
    ///
    /// `InvalidInput` or `NotConnected` if the work cannot be posted, which leaves the queue pair
    /// usable. Any other failure is the queue pair's. The [`Failure`] hands the work back.
    ///
    /// # Cancel safety
    ///
    /// The work either was never posted or runs to its end, and the queue pair drops its buffers
    /// then.
    #[inline]
    #[doc(alias = "ibv_post_send")]
    pub fn execute(&self, work: impl Into<Work>) -> Operation<'_> {
        Operation::new(&self.0, work.into())
    }

    /// Starts an ordered pipeline of operations, which share doorbells and completion entries.
    pub fn pipeline(&self) -> Pipeline<'_> {
        Pipeline::new(&self.0)
    }

    /// Starts an ordered pipeline of operations whose results and buffers are not wanted back.
    pub fn sink(&self) -> RequestSink {
        RequestSink::new(self.0.clone())
    }

    /// Posts a request or a batch, waiting for room if need be. Its result comes out of the
    /// completion queue with `tag`, and keeps its room until it is taken there.
    ///
    /// # Errors
    ///
    /// Fails if the work cannot be posted, as for [`execute`](Self::execute).
    ///
    /// # Cancel safety
    ///
    /// The work was not posted, and is dropped.
    #[doc(alias = "wr_id")]
    pub async fn submit(&self, tag: u64, work: impl Into<Work>) -> Result<(), Failure<Work>> {
        let (work, mut acquire) = (work.into(), None);
        match poll_fn(|cx| self.0.poll_admit(&work, &mut acquire, cx.waker())).await {
            Ok(admitted) => {
                self.0.post_detached(|| Entry { work, tag }, admitted, Recipient::Tagged)
            }
            Err(error) => Err(Failure::new(error, work)),
        }
    }

    /// [`submit`](Self::submit) without waiting.
    ///
    /// # Errors
    ///
    /// As for `submit`, and `WouldBlock` if the send queue is full.
    #[inline]
    pub fn try_submit(&self, tag: u64, work: impl Into<Work>) -> Result<(), Failure<Work>> {
        self.0.try_post(Entry { work: work.into(), tag }, Recipient::Tagged)
    }

    /// Posts a receive whose result comes out of the completion queue with `tag`.
    ///
    /// # Errors
    ///
    /// As for [`post_recv`](Self::post_recv).
    #[inline]
    pub fn submit_recv(&self, tag: u64, buffers: impl Into<Buffers>) -> Result<(), Failure<Work>> {
        self.try_submit(tag, Request::receive(buffers.into()))
    }

    /// Posts a receive whose result [`recv`](Self::recv) yields.
    ///
    /// # Errors
    ///
    /// `WouldBlock` if there is no [room](Self::receive_room), `InvalidInput` if a buffer is from
    /// another domain, and the queue pair's [`error`](Self::error) once it has failed.
    #[inline(always)]
    #[doc(alias = "ibv_post_recv")]
    pub fn post_recv(&self, buffers: impl Into<Buffers>) -> Result<(), Failure<Work>> {
        self.0.post_receive(buffers.into())
    }

    /// Posts a receive for each of `buffers`, as [`post_recv`](Self::post_recv) does, but up to 32
    /// behind one doorbell. It takes buffers only while there is [room](Self::receive_room).
    ///
    /// # Errors
    ///
    /// As for `post_recv`, where `WouldBlock` means that another thread took the room meanwhile.
    /// The buffers that were taken and not posted are dropped.
    pub fn post_recv_all(&self, buffers: impl IntoIterator<Item = Buffer>) -> Result<()> {
        self.0.post_receives(buffers.into_iter())
    }

    /// How many finished receives [`recv`](Self::recv) can take without polling the device.
    #[inline]
    pub fn finished_receives(&self) -> usize {
        self.0.state.received.len()
    }

    /// Stops taking receives from the [`SharedReceiveQueue`](crate::SharedReceiveQueue), or starts
    /// again. Meanwhile this queue pair's peer waits, as if no receive were posted.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if the queue pair has receives of its own, and `Unsupported` on an adapter,
    /// since verbs has no way to do this.
    pub fn pause_shared_receives(&self, is_paused: bool) -> Result<()> {
        if self.0.shared_receives.is_none() {
            return Err(Error::invalid("the queue pair has no shared receive queue"));
        }
        self.0.provider.connected().pause_shared_receives(is_paused)
    }

    /// Adds a receive that a shared queue took for this queue pair to the queue pair's
    /// [`counters`](Self::counters). The device has counted it already.
    pub fn count_shared_receive(&self, receive: &Completion) {
        let (stats, relaxed) = (&self.0.state.stats, std::sync::atomic::Ordering::Relaxed);
        stats.shared_receives.fetch_add(1, relaxed);
        stats.shared_received_bytes.fetch_add(receive.byte_len() as u64, relaxed);
    }

    /// How many more receives can be posted now. Taking a receive's result frees its room.
    #[inline]
    pub fn receive_room(&self) -> usize {
        self.0.state.receive_slots.semaphore.available()
    }

    /// Takes the oldest finished receive from [`post_recv`](Self::post_recv).
    ///
    /// # Errors
    ///
    /// After the queue pair has failed, this yields the messages that had arrived, then each
    /// unused receive as a [`Failure`] with its buffers, and from then on the cause alone.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses nothing, because the receives belong to the queue pair.
    #[inline]
    pub fn recv(&self) -> impl Future<Output = Result<Completion, Failure<Work>>> + Send {
        Recv::new(&self.0)
    }

    /// Waits until no send, write or read is in flight, cancelled ones included.
    ///
    /// # Errors
    ///
    /// Fails with the queue pair's cause if any of them has ever failed.
    ///
    /// # Cancel safety
    ///
    /// Cancelling changes nothing.
    pub async fn flush(&self) -> Result<()> {
        let state = &*self.0.state;
        let _counted = Counted::new(&state.flushes);
        let mut notified = state.changed.notified();
        let mut waiter = Waiter::new(self.0.completions());
        let check = || {
            if state.slots.watch_a_send() {
                return state.abandoned.get().cloned().map(Err);
            }
            if !state.has_failed_send.load(Ordering::Relaxed) {
                return Some(Ok(()));
            }
            state.stopped().cloned().map(Err)
        };
        poll_fn(|cx| waiter.poll(check, || notified.register(cx.waker()))).await
    }

    /// Moves the queue pair to the error state. Everything in flight fails with `cause` and hands
    /// its buffers back; messages that have arrived can still be taken. An earlier cause stands.
    #[doc(alias = "IBV_QPS_ERR")]
    pub fn fail(&self, cause: Error) {
        self.0.fail(cause);
    }

    /// Why the queue pair failed, if it is known to have.
    pub fn error(&self) -> Option<Error> {
        self.0.state.cause.get().cloned()
    }

    /// Waits until the queue pair has failed, and returns the cause. By then every message that had
    /// arrived can be taken without waiting.
    ///
    /// # Cancel safety
    ///
    /// Cancelling changes nothing.
    pub async fn failed(&self) -> Error {
        // A completion may be the only sign of the failure, so the driver has to watch the queue.
        let mut waiter = Waiter::new(self.0.completions());
        waiter.start_waiting();
        self.0.state.wait_until_stopped().await.clone()
    }

    /// Adds one to the [`stalls`](Counters::stalls) of the queue pair and of its device. A queue
    /// pair has no timer, so this is for the layer that watches its progress.
    pub fn count_stall(&self) {
        self.0.state.stats.stalls.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
    }

    /// What carries the queue pair's traffic. It is `None` until the queue pair has connected, and
    /// between two embedded ends on one host until both have.
    pub fn data_path(&self) -> Option<DataPath> {
        let is_connected = self.0.is_connected.load(std::sync::atomic::Ordering::Acquire);
        self.0.provider.connected().data_path().filter(|_| is_connected)
    }

    /// What the queue pair has done so far. Only the embedded provider tells its retransmissions,
    /// receiver-not-ready waits and drops.
    pub fn counters(&self) -> Counters {
        let mut counters = Counters::default();
        self.0.provider.connected().add_counters(&mut counters);
        let (stats, relaxed) = (&self.0.state.stats, std::sync::atomic::Ordering::Relaxed);
        stats.add_to(&mut counters);
        counters.receives += stats.shared_receives.load(relaxed);
        counters.received_bytes += stats.shared_received_bytes.load(relaxed);
        self.0.state.add_slots_in_use(&mut counters);
        counters
    }

    /// Fails the queue pair without counting on the device to flush.
    pub(crate) fn abandon(&self, cause: &Error) {
        self.0.abandon(cause);
    }

    /// This is set if the queue pair's completions may never come.
    pub(crate) fn abandoned(&self) -> &Arc<Latch<Error>> {
        &self.0.state.abandoned
    }

    /// Fails unless the queue pair is connected and has not failed.
    pub(crate) fn check_connected(&self) -> Result<()> {
        self.0.check_fully(&Request::probe().into()).map(drop)
    }

    pub(crate) fn downgrade(&self) -> WeakQueuePair {
        WeakQueuePair(Arc::downgrade(&self.0))
    }

    /// Reserves the queue pair for the connection that the caller is about to start.
    pub(crate) fn claim(&self) -> Result<()> {
        if self.0.is_claimed.swap(true, Ordering::Relaxed) {
            return Err(Error::invalid("a queue pair connects only once; make a new one"));
        }
        self.error().map_or(Ok(()), Err)
    }

    pub(crate) fn mark_connected(&self) {
        self.0.is_connected.store(true, Ordering::Release);
    }

    pub(crate) fn send_depth(&self) -> usize {
        self.0.rules.send_depth
    }

    pub(crate) fn raw(&self) -> &provider::WorkQueue {
        &self.0.provider
    }
}

/// A handle that does not keep the queue pair from being destroyed.
pub(crate) struct WeakQueuePair(Weak<WorkQueues>);

impl WeakQueuePair {
    pub fn is(&self, pair: &QueuePair) -> bool {
        self.0.as_ptr() == Arc::as_ptr(&pair.0)
    }

    pub fn upgrade(&self) -> Option<QueuePair> {
        self.0.upgrade().map(QueuePair)
    }
}

impl AsRef<Self> for QueuePair {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl fmt::Debug for QueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePair")
            .field("device", &self.domain().device().name())
            .field("number", &self.number())
            .field("error", &self.0.state.cause.get())
            .finish()
    }
}

/// Adds one to a count for as long as it lives.
struct Counted<'a>(&'a AtomicU32);

impl<'a> Counted<'a> {
    fn new(count: &'a AtomicU32) -> Self {
        count.fetch_add(1, Ordering::Relaxed);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
