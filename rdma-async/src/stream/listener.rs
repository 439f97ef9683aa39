//! Listening for byte streams.

use std::fmt::Debug;
use std::net::SocketAddr;

use tokio::net::ToSocketAddrs;

use super::ByteStream;
use super::byte_stream::check_message_size;
use crate::log;
use crate::{ConnectionOptions, Listener, Result};

/// A [`Listener`] whose connections are [`ByteStream`]s, to use in place of a `TcpListener`.
#[derive(Debug)]
pub struct StreamListener(Listener);

impl StreamListener {
    /// Listens on an address such as `"0.0.0.0:7471"`; port 0 takes a free one.
    ///
    /// Cancelled, nothing listens.
    pub async fn bind(address: impl ToSocketAddrs + Debug) -> Result<Self> {
        Self::bind_with(address, &ConnectionOptions::for_streams()).await
    }

    /// [`bind`](Self::bind), with options: start from [`ConnectionOptions::for_streams`].
    /// Cancelled, nothing listens.
    pub async fn bind_with(
        address: impl ToSocketAddrs + Debug,
        options: &ConnectionOptions,
    ) -> Result<Self> {
        check_message_size(options.max_message_size)?;
        Listener::bind_with(address, options).await.map(Self)
    }

    /// The address that was bound.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr()
    }

    /// The next stream. Fails only if the listener itself has: a connection for which there is no
    /// memory is logged and skipped.
    ///
    /// Cancelling loses no connection.
    pub async fn accept(&self) -> Result<ByteStream> {
        loop {
            match ByteStream::new(self.0.accept().await?) {
                Ok(stream) => return Ok(stream),
                Err(error) => log::warn!(%error, "stream turned away"),
            }
        }
    }
}
