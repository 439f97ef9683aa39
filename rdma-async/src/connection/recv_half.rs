//! The half of a connection that receives.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::stream::FusedStream;
use futures::{Stream, StreamExt};
use rdma_core::{Buffer, Completion, Result};

use super::Connection;
use super::receiver::Repost;

/// The receiving half of a [`Connection`], from [`into_split`](Connection::into_split): a `Stream`
/// of messages.
///
/// It posts receives again in chains that share a doorbell. So while messages wait to be taken, up
/// to half of the [`receive_depth`](crate::ConnectionOptions::receive_depth) may not be posted.
///
/// # Errors
///
/// After the messages that had arrived, the stream ends if either end has disconnected. Otherwise it
/// yields the error that ended the connection, and then ends.
///
/// # Cancel safety
///
/// Cancelling a wait for the next message loses none.
pub struct RecvHalf {
    connection: Arc<Connection>,
    /// This never ends. It is boxed once, and holds each wait in turn.
    receives: Pin<Box<dyn Stream<Item = Result<Option<Completion>>> + Send + Sync>>,
    /// Whether `receives` is in the middle of a wait.
    is_waiting: bool,
    has_ended: bool,
}

impl RecvHalf {
    pub(super) fn new(connection: Arc<Connection>) -> Self {
        let receives = futures::stream::unfold(connection.clone(), |connection| async move {
            Some((connection.recv_with(Repost::InChains, Some).await, connection))
        });
        Self { connection, receives: Box::pin(receives), is_waiting: false, has_ended: false }
    }

    /// The connection, for its addresses, counters and queue pair, and to close it.
    pub fn connection(&self) -> &Arc<Connection> {
        &self.connection
    }

    /// Waits for the next message, with the results and cancel safety of [`Connection::recv`].
    pub async fn recv(&mut self) -> Result<Option<Buffer>> {
        poll_fn(|cx| self.poll_with(Completion::into_buffer, cx)).await
    }

    /// Polls for the next message, with the results of [`Connection::recv_completion`].
    #[inline]
    pub fn poll_recv_completion(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Completion>>> {
        self.poll_with(Some, cx)
    }

    /// A message that has arrived already is taken without the boxed future.
    #[inline(always)]
    fn poll_with<T>(
        &mut self,
        extract: impl Fn(Completion) -> Option<T>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<T>>> {
        let Connection { demultiplexer, receiver, .. } = &*self.connection;
        if !self.is_waiting
            && demultiplexer.is_none()
            && let Poll::Ready(received) = receiver.try_recv(Repost::InChains, &extract, cx)
        {
            return Poll::Ready(received);
        }
        self.poll_boxed(cx).map_ok(|message| message.and_then(extract))
    }

    #[inline(never)]
    fn poll_boxed(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Completion>>> {
        let polled = self.receives.poll_next_unpin(cx);
        self.is_waiting = polled.is_pending();
        polled.map(|received| received.unwrap_or(Ok(None)))
    }
}

impl Stream for RecvHalf {
    type Item = Result<Buffer>;

    #[inline]
    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.has_ended {
            return Poll::Ready(None);
        }
        let item = ready!(self.poll_with(Completion::into_buffer, cx)).transpose();
        self.has_ended = !matches!(item, Some(Ok(_)));
        Poll::Ready(item)
    }
}

impl FusedStream for RecvHalf {
    fn is_terminated(&self) -> bool {
        self.has_ended
    }
}

impl fmt::Debug for RecvHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RecvHalf").field(&self.connection).finish()
    }
}
