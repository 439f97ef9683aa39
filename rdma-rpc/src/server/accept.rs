//! Accepts clients, and drains them.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use rdma_async::{Connection, Listener};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tower_service::Service;

use super::handler::{BoxError, RequestBody};
use super::role::{Server, serve_client};
use crate::body::Body;
use crate::error::{Error, ErrorKind, Result};
use crate::limits::{CallLimits, MAX_BYTES, check_range};
use crate::log;
use crate::metrics::Metrics;
use crate::request::Request;
use crate::session::Totals;
use crate::time::real_timeout;

type Shutdown = Pin<Box<dyn Future<Output = ()> + Send>>;
/// A task for each client.
type Tasks = JoinSet<rdma_async::Result<()>>;

/// Answers the calls of `listener`'s clients with `service`, once the result is awaited.
///
/// Each call runs in a task of its own, on a clone of the service, and is dropped if its client
/// cancels it or goes away, or its deadline passes. The service's response is the reply's body. Its
/// error reaches the caller as it is if it is a [`Status`](crate::Status), even a boxed one, and
/// otherwise as [`UNKNOWN`](crate::Code::UNKNOWN) with the error's text. A panic fails that one
/// call with [`INTERNAL`](crate::Code::INTERNAL).
///
/// # Examples
///
/// ```no_run
/// use rdma_rpc::{Listener, Request, Status, serve};
///
/// # async fn run(stop: tokio::sync::oneshot::Receiver<()>) -> Result<(), Box<dyn std::error::Error>> {
/// let echo = tower::service_fn(async |request: Request| Ok::<_, Status>(request.into_body()));
/// let listener = Listener::bind("127.0.0.1:7471").await?;
/// serve(listener, echo).with_graceful_shutdown(stop).await?;
/// # Ok(()) }
/// ```
pub fn serve<S, B>(listener: Listener, service: S) -> Serve<S, B>
where
    S: Service<Request<B>, Response: Into<Body>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
    B: RequestBody,
{
    Serve::new(Clients::Listener(listener), service)
}

/// Like [`serve`], for one connection that has been accepted already. This is for servers that
/// inspect a client first, or give each a service of its own.
///
/// It returns when the client has left, and fails with
/// [`ConnectionLost`](ErrorKind::ConnectionLost) if the client was lost or dropped instead.
/// If you keep a clone of the connection, do not send or receive on it, and drop it afterwards.
///
/// # Examples
///
/// ```no_run
/// use rdma_async::{ConnectionOptions, RequestListener};
/// use rdma_rpc::{Request, Status, serve_connection};
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let echo = tower::service_fn(async |request: Request| Ok::<_, Status>(request.into_body()));
/// let request = RequestListener::bind("127.0.0.1:7471").await?.next().await?;
/// if request.private_data().starts_with(b"tenant 7") {
///     serve_connection(request.accept(&ConnectionOptions::new()).await?, echo).await?;
/// }
/// # Ok(()) }
/// ```
pub fn serve_connection<S, B>(connection: impl Into<Arc<Connection>>, service: S) -> Serve<S, B>
where
    S: Service<Request<B>, Response: Into<Body>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
    B: RequestBody,
{
    Serve::new(Clients::One(connection.into()), service)
}

#[derive(Debug)]
enum Clients {
    Listener(Listener),
    One(Arc<Connection>),
}

/// A server that has yet to be started, from [`serve`]. Await it, or spawn its `into_future()`.
///
/// # Errors
///
/// It fails with [`InvalidInput`](ErrorKind::InvalidInput) if an option is out of range, and
/// with [`Connect`](ErrorKind::Connect) if the listener stops. A client's failure ends that
/// client alone, and is logged.
///
/// # Cancel safety
///
/// Dropping the future ends every connection and drops every handler.
#[must_use = "a server runs only when it is awaited"]
pub struct Serve<S, B> {
    clients: Clients,
    service: S,
    limits: CallLimits,
    max_clients: usize,
    max_total_calls: usize,
    max_total_bytes: usize,
    drain_timeout: Duration,
    shutdown: Shutdown,
    metrics: Metrics,
    body: PhantomData<fn(B)>,
}

impl<S, B> Serve<S, B> {
    fn new(clients: Clients, service: S) -> Self {
        Self {
            clients,
            service,
            limits: CallLimits::new(),
            max_clients: 16_384,
            max_total_calls: 16_384,
            max_total_bytes: 1 << 30,
            drain_timeout: Duration::from_secs(30),
            shutdown: Box::pin(std::future::pending()),
            metrics: Metrics::new(),
            body: PhantomData,
        }
    }

