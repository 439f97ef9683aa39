//! The half of a connection that sends, in order and without waiting for each acknowledgement.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{fmt, mem};

use futures::{FutureExt, Sink, SinkExt};
use rdma_core::{Buffer, Error, ErrorKind, Request, RequestKind, RequestSink, Result};
use tokio::runtime::Handle;
use tokio::task::coop::poll_proceed;

use super::Connection;
use crate::linger::LINGER_LIMIT;
use crate::time::timeout;

/// The sending half of a [`Connection`], from [`into_split`](Connection::into_split): a `Sink` of
/// messages, which arrive in the order in which they were given.
///
/// As on a TCP socket, sending does not wait for the peer, but only for room among the
/// [`send_depth`](crate::ConnectionOptions::send_depth) messages in flight. A buffer is dropped
/// when its message has been acknowledged.
///
/// | `SinkExt` | Returns when |
/// |---|---|
/// | `feed` | The message is queued. It leaves at the next flush, or with half a `send_depth` of others, at most 32, behind one doorbell |
/// | `flush`, `send` | The device has every message |
/// | `close` | The peer has acknowledged every message |
///
/// So `feed`, `send_all` and `forward` are the fastest ways to send many small messages.
///
/// RDMA cannot close one direction, so closing this half tells the peer nothing, and replies can
/// still arrive. The connection ends with [`Connection::close`], or when both halves are dropped.
/// A dropped half first goes on delivering for up to 30 s, as long as its runtime runs: close it
/// before returning from `main`.
///
/// # Errors
///
/// A message that exceeds [`max_message_size`](Connection::max_message_size) fails with
/// [`MessageTooLarge`](ErrorKind::MessageTooLarge), which leaves the half usable. A message that is
/// not delivered ends the connection, and later sends and `close` return the cause.
///
/// # Cancel safety
///
/// If a send is cancelled, its message either was dropped, or is queued and leaves at the next
/// flush.
pub struct SendHalf {
    connection: Arc<Connection>,
    requests: RequestSink,
    state: State,
}

enum State {
    Open,
    /// The future waits for the last acknowledgement.
    Closing(Pin<Box<dyn Future<Output = Result<()>> + Send + Sync>>),
    Closed(Result<()>),
}

impl SendHalf {
    pub(super) fn new(connection: Arc<Connection>) -> Self {
        Self { requests: connection.pair.sink(), connection, state: State::Open }
    }

    /// The connection, for its addresses, counters and queue pair, and to close it. What is posted
    /// through it is not ordered with the messages that this half has not flushed.
    pub fn connection(&self) -> &Arc<Connection> {
        &self.connection
    }

    /// Like [`Connection::buffer`], with the same errors and cancel safety. If it has to wait, it
    /// flushes first, since queued messages hold buffers.
    pub async fn buffer(&mut self) -> Result<Buffer> {
        if let Some(buffer) = self.connection.outgoing.try_take() {
            return buffer;
        }
        self.flush().await?;
        self.connection.buffer().await
    }

    /// Copies `bytes` into a [`buffer`](Self::buffer), and queues that without flushing. This has
    /// the errors and cancel safety of both steps.
    pub async fn feed_slice(&mut self, bytes: &[u8]) -> Result<()> {
        self.check(bytes.len())?;
        poll_fn(|cx| Pin::new(&mut *self).poll_ready(cx)).await?;
        let mut message = match self.connection.outgoing.try_take() {
            Some(buffer) => buffer?,
            None => self.buffer().await?,
        };
        message.copy_from(bytes)?;
        Pin::new(self).start_send(message)
    }

    /// Like [`feed_slice`](Self::feed_slice), with the same errors and cancel safety, but flushes.
    pub async fn send_slice(&mut self, bytes: &[u8]) -> Result<()> {
        self.feed_slice(bytes).await?;
        self.flush().await
    }

    /// Like the `Sink`'s `start_send`, but for a send with immediate data or several buffers, or
    /// for a write that has to stay in order with the messages. Wait for `poll_ready` first.
    ///
    /// # Errors
    ///
    /// Fails as `start_send` does, and with [`InvalidInput`](ErrorKind::InvalidInput) for any other
    /// kind of request, whose result would be lost.
    pub fn start_request(&mut self, request: Request) -> Result<()> {
        self.check(match request.kind() {
            RequestKind::Send => request.buffers().iter().map(Buffer::len).sum(),
            RequestKind::Write => 0,
            _ => {
                let message = "a `SendHalf` takes only sends and writes; use the queue pair's \
                               `pipeline` for requests that have a result";
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
        })?;
        self.requests.start_send_unpin(request)
    }

    #[inline]
    fn check(&self, len: usize) -> Result<()> {
        if !matches!(self.state, State::Open) {
            return Err(Error::new(ErrorKind::Disconnected, "the sending half was closed"));
        }
        self.connection.check_send(len)
    }
}

impl Sink<Buffer> for SendHalf {
    type Error = Error;

    #[inline]
    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let budget = ready!(poll_proceed(cx));
        let readiness = ready!(self.requests.poll_ready_unpin(cx));
        budget.made_progress();
        Poll::Ready(readiness)
    }

    #[inline(always)]
    fn start_send(mut self: Pin<&mut Self>, message: Buffer) -> Result<()> {
        self.check(message.len())?;
        Pin::new(&mut self.requests).start_send(Request::send(message))
    }

    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.requests.poll_flush_unpin(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        loop {
            self.state = match &mut self.state {
                State::Open => {
                    ready!(self.requests.poll_flush_unpin(cx))?;
                    let pair = self.connection.pair.clone();
                    State::Closing(Box::pin(async move { pair.flush().await }))
                }
                State::Closing(flush) => State::Closed(ready!(flush.as_mut().poll(cx))),
                State::Closed(result) => return Poll::Ready(result.clone()),
            };
        }
    }
}

impl Drop for SendHalf {
    fn drop(&mut self) {
        if matches!(self.state, State::Closed(_)) {
            return;
        }
        let connection = self.connection.clone();
        let mut requests = mem::replace(&mut self.requests, connection.pair.sink());
        let mut deliver = Box::pin(async move {
            requests.flush().await?;
            connection.pair.flush().await
        });
        if deliver.as_mut().now_or_never().is_none()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(timeout(LINGER_LIMIT, deliver));
        }
    }
}

impl fmt::Debug for SendHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SendHalf").field(&self.connection).finish()
    }
}
