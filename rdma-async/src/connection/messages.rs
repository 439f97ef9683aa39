//! An established connection.

use std::fmt::{self, Debug};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::net::ToSocketAddrs;

use super::inbox::Inbox;
use super::sorter::Sorter;
use super::supervisor::Supervisor;
use super::{ConnectionOptions, handshake};
use crate::{
    Buffer, BufferPool, Completion, Counters, Device, Error, ErrorKind, Failure, ProtectionDomain,
    QueuePair, Result, WriteCounter,
};

/// A reliable, ordered stream of messages in each direction. Any number of tasks may use it at
/// once, through an `Arc`.
///
/// A message is one RDMA SEND with no header, so the peer can be any verbs program. One-sided
/// operations are on the [`queue_pair`](Self::queue_pair). Dropping the connection aborts what is
/// in flight; [`close`](Self::close) finishes it first.
pub struct Connection {
    sorter: Option<Sorter>,
    supervisor: Supervisor,
    pair: QueuePair,
    inbox: Inbox,
    outgoing: BufferPool,
    max_held_buffers: usize,
    is_closing: AtomicBool,
}

impl Connection {
    /// Connects to a listener, such as `"storage:7471"`, trying each address of a host name.
    ///
    /// Cancelling withdraws the request.
    pub async fn connect(address: impl ToSocketAddrs + Debug) -> Result<Self> {
        Self::connect_with(address, &ConnectionOptions::new()).await
    }

    /// [`connect`](Self::connect), with options. Cancelling withdraws the request.
    pub async fn connect_with(
        address: impl ToSocketAddrs + Debug,
        options: &ConnectionOptions,
    ) -> Result<Self> {
        handshake::connect(address, options).await
    }

    pub(super) fn new(
        pair: QueuePair,
        supervisor: Supervisor,
        incoming: BufferPool,
        outgoing: BufferPool,
        &ConnectionOptions { receive_depth, max_held_buffers, .. }: &ConnectionOptions,
    ) -> Self {
        let is_closing = false.into();
        let inbox = Inbox { pair: pair.clone(), pool: incoming, depth: receive_depth };
        Self { sorter: None, supervisor, pair, inbox, outgoing, max_held_buffers, is_closing }
    }

    /// How many messages can be on their way or held while `spare` receives stay posted.
    pub(crate) fn window(&self, spare: usize) -> usize {
        self.inbox.depth.saturating_sub(spare).clamp(1, self.max_held_buffers)
    }

    /// The next message. After the last that arrived, `None` if either end disconnected, or else
    /// the error that ended the connection.
    ///
    /// Cancelling loses no message.
    pub async fn recv(&self) -> Result<Option<Buffer>> {
        match &self.sorter {
            None => self.inbox.next(Completion::into_buffer).await,
            Some(sorter) => Ok(sorter.next().await?.and_then(Completion::into_buffer)),
        }
    }

    /// [`recv`](Self::recv), with the immediate data of the peer's send or write.
    ///
    /// Cancelling loses no message.
    pub async fn recv_completion(&self) -> Result<Option<Completion>> {
        match &self.sorter {
            None => self.inbox.next(Some).await,
            Some(sorter) => sorter.next().await,
        }
    }

    /// From now on, the peer's writes with immediate data go to `counter` instead of coming out of
    /// [`recv`](Self::recv). A connection has one counter, which others may share.
    ///
    /// A task counts them as they land. It keeps `receive_depth` messages for `recv`, and while
    /// it has more, counting waits.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn count_writes(&mut self, counter: &WriteCounter) -> Result<()> {
        if self.sorter.is_some() {
            let message = "the connection's writes are already being counted";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        self.sorter = Some(Sorter::start(self.inbox.clone(), counter));
        Ok(())
    }

    /// Sends `message`, and returns its buffer once the peer has acknowledged. The buffer can be
    /// one that was received, one from [`buffer`](Self::buffer), or any other of the
    /// [`domain`](Self::domain). While the peer does not receive, this waits.
    ///
    /// Cancelled, the message either was never posted or goes out whole.
    pub async fn send(&self, message: Buffer) -> Result<Buffer, Failure<Buffer>> {
        match self.check(message.len()) {
            Ok(()) => self.pair.send(message).await,
            Err(error) => Err(Failure::new(error, message)),
        }
    }

    /// Copies `bytes` into a [`buffer`](Self::buffer) and [sends](Self::send) it.
    ///
    /// Cancelled, the message either was never posted or goes out whole.
    pub async fn send_slice(&self, bytes: &[u8]) -> Result<()> {
        self.check(bytes.len())?;
        let mut message = self.buffer().await?;
        message.copy_from(bytes)?;
        self.send(message).await?;
        Ok(())
    }

    #[inline]
    fn check(&self, len: usize) -> Result<()> {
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

    /// An empty buffer with room for the longest message. Waits while `max_held_buffers` are out.
    ///
    /// Cancelling loses no buffer.
    pub async fn buffer(&self) -> Result<Buffer> {
        self.outgoing.take().await
    }

    /// Waits until the peer has acknowledged all that was posted, cancelled sends included, and
    /// disconnects. Fails if it did not. Messages that have arrived can still be received.
    ///
    /// A peer that is alive and never receives makes this wait for ever. Cancelled, the connection
    /// refuses new messages, and stays open until it is dropped or closed again.
    pub async fn close(&self) -> Result<()> {
        self.is_closing.store(true, Ordering::Relaxed);
        let flushed = self.pair.flush().await;
        self.supervisor.disconnect().await;
        flushed
    }

    /// Stops the queue pair and tells the peer, without waiting for either.
    pub(crate) fn disconnect(&self) {
        self.supervisor.link().disconnect();
    }

    /// The queue pair, for reads, writes and batches. Leave its receives to the connection.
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

    /// What the connection has done so far.
    pub fn counters(&self) -> Counters {
        self.pair.counters()
    }

    /// The longest message.
    pub fn max_message_size(&self) -> usize {
        self.inbox.pool.buffer_capacity()
    }

    /// This end's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.supervisor.link().local_addr()
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.supervisor.link().peer_addr()
    }

    /// What the peer sent with its request or its acceptance. The wire has no length for it, so it
    /// is padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        self.supervisor.link().private_data()
    }
}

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
