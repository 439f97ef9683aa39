//! Listening for servers that look at each request before they answer it.

use std::fmt::Debug;
use std::net::SocketAddr;
use std::task::{Context, Poll};

use rdma_core::cm;
use tokio::net::ToSocketAddrs;

use super::{Connection, ConnectionOptions, handshake};
use crate::reactor::Registered;
use crate::{Device, Result};

/// Yields requests to connect, which the server accepts or rejects. To accept everybody, use a
/// [`Listener`](crate::Listener).
///
/// ```no_run
/// # async fn serve(_: rdma_async::Connection) -> rdma_async::Result<()> { Ok(()) }
/// # async fn run() -> rdma_async::Result<()> {
/// use rdma_async::{ConnectionOptions, RequestListener};
///
/// let listener = RequestListener::bind("127.0.0.1:7471").await?;
/// loop {
///     let request = listener.next().await?;
///     tokio::spawn(async move {
///         if !request.private_data().starts_with(b"v2") {
///             return request.reject(b"upgrade to v2");
///         }
///         serve(request.accept(&ConnectionOptions::new()).await?).await
///     });
/// }
/// # }
/// ```
#[derive(Debug)]
pub struct RequestListener(Registered<cm::Listener>);

impl RequestListener {
    /// Listens on the first of the name's addresses that can be bound; port 0 takes a free one.
    ///
    /// Cancelled, nothing listens.
    pub async fn bind(address: impl ToSocketAddrs + Debug) -> Result<Self> {
        Self::bind_with(address, &ConnectionOptions::new()).await
    }

    /// [`bind`](Self::bind), with the device and the backlog of `options`. Cancelled, nothing
    /// listens.
    pub async fn bind_with(
        address: impl ToSocketAddrs + Debug,
        options: &ConnectionOptions,
    ) -> Result<Self> {
        let bind = |address: SocketAddr| {
            options.check_local_address(address.ip())?;
            cm::Listener::bind(address, &options.choice(), options.backlog)
        };
        let addresses = handshake::resolve(address).await?;
        let listener = bind(addresses[0]).or_else(|error| {
            // On another address, a second server would start as if it were the only one.
            let others =
                addresses[1..].iter().filter(|_| error.kind() != crate::ErrorKind::AddressInUse);
            others.copied().find_map(|address| bind(address).ok()).ok_or(error)
        })?;
        Registered::new(listener).map(Self)
    }

    /// The address that was bound.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.get().local_addr()
    }

    /// The next request. Fails only if the listener itself has.
    ///
    /// Cancelling loses no request.
    pub async fn next(&self) -> Result<ConnectRequest> {
        tokio::task::coop::cooperative(self.0.next(cm::Listener::next_request))
            .await
            .map(ConnectRequest)
    }

    pub(super) fn poll_next(&self, cx: &mut Context<'_>) -> Poll<Result<ConnectRequest>> {
        self.0.poll_next(cx, cm::Listener::next_request).map_ok(ConnectRequest)
    }
}

/// A peer that wants to connect. Dropping it rejects the peer.
#[derive(Debug)]
pub struct ConnectRequest(cm::ConnectRequest);

impl ConnectRequest {
    /// The device that the request arrived on.
    pub fn device(&self) -> &Device {
        self.0.device()
    }

    /// The address that the peer asked for.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr()
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.peer_addr()
    }

    /// What the peer sent along. The wire has no length for it, so it is padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        self.0.private_data()
    }

    /// Accepts, and waits for the peer to confirm.
    ///
    /// Cancelled, the peer is rejected or disconnected.
    pub async fn accept(self, options: &ConnectionOptions) -> Result<Connection> {
        handshake::accept(self.0, options).await
    }

    /// Declines, with up to 148 bytes for the peer's
    /// [`rejection_data`](crate::Error::rejection_data).
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        self.0.reject(private_data)
    }
}
