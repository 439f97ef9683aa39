//! [`RequestListener`], for servers that inspect each request before they answer it.

use std::fmt::Debug;
use std::net::SocketAddr;
use std::task::{Context, Poll};

use rdma_core::{Device, ErrorKind, Result, cm};
use tokio::net::ToSocketAddrs;

use super::{Connection, ConnectionOptions, handshake};
use crate::reactor::Registered;

/// Receives requests to connect, each of which the server accepts or rejects. To accept every
/// client, use a [`Listener`](crate::Listener).
///
/// # Examples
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
    /// Listens on the first of the name's addresses that can be bound. Port 0 takes a free port.
    ///
    /// This has the errors, panics and cancel safety of [`Listener::bind`](crate::Listener::bind).
    pub async fn bind(address: impl ToSocketAddrs + Debug) -> Result<Self> {
        Self::bind_with(address, &ConnectionOptions::new()).await
    }

    /// Like [`bind`](Self::bind), but with the device and the backlog of `options`. The options of
    /// each connection are given to [`ConnectRequest::accept`].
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
            // If the address is in use, do not try the name's others. A second server would start
            // there, and nobody would notice that one was already running.
            let others = addresses[1..].iter().filter(|_| error.kind() != ErrorKind::AddressInUse);
            others.copied().find_map(|address| bind(address).ok()).ok_or(error)
        })?;
        Registered::new(listener).map(Self)
    }

    /// The address that was bound.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.get().local_addr()
    }

    /// Waits for the next request.
    ///
    /// # Errors
    ///
    /// Fails only if the listener itself has stopped, with [`DeviceLost`](ErrorKind::DeviceLost) or
    /// [`Shutdown`](ErrorKind::Shutdown) for example.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses no request.
    #[doc(alias = "rdma_get_request")]
    pub async fn next(&self) -> Result<ConnectRequest> {
        tokio::task::coop::cooperative(self.0.next(cm::Listener::next_request))
            .await
            .map(ConnectRequest)
    }

    pub(super) fn poll_next(&self, cx: &mut Context<'_>) -> Poll<Result<ConnectRequest>> {
        self.0.poll_next(cx, cm::Listener::next_request).map_ok(ConnectRequest)
    }
}

/// A peer's request to connect. Dropping it rejects the request.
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

    /// The private data that the peer sent. The wire format has no length for it, so it is padded
    /// with zeros.
    pub fn private_data(&self) -> &[u8] {
        self.0.private_data()
    }

    /// Accepts the request, and waits for the peer to confirm the connection.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](ErrorKind::InvalidInput) if an option is out of range,
    /// [`ResourcesExhausted`](ErrorKind::ResourcesExhausted) if the buffers cannot be registered,
    /// and [`TimedOut`](ErrorKind::TimedOut), [`Rejected`](ErrorKind::Rejected) or
    /// [`Disconnected`](ErrorKind::Disconnected) if the peer does not complete the handshake.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, the peer is rejected or disconnected.
    #[doc(alias = "rdma_accept")]
    pub async fn accept(self, options: &ConnectionOptions) -> Result<Connection> {
        Ok(Connection::new(handshake::accept(self.0, options).await?, options))
    }

    /// Rejects the request. The peer finds `private_data` in its error's
    /// [`rejection_data`](crate::Error::rejection_data).
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](ErrorKind::InvalidInput) if `private_data` is longer than 148
    /// bytes.
    #[doc(alias = "rdma_reject")]
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        self.0.reject(private_data)
    }
}
