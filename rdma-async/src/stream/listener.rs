//! Listening for byte streams.

use std::fmt::Debug;
use std::net::SocketAddr;
use std::task::{Context, Poll, ready};

use futures::Stream;
use rdma_core::Result;
use tokio::net::ToSocketAddrs;

use super::ByteStream;
use super::byte_stream::check_options;
use crate::connection::{Connection, ConnectionOptions, Listener, until_error};
use crate::log;

/// A [`Listener`] whose connections are [`ByteStream`]s, to use in place of a `TcpListener`.
/// [`ByteStream`] has an example.
#[doc(alias = "TcpListener")]
#[derive(Debug)]
pub struct StreamListener(Listener);

impl StreamListener {
    /// Listens on an address such as `"0.0.0.0:7471"`. Port 0 takes a free port.
    ///
    /// This has the errors, panics and cancel safety of [`Listener::bind`].
    pub async fn bind(address: impl ToSocketAddrs + Debug) -> Result<Self> {
        Self::bind_with(address, &ConnectionOptions::for_streams()).await
    }

    /// Like [`bind`](Self::bind), but with options. Start from [`ConnectionOptions::for_streams`]:
    /// like [`ByteStream::connect_with`], this warns of the small window that other defaults give.
    ///
    /// # Errors
    ///
    /// Fails as [`Listener::bind_with`] does, and with
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the `max_message_size` is below 1 KiB.
    pub async fn bind_with(
        address: impl ToSocketAddrs + Debug,
        options: &ConnectionOptions,
    ) -> Result<Self> {
        check_options(options)?;
        Listener::bind_with(address, options).await.map(Self)
    }

    /// The address that was bound.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr()
    }

    /// Waits for the next stream.
    ///
    /// # Errors
    ///
    /// Fails only if the listener itself has stopped. A connection for which there is no memory is
    /// logged and skipped.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses no connection.
    pub async fn accept(&self) -> Result<ByteStream> {
        loop {
            if let Some(stream) = start_stream(self.0.accept().await?) {
                return Ok(stream);
            }
        }
    }

    /// Polls for the next stream, with the errors of [`accept`](Self::accept). Of the tasks that
    /// call this, only the latest is woken.
    pub fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<Result<ByteStream>> {
        loop {
            if let Some(stream) = start_stream(ready!(self.0.poll_accept(cx))?) {
                return Poll::Ready(Ok(stream));
            }
        }
    }

    /// Turns the listener into a `Stream` of byte streams, as [`Listener::incoming`] does.
    pub fn incoming(self) -> impl Stream<Item = Result<ByteStream>> + Send + Sync + Unpin {
        until_error(move |cx| self.poll_accept(cx))
    }
}

fn start_stream(connection: Connection) -> Option<ByteStream> {
    ByteStream::new(connection).inspect_err(|error| log::warn!(%error, "stream turned away")).ok()
}
