//! [`Client`], the handle through which calls are made.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures::FutureExt;
use rdma_async::{Connection, ConnectionOptions};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::PollSemaphore;

use super::call::{Call, Owner, Share};
use super::connector::{Connect, Target};
use super::options::ClientOptions;
use crate::body::Body;
use crate::error::{Error, Result};
use crate::metrics::Metrics;
use crate::request::Request;

/// Makes calls to one server. Clones share a connection, and any number of calls may be in flight.
///
/// It connects at the first call, on that call's runtime, and again at the next call after the
/// connection has ended. It disconnects once it, its clones and their calls have been dropped.
///
/// As a tower `Service`, it is not ready while its own `max_calls` are in flight, nor during the
/// pause after a failed attempt to connect. It never fails in `poll_ready`, so a balancer passes
/// over a server that is down, and keeps it for when it is back.
///
/// # Examples
///
/// ```no_run
/// use std::time::Duration;
///
/// # async fn run() -> rdma_rpc::Result<()> {
/// const GET: u32 = 1;
///
/// let client = rdma_rpc::Client::new("storage:7471");
/// let value = client.call(GET, "key").timeout(Duration::from_secs(1)).await?;
/// # Ok(()) }
/// ```
pub struct Client {
    owner: Arc<Owner>,
    calls: PollSemaphore,
    /// What `poll_ready` has set aside for the next call.
    reserved: Option<OwnedSemaphorePermit>,
}

impl Client {
    /// A client of the server at `address`, such as `"storage:7471"` or a `SocketAddr`. A name is
    /// looked up for each connection, and its addresses are tried in turn.
    pub fn new(address: impl ToString) -> Self {
        Self::of_address(address.to_string(), ClientOptions::new())
    }

    /// Like [`new`](Self::new), with options.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if an option is out of range.
    pub fn with_options(address: impl ToString, options: ClientOptions) -> Result<Self> {
        options.check()?;
        Ok(Self::of_address(address.to_string(), options))
    }

    /// A client that makes each connection by calling `connect` with the connection options of
    /// `options`. That can find the server in a directory, for example, or try several.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if an option is out of range.
    ///
    /// # Examples
    ///
    /// ```
    /// use rdma_async::Connection;
    /// use rdma_rpc::{Client, ClientOptions};
    ///
    /// let either = async |options| match Connection::connect_with("main:7471", &options).await {
    ///     Err(_) => Connection::connect_with("standby:7471", &options).await,
    ///     connected => connected,
    /// };
    /// let client = Client::with_connector(either, ClientOptions::new())?;
    /// # Ok::<_, rdma_rpc::Error>(())
    /// ```
    pub fn with_connector<F>(
        connect: impl Fn(ConnectionOptions) -> F + Send + Sync + 'static,
        options: ClientOptions,
    ) -> Result<Self>
    where
        F: Future<Output = rdma_async::Result<Connection>> + Send + 'static,
    {
        options.check()?;
        Ok(Self::unchecked("connector".into(), Box::new(move |it| connect(it).boxed()), options))
    }

    fn of_address(address: String, options: ClientOptions) -> Self {
        let name = address.clone();
        let connect = move |options| {
            let address = address.clone();
            async move { Connection::connect_with(address, &options).await }.boxed()
        };
        Self::unchecked(name, Box::new(connect), options)
    }

    fn unchecked(address: String, connect: Connect, options: ClientOptions) -> Self {
        let calls = PollSemaphore::new(Semaphore::new(options.limits.max_calls).into());
        let target =
            Target { address, connect, options, queue: Arc::default(), metrics: Metrics::new() };
        Self { owner: Arc::new(Owner(target.into())), calls, reserved: None }
    }

    /// Calls `method` with `body`. The [`Call`] describes errors and cancelling.
    pub fn call(&self, method: u32, body: impl Into<Body>) -> Call {
        let request = Request::new(method, body.into());
        Call::new(self.owner.clone(), request, Share::Wanted(self.calls.clone()))
    }

    /// The counters of this client and its clones.
    pub fn metrics(&self) -> Metrics {
        self.owner.0.metrics.clone()
    }
}

impl<B: Into<Body>> tower_service::Service<Request<B>> for Client {
    type Response = Bytes;
    type Error = Error;
    type Future = Call;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if self.reserved.is_none() {
            ready!(self.owner.0.queue.poll_reachable(cx));
            self.reserved = ready!(self.calls.poll_acquire(cx));
        }
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Call {
        let wanted = || Share::Wanted(self.calls.clone());
        let share = self.reserved.take().map_or_else(wanted, Share::Reserved);
        Call::new(self.owner.clone(), request.map(Into::into), share)
    }
}

impl Clone for Client {
    fn clone(&self) -> Self {
        Self { owner: self.owner.clone(), calls: self.calls.clone(), reserved: None }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("address", &self.owner.0.address).finish_non_exhaustive()
    }
}
