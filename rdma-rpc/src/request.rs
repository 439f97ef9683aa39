//! A call, as tower services see it.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use crate::time::after;

/// A method number, a body and perhaps a deadline.
///
/// A server's service takes a `Request`, whose body has arrived whole, or a
/// [`Request<Incoming>`](crate::Incoming) to choose where the body goes. A
/// [`Client`](crate::Client) takes any body that converts into a [`Body`](crate::Body). So a
/// handler can pass its request on to another server, deadline and all.
///
/// # Examples
///
/// ```
/// use std::time::Duration;
///
/// use rdma_rpc::{Bytes, Client, Request, Result};
/// use tower::ServiceExt;
///
/// async fn get(client: Client) -> Result<Bytes> {
///     client.oneshot(Request::new(1, "key").with_timeout(Duration::from_secs(1))).await
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Request<B = Bytes> {
    pub(crate) method: u32,
    pub(crate) body: B,
    pub(crate) deadline: Option<Instant>,
    pub(crate) peer_addr: Option<SocketAddr>,
}

impl<B> Request<B> {
    /// A request with no deadline. What the method numbers mean is up to the application.
    pub fn new(method: u32, body: B) -> Self {
        Self { method, body, deadline: None, peer_addr: None }
    }

    /// Sets the deadline to `timeout` from now. Clones share it, so it bounds all retries together.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        self.with_deadline(after(timeout))
    }

    /// Sets or removes the deadline.
    #[must_use]
    pub fn with_deadline(self, deadline: impl Into<Option<Instant>>) -> Self {
        Self { deadline: deadline.into(), ..self }
    }

    /// The method number.
    pub fn method(&self) -> u32 {
        self.method
    }

    /// The body.
    pub fn body(&self) -> &B {
        &self.body
    }

    /// Takes the body out.
    pub fn into_body(self) -> B {
        self.body
    }

    /// Replaces the body with what `convert` makes of it.
    pub fn map<T>(self, convert: impl FnOnce(B) -> T) -> Request<T> {
        let Self { method, body, deadline, peer_addr } = self;
        Request { method, body: convert(body), deadline, peer_addr }
    }

    /// When the caller gives up. A server drops the handler then.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// The client's address, in a request that a server has received.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.peer_addr
    }
}
