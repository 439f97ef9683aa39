//! Lets tonic's `Server` and `Channel` run on byte streams.

use std::task::{Context, Poll};

use ::tonic::transport::server::{Connected, TcpConnectInfo};
use futures::future::BoxFuture;
use http::Uri;
use hyper_util::rt::TokioIo;
use rdma_core::{Error, ErrorKind, Result};

use super::ByteStream;
use crate::connection::ConnectionOptions;

/// With the `tonic` feature, a `Server` serves [`StreamListener::incoming`]. The information is of
/// TCP's type, because that is what `Request::remote_addr` and `local_addr` look for.
///
/// [`StreamListener::incoming`]: crate::StreamListener::incoming
impl Connected for ByteStream {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        TcpConnectInfo { local_addr: Some(self.local_addr()), remote_addr: Some(self.peer_addr()) }
    }
}

/// Connects a [`ByteStream`] to a URI's host and port, for tonic's `Channel`. It needs the `tonic`
/// feature.
///
/// # Errors
///
/// A call fails as [`ByteStream::connect_with`] does, and with
/// [`InvalidInput`](ErrorKind::InvalidInput) if the URI lacks a host or a port.
///
/// # Examples
///
/// ```no_run
/// use rdma_async::StreamConnector;
/// use tonic::transport::{Channel, Endpoint, Error};
///
/// async fn connect() -> Result<Channel, Error> {
///     let endpoint = Endpoint::from_static("http://storage:7471");
///     endpoint.connect_with_connector(StreamConnector::new()).await
/// }
/// ```
#[derive(Clone, Debug)]
pub struct StreamConnector(ConnectionOptions);

impl StreamConnector {
    /// A connector with the options of [`ByteStream::connect`].
    pub fn new() -> Self {
        Self::with_options(&ConnectionOptions::for_streams())
    }

    /// A connector with options, which should start from [`ConnectionOptions::for_streams`].
    pub fn with_options(options: &ConnectionOptions) -> Self {
        Self(options.clone())
    }
}

impl Default for StreamConnector {
    fn default() -> Self {
        Self::new()
    }
}

impl tower_service::Service<Uri> for StreamConnector {
    type Response = TokioIo<ByteStream>;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let options = self.0.clone();
        Box::pin(async move {
            let (Some(host), Some(port)) = (uri.host(), uri.port_u16()) else {
                let message = "the URI needs a host and a port, as in http://storage:7471";
                return Err(Error::new(ErrorKind::InvalidInput, message));
            };
            ByteStream::connect_with(format!("{host}:{port}"), &options).await.map(TokioIo::new)
        })
    }
}