    /// Drains once `signal` has finished, whatever its output is.
    ///
    /// The server stops listening, and tells its clients to make new calls on new connections. It
    /// answers every call that they had sent, and returns once they have all left.
    pub fn with_graceful_shutdown(self, signal: impl Future + Send + 'static) -> Self {
        Self { shutdown: Box::pin(async { _ = signal.await }), ..self }
    }

    /// How long draining may take. The connections that are left are then ended, with their calls,
    /// and a warning is logged. 30 s by default.
    pub fn drain_timeout(self, drain_timeout: Duration) -> Self {
        Self { drain_timeout, ..self }
    }

    /// The limits for each client.
    pub fn limits(self, limits: CallLimits) -> Self {
        Self { limits, ..self }
    }

    /// How many clients are served at once. Others wait in the listener's backlog. 16,384 by
    /// default.
    pub fn max_clients(self, max_clients: usize) -> Self {
        Self { max_clients, ..self }
    }

    /// How many handlers run at once, for all clients together. Other calls wait in order of
    /// arrival. 16,384 by default.
    pub fn max_total_calls(self, max_total_calls: usize) -> Self {
        Self { max_total_calls, ..self }
    }

    /// Like [`CallLimits::max_bytes`], for all clients together. It must be at least
    /// `max_body_size`. While unread replies are at this limit, only the clients that have some of
    /// them wait. 1 GiB by default.
    pub fn max_total_bytes(self, max_total_bytes: usize) -> Self {
        Self { max_total_bytes, ..self }
    }

    /// The server's counters, which stay readable while it runs and afterwards.
    pub fn metrics(&self) -> Metrics {
        self.metrics.clone()
    }

    fn check(&self) -> Result<()> {
        self.limits.check()?;
        check_range("max_clients", self.max_clients, 1..=1 << 24)?;
        check_range("max_total_calls", self.max_total_calls, 1..=1 << 24)?;
        check_range("max_total_bytes", self.max_total_bytes, self.limits.max_body_size..=MAX_BYTES)
    }
}

impl<S, B> IntoFuture for Serve<S, B>
where
    S: Service<Request<B>, Response: Into<Body>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
    B: RequestBody,
{
    type Output = Result<()>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            self.check()?;
            let Self { clients, service, shutdown, .. } = self;
            let server = Arc::new(Server {
                limits: self.limits,
                totals: Totals::new(self.max_total_bytes),
                handlers: Semaphore::new(self.max_total_calls).into(),
                draining: CancellationToken::new(),
                metrics: self.metrics,
            });
            let (draining, mut tasks) = (server.draining.clone(), JoinSet::new());
            let serve = move |connection| serve_client(connection, service.clone(), server.clone());
            let stopped = match clients {
                Clients::Listener(listener) => {
                    accept(listener, serve, &mut tasks, self.max_clients, shutdown).await
                }
                Clients::One(connection) => {
                    tasks.spawn(serve(connection));
                    tokio::select! {
                        () = shutdown => Ok(()),
                        Some(ended) = tasks.join_next() => match ended {
                            Ok(ended) => ended.map_err(Error::connection_lost),
                            Err(cause) => Err(Error::new(ErrorKind::ConnectionLost, cause.to_string())),
                        },
                    }
                }
            };
            draining.cancel();
            drain(tasks, self.drain_timeout).await;
            stopped
        })
    }
}

/// Gives each client a task, until `shutdown` has finished or the listener fails.
async fn accept<F: Future<Output = rdma_async::Result<()>> + Send + 'static>(
    listener: Listener,
    serve: impl Fn(Arc<Connection>) -> F,
    tasks: &mut Tasks,
    max_clients: usize,
    mut shutdown: Shutdown,
) -> Result<()> {
    loop {
        let accepted = tokio::select! {
            biased;
            () = &mut shutdown => return Ok(()),
            Some(_) = tasks.join_next() => continue,
            accepted = listener.accept(), if tasks.len() < max_clients => accepted,
        };
        let client = accepted.map_err(|cause| Error::connect("the listener has stopped", cause))?;
        tasks.spawn(serve(client.into()));
    }
}

async fn drain(mut clients: Tasks, timeout: Duration) {
    let all_left = async { while clients.join_next().await.is_some() {} };
    if real_timeout(timeout, all_left).await.is_none() {
        let left = clients.len();
        log::warn!(left, ?timeout, "clients are still connected after the `drain_timeout`");
        clients.shutdown().await;
    }
}

impl<S, B> fmt::Debug for Serve<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { clients, limits, .. } = self;
        f.debug_struct("Serve").field("clients", clients).field("limits", limits).finish()
    }
}
