//! Connections by IP address and port, through the standard connection manager (CM).
//!
//! `handshake` sets up a queue pair for a client or for a `listener`. The [`Connection`] then sends
//! directly on that queue pair, and receives through a `receiver`, which keeps receives posted. A
//! `cm_driver` task watches for a disconnect and for a `stall`, and sends keep-alives. With
//! shared receives, a task of the whole group keeps them posted instead.

#![forbid(unsafe_code)]

mod cm_driver;
mod demultiplexer;
mod handshake;
mod listener;
mod options;
mod outgoing;
mod receiver;
mod recv_half;
mod request;
mod send_half;
mod stall;

use std::fmt::{self, Debug};
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::{Either, select};
use rdma_core::{
    Buffer, Completion, Counters, DataPath, Device, Error, ErrorKind, Failure, ProtectionDomain,
    Request, Result,
};
use tokio::net::ToSocketAddrs;

use self::cm_driver::CmDriver;
use self::demultiplexer::Demultiplexer;
pub(crate) use self::handshake::resolve;
use self::handshake::{Established, Prepared};
pub use self::listener::Listener;
pub(crate) use self::listener::until_error;
pub use self::options::ConnectionOptions;
use self::outgoing::Outgoing;
use self::receiver::{Receiver, Repost};
pub use self::recv_half::RecvHalf;
pub use self::request::{ConnectRequest, RequestListener};
pub use self::send_half::SendHalf;
use self::stall::{StallWatch, Waits};
use crate::counter::WriteCounter;
use crate::queue::{QueuePair, returning_buffer};

/// A reliable, ordered stream of messages in each direction. Any number of tasks may use it at
/// once, through an `Arc`.
///
/// Each [`send`](Self::send) waits for its acknowledgement. To keep many messages in flight and in
/// order, [split](Self::into_split) the connection into a `Sink` and a `Stream`.
///
/// A message is one RDMA SEND with no header, so the peer can be any verbs program. One-sided
/// operations are on the [`queue_pair`](Self::queue_pair). Dropping the connection aborts whatever
/// is in flight; [`close`](Self::close) lets it finish first.
///
/// # Examples
///
/// ```
/// use rdma_async::{Connection, Listener};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> rdma_async::Result<()> {
/// let listener = Listener::bind("127.0.0.1:0").await?;
/// let client = Connection::connect(listener.local_addr()).await?;
/// let server = listener.accept().await?;
///
/// client.send_slice(b"one").await?;
/// // To avoid that copy, build the message in a registered buffer.
/// let mut buffer = client.buffer().await?;
/// buffer.copy_from(b"two")?;
/// client.send(buffer).await?;
/// client.close().await?;
///
/// assert_eq!(*server.recv().await?.unwrap(), *b"one");
/// assert_eq!(*server.recv().await?.unwrap(), *b"two");
/// assert!(server.recv().await?.is_none());
/// # Ok(()) }
/// ```
#[doc(alias = "rdma_cm_id")]
pub struct Connection {
    /// If this is set, it takes over the `receiver`, and messages come from it instead.
    demultiplexer: Option<Demultiplexer>,
    cm: CmDriver,
    pair: QueuePair,
    receiver: Receiver,
    outgoing: Outgoing,
    max_held_buffers: usize,
    is_closing: AtomicBool,
    pub(crate) waits: Arc<Waits>,
}

impl Connection {
    /// Connects to a listener, such as `"storage:7471"`. If a host name has several addresses, it
    /// tries each in turn.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if the address is malformed.
    /// - [`Unreachable`](ErrorKind::Unreachable) if the name does not resolve, or there is no
    ///   route.
    /// - [`Refused`](ErrorKind::Refused) if nobody listens on the port.
    /// - [`Rejected`](ErrorKind::Rejected) if the server declined; see [`Error::rejection_data`].
    /// - [`TimedOut`](ErrorKind::TimedOut) if there was no answer within the `connect_timeout`.
    /// - [`ResourcesExhausted`](ErrorKind::ResourcesExhausted) if the buffers cannot be registered,
    ///   usually because of `ulimit -l`.
    ///
    /// # Panics
    ///
    /// Panics outside a tokio runtime that has I/O and time enabled.
    ///
    /// # Cancel safety
    ///
    /// Cancelling withdraws the request.
    #[doc(alias = "rdma_connect")]
    pub async fn connect(address: impl ToSocketAddrs + Debug) -> Result<Self> {
        Self::connect_with(address, &ConnectionOptions::new()).await
    }

