//! An established connection.

use std::fmt::{self, Debug};
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};

use tokio::net::ToSocketAddrs;

use super::supervisor::Supervisor;
use super::{ConnectionOptions, handshake};
use crate::{
    Buffer, BufferPool, Completion, Device, Error, ErrorKind, Failure, ProtectionDomain, QueuePair,
    Result, TakeBuffer,
};

/// A reliable, ordered stream of messages in each direction. Any number of tasks may use it at
/// once, through an `Arc`.
///
/// A message is one RDMA SEND with no header, so the peer can be any verbs program. One-sided
/// operations are on the [`queue_pair`](Self::queue_pair). Dropping the connection aborts what is
/// in flight; [`close`](Self::close) finishes it first.
pub struct Connection {
    supervisor: Supervisor,
    pair: QueuePair,
    incoming: BufferPool,
    outgoing: BufferPool,
    receive_depth: usize,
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
        Self { supervisor, pair, incoming, outgoing, receive_depth, max_held_buffers, is_closing }
    }

    /// How many messages can be on their way or held while `spare` receives stay posted.
    pub(crate) fn window(&self, spare: usize) -> usize {
        self.receive_depth.saturating_sub(spare).clamp(1, self.max_held_buffers)
    }

    /// The next message. After the last that arrived, `None` if either end disconnected, or else
    /// the error that ended the connection.
    ///
    /// Cancelling loses no message.
    pub async fn recv(&self) -> Result<Option<Buffer>> {
        Ok(self.recv_completion().await?.and_then(Completion::into_buffer))
    }

    /// [`recv`](Self::recv), with the immediate data of the peer's send or write.
    ///
    /// Cancelling loses no message.
    pub async fn recv_completion(&self) -> Result<Option<Completion>> {
        let (mut spare, mut next) = (self.incoming.take(), pin!(self.pair.recv()));
        poll_fn(|cx| {
            let polled = next.as_mut().poll(cx);
            let refilled = self.refill(&mut spare, cx);
            Poll::Ready(match polled {
                Poll::Ready(Ok(completion)) => Ok(Some(completion)),
                Poll::Ready(Err(failure)) if failure.kind() == ErrorKind::Disconnected => Ok(None),
                Poll::Ready(Err(failure)) => Err(failure.into()),
                // A pool that cannot grow matters only once nothing is left posted.
                Poll::Pending => match refilled {
                    Err(error) if self.pair.receive_room() == self.receive_depth => Err(error),
                    _ => return Poll::Pending,
                },
            })
        })
        .await
    }

    /// Replaces the receives that have been taken, or asks to be woken when a buffer comes back.
    #[inline]
    fn refill(&self, spare: &mut TakeBuffer<'_>, cx: &mut Context<'_>) -> Result<()> {
        while self.pair.receive_room() > 0 {
            let Poll::Ready(buffer) = Pin::new(&mut *spare).poll(cx) else { break };
            match self.pair.post_recv(buffer?) {
                Ok(()) => {}
                // Another task filled the room, or `recv` is about to say why it is no use.
                Err(failure) if failure.kind() == ErrorKind::WouldBlock => break,
                Err(_) if self.pair.error().is_some() => break,
                Err(failure) => return Err(failure.into()),
            }
        }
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

    /// The longest message.
    pub fn max_message_size(&self) -> usize {
        self.incoming.buffer_capacity()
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

impl Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("peer", &self.peer_addr())
            .field("device", &self.device().name())
            .finish()
    }
}
