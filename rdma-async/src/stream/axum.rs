//! Lets `axum::serve` take a [`StreamListener`].

use std::io;
use std::net::SocketAddr;

use ::axum::extract::connect_info::Connected;
use ::axum::serve::{IncomingStream, Listener};

use super::{ByteStream, StreamListener};

/// With the `axum` feature. [`StreamInfo`] has an example.
impl Listener for StreamListener {
    type Io = ByteStream;
    type Addr = SocketAddr;

    /// axum has no way to hear of a listener that has stopped. That is logged, and the streams that
    /// were accepted go on.
    async fn accept(&mut self) -> (ByteStream, SocketAddr) {
        let Ok(stream) = Self::accept(self).await else { return std::future::pending().await };
        let peer = stream.peer_addr();
        (stream, peer)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(Self::local_addr(self))
    }
}

/// The addresses of a request's stream, for axum's `ConnectInfo`. It needs the `axum` feature.
///
/// If handlers or middleware expect a `ConnectInfo<SocketAddr>` instead, serve
/// `listener.tap_io(|_| ())`, from axum's `ListenerExt`.
///
/// # Examples
///
/// ```no_run
/// use axum::extract::ConnectInfo;
/// use rdma_async::{StreamInfo, StreamListener};
///
/// async fn greet(ConnectInfo(stream): ConnectInfo<StreamInfo>) -> String {
///     format!("hello, {}", stream.peer_addr())
/// }
///
/// # async fn run() -> std::io::Result<()> {
/// let app = axum::Router::new().route("/", axum::routing::get(greet));
/// let listener = StreamListener::bind("127.0.0.1:7471").await?;
/// axum::serve(listener, app.into_make_service_with_connect_info::<StreamInfo>()).await
/// # }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamInfo {
    local: SocketAddr,
    peer: SocketAddr,
}

impl StreamInfo {
    /// The server's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// The client's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }
}

impl Connected<IncomingStream<'_, StreamListener>> for StreamInfo {
    fn connect_info(stream: IncomingStream<'_, StreamListener>) -> Self {
        Self { local: stream.io().local_addr(), peer: *stream.remote_addr() }
    }
}