    /// Like [`connect`](Self::connect), with the same panics and cancel safety, but with options.
    ///
    /// # Errors
    ///
    /// Fails as `connect` does, and with [`InvalidInput`](ErrorKind::InvalidInput) or
    /// [`Unsupported`](ErrorKind::Unsupported) if an option is out of range or the device cannot
    /// obey it.
    pub async fn connect_with(
        address: impl ToSocketAddrs + Debug,
        options: &ConnectionOptions,
    ) -> Result<Self> {
        Ok(Self::new(handshake::connect(address, options).await?, options))
    }

    fn new(established: Established, options: &ConnectionOptions) -> Self {
        let (Prepared { pair, incoming, outgoing }, link) = established;
        let &ConnectionOptions { receive_depth: depth, max_held_buffers, .. } = options;
        let receiver = Receiver { pair: pair.as_ref().clone(), source: incoming, depth };
        let waits = Arc::<Waits>::default();
        let stalls = StallWatch {
            receiver: receiver.clone(),
            waits: waits.clone(),
            timeout: options.stall_timeout,
            keep_alive: options.keep_alive,
            peer: link.get().peer_addr(),
        };
        Self {
            demultiplexer: None,
            cm: CmDriver::start(link, &pair, stalls),
            receiver,
            waits,
            pair,
            outgoing,
            max_held_buffers,
            is_closing: false.into(),
        }
    }

    /// How many messages the peer may have in flight or unread, if `spare` receives must stay
    /// posted.
    pub(crate) fn window(&self, spare: usize) -> usize {
        self.receiver.depth.saturating_sub(spare).clamp(1, self.max_held_buffers)
    }

    /// Splits the connection into an ordered, pipelined `Sink` and a `Stream`, which can move to
    /// different tasks. The connection lasts until both are dropped.
    ///
    /// # Examples
    ///
    /// ```
    /// use futures::{SinkExt, StreamExt, TryStreamExt};
    /// use rdma_async::{Connection, Listener};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> rdma_async::Result<()> {
    /// let listener = Listener::bind("127.0.0.1:0").await?;
    /// let client = Connection::connect(listener.local_addr()).await?;
    /// let (replies, requests) = listener.accept().await?.into_split();
    /// tokio::spawn(requests.forward(replies)); // an echo server
    ///
    /// let (mut sender, receiver) = client.into_split();
    /// let ask = async {
    ///     for number in 0..1000_u32 {
    ///         sender.feed_slice(&number.to_be_bytes()).await?;
    ///     }
    ///     sender.close().await
    /// };
    /// let add_up = receiver.take(1000).try_fold(0, async |sum, reply| Ok(sum + reply.len()));
    /// assert_eq!(tokio::try_join!(ask, add_up)?.1, 4000);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "split")]
    pub fn into_split(self) -> (SendHalf, RecvHalf) {
        let connection = Arc::new(self);
        (SendHalf::new(connection.clone()), RecvHalf::new(connection))
    }

    /// Waits for the next message. Returns `None` if either end has disconnected, once every
    /// message that had arrived has been returned.
    ///
    /// Dropping the buffer, or sending it, returns it to the connection. While `max_held_buffers`
    /// are held, no further receives are posted, so the peer has to wait.
    ///
    /// # Errors
    ///
    /// After the messages that had arrived, this returns the error that ended the connection, such
    /// as [`PeerLost`](ErrorKind::PeerLost).
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses no message, so this can be used in `tokio::select!`.
    #[doc(alias("rdma_post_recv", "rdma_get_recv_comp"))]
    pub async fn recv(&self) -> Result<Option<Buffer>> {
        self.recv_with(Repost::AtOnce, Completion::into_buffer).await
    }

    /// Like [`recv`](Self::recv), with the same errors and cancel safety, but returns the whole
    /// [`Completion`]. That has the immediate data of the peer's SEND or WRITE.
    pub async fn recv_completion(&self) -> Result<Option<Completion>> {
        self.recv_with(Repost::AtOnce, Some).await
    }

    #[inline]
    async fn recv_with<T>(
        &self,
        repost: Repost,
        extract: impl Fn(Completion) -> Option<T>,
    ) -> Result<Option<T>> {
        match &self.demultiplexer {
            None => self.receiver.recv(repost, extract).await,
            Some(demultiplexer) => Ok(demultiplexer.recv().await?.and_then(extract)),
        }
    }

    /// From now on, counts the peer's WRITEs with immediate data in `counter`, instead of returning
    /// them from [`recv`](Self::recv). Several connections may share a counter.
    ///
    /// A background task counts them as they arrive. It queues up to `receive_depth` ordinary
    /// messages for `recv`. While that queue is full, counting stops too.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](ErrorKind::InvalidInput) if the connection already has a
    /// counter.
    ///
    /// # Panics
    ///
    /// Panics outside a tokio runtime.
    pub fn count_writes(&mut self, counter: &WriteCounter) -> Result<()> {
        if self.demultiplexer.is_some() {
            let message = "the connection's writes are already being counted";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        self.demultiplexer = Some(Demultiplexer::start(self.receiver.clone(), counter));
        Ok(())
    }

    /// Sends `message`, and returns its buffer once the peer has acknowledged it. If the peer is
    /// not receiving, this waits.
    ///
    /// The buffer can be one that was received, one from [`buffer`](Self::buffer), or any other of
    /// the connection's [`domain`](Self::domain).
    ///
    /// # Errors
    ///
    /// The [`Failure`] hands the buffer back. Its kind is
    /// [`MessageTooLarge`](ErrorKind::MessageTooLarge) if the message exceeds
    /// [`max_message_size`](Self::max_message_size), which leaves the connection usable. Otherwise
    /// it is usually the error that ended the connection, such as
    /// [`Disconnected`](ErrorKind::Disconnected) or [`PeerLost`](ErrorKind::PeerLost). A message
    /// whose acknowledgement was lost may have arrived all the same.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, the message either was never posted or is sent whole.
    #[doc(alias = "rdma_post_send")]
    pub async fn send(&self, message: Buffer) -> Result<Buffer, Failure<Buffer>> {
        match self.check_send(message.len()) {
            Ok(()) => returning_buffer(self.as_ref().execute(Request::send(message))).await,
            Err(error) => Err(Failure::new(error, message)),
        }
    }

    /// Copies `bytes` into a [`buffer`](Self::buffer) and [sends](Self::send) it.
    ///
    /// # Errors
    ///
    /// Fails as those two methods do.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, the message either was never posted or is sent whole.
    pub async fn send_slice(&self, bytes: &[u8]) -> Result<()> {
        self.check_send(bytes.len())?;
        let mut message = self.buffer().await?;
        message.copy_from(bytes)?;
        self.send(message).await?;
        Ok(())
    }

    #[inline]
    fn check_send(&self, len: usize) -> Result<()> {
        let limit = self.max_message_size();
        if len > limit {
            let message = format!(
                "a message of {len} bytes is past the `max_message_size` of {limit}; raise that \
                 at both ends, or split the message"
            );
            return Err(Error::new(ErrorKind::MessageTooLarge, message));
        }
        if self.is_closing.load(Ordering::Relaxed) {
            let message = "the connection was closed at this end";
            return Err(Error::new(ErrorKind::Disconnected, message));
        }
        Ok(())
    }

    /// Returns an empty registered buffer that can hold the longest message. If `max_held_buffers`
    /// of them are in use, this waits until one is dropped.
    ///
    /// # Errors
    ///
    /// Fails with [`ResourcesExhausted`](ErrorKind::ResourcesExhausted) if more memory cannot be
    /// registered, and with [`TimedOut`](ErrorKind::TimedOut) if the wait outlasts the
    /// [`stall_timeout`](ConnectionOptions::stall_timeout).
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses no buffer.
    pub async fn buffer(&self) -> Result<Buffer> {
        match self.outgoing.try_take() {
            Some(buffer) => buffer,
            None => self.wait_for_buffer().await,
        }
    }

    async fn wait_for_buffer(&self) -> Result<Buffer> {
        let _wait = self.waits.begin_buffer_wait();
        match select(pin!(self.outgoing.take()), pin!(self.pair.failed())).await {
            Either::Left((buffer, _)) => buffer,
            Either::Right((cause, _)) if cause.kind() == ErrorKind::TimedOut => Err(cause),
            Either::Right((_, take)) => take.await,
        }
    }

    /// Waits until the peer has acknowledged everything that was posted, including cancelled sends,
    /// and then disconnects. Messages that have arrived can still be received afterwards.
    ///
    /// If the peer is alive but never receives, this waits for as long as the
    /// [`stall_timeout`](ConnectionOptions::stall_timeout) allows.
    ///
    /// # Errors
    ///
    /// Fails if something that was posted was not acknowledged. The connection is closed all the
    /// same.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, the connection refuses new messages, but stays open until it is dropped or
    /// closed again.
    #[doc(alias = "rdma_disconnect")]
    pub async fn close(&self) -> Result<()> {
        self.is_closing.store(true, Ordering::Relaxed);
        let flushed = self.pair.flush().await;
        self.cm.disconnect().await;
        flushed
    }

    /// Waits until the connection has ended, without receiving anything. Messages that had arrived
    /// can still be received afterwards.
    ///
    /// # Errors
    ///
    /// Succeeds if either end disconnected. Otherwise it returns the error that ended the
    /// connection, such as [`PeerLost`](ErrorKind::PeerLost).
    ///
    /// # Cancel safety
    ///
    /// Cancelling changes nothing.
    ///
    /// # Examples
    ///
    /// ```
    /// # async fn compute() -> Vec<u8> { Vec::new() }
    /// # async fn answer(connection: rdma_async::Connection) -> rdma_async::Result<()> {
    /// tokio::select! {
    ///     reply = compute() => connection.send_slice(&reply).await,
    ///     ended = connection.closed() => ended, // nobody waits for the reply any more
    /// }
    /// # }
    /// ```
    pub async fn closed(&self) -> Result<()> {
        match self.pair.failed().await {
            cause if cause.kind() == ErrorKind::Disconnected => Ok(()),
            cause => Err(cause),
        }
    }

    /// Stops the queue pair and tells the peer, without waiting for either.
    pub(crate) fn disconnect(&self) {
        self.cm.link().disconnect();
    }

    /// The connection's queue pair, for READs, WRITEs, atomic operations and batches. Do not post
    /// or take receives on it, because the connection manages those.
    pub fn queue_pair(&self) -> &QueuePair {
        &self.pair
    }

    /// The domain in which to allocate and expose memory for this connection.
    pub fn domain(&self) -> &ProtectionDomain {
        self.pair.domain()
    }

    /// The device that the connection is on.
    pub fn device(&self) -> &Device {
        self.domain().device()
    }

    /// What carries the connection's traffic: an adapter, UDP, or memory that is shared with a peer
    /// on this host.
    pub fn data_path(&self) -> DataPath {
        // It is undecided only while a peer that cannot use shared memory has yet to say so.
        self.pair.data_path().unwrap_or(DataPath::Udp)
    }

    /// A snapshot of the connection's counters.
    pub fn counters(&self) -> Counters {
        self.pair.counters()
    }

    /// The length of the longest message that can be sent or received.
    pub fn max_message_size(&self) -> usize {
        self.outgoing.pool.buffer_capacity()
    }

    /// This end's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.cm.link().local_addr()
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.cm.link().peer_addr()
    }

    /// The private data that the peer sent with its request or its acceptance. The wire format has
    /// no length for it, so it is padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        self.cm.link().private_data()
    }
}

impl rdma_core::WrapsQueuePair for Connection {}

impl AsRef<rdma_core::QueuePair> for Connection {
    fn as_ref(&self) -> &rdma_core::QueuePair {
        &self.pair
    }
}

impl Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("peer", &self.peer_addr())
            .field("device", &self.device().name())
            .finish()
    }
}
