//! [`Listener`], for servers that accept every client.

use std::fmt::{self, Debug};
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Context, Poll, Wake, Waker, ready};

use futures::Stream;
use futures::task::AtomicWaker;
use rdma_core::{Error, ErrorKind, Result, cm};
use tokio::net::ToSocketAddrs;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::{Connection, ConnectionOptions, RequestListener};
use crate::log;
use crate::task::{Task, shutdown_error};

/// Accepts connections. As with TCP, handshakes finish in the background, several at once, and the
/// connections wait in a bounded backlog for [`accept`](Self::accept).
///
/// Dropping the listener ends the connections in its backlog, but not those that were accepted. To
/// inspect a client before accepting it, use a [`RequestListener`].
///
/// # Examples
///
/// An echo server:
///
/// ```no_run
/// use rdma_async::{Error, Listener};
///
/// # async fn run() -> Result<(), Error> {
/// let listener = Listener::bind("127.0.0.1:7471").await?;
/// loop {
///     let connection = listener.accept().await?;
///     tokio::spawn(async move {
///         while let Some(message) = connection.recv().await? {
///             connection.send(message).await?;
///         }
///         Ok::<_, Error>(())
///     });
/// }
/// # }
/// ```
pub struct Listener {
    address: SocketAddr,
    shared: Arc<Shared>,
    established: Mutex<mpsc::Receiver<Connection>>,
    /// Callers of `accept` take turns, so that they need only one waker between them.
    accept_turn: tokio::sync::Mutex<()>,
    wakers: Arc<Wakers>,
    _task: Task,
}

/// The backlog's channel keeps a single waker. This one wakes both kinds of caller, so that a task
/// in `poll_accept` cannot displace one in `accept`.
#[derive(Default)]
struct Wakers {
    accept: AtomicWaker,
    poll_accept: AtomicWaker,
}

impl Wake for Wakers {
    fn wake(self: Arc<Self>) {
        self.accept.wake();
        self.poll_accept.wake();
    }
}

struct Shared {
    /// `Listener::drop` takes this out, so that the address is free at once and not only when the
    /// runtime drops the aborted task.
    requests: Mutex<Option<RequestListener>>,
    failure: OnceLock<Error>,
    options: ConnectionOptions,
}

impl Listener {
    /// Listens on an address such as `"0.0.0.0:7471"`. Port 0 takes a free port, which
    /// [`local_addr`](Self::local_addr) then gives.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput) or [`Unreachable`](ErrorKind::Unreachable) if
    ///   the address is malformed, or its name does not resolve.
    /// - [`AddressInUse`](ErrorKind::AddressInUse) if something already listens there.
    /// - [`AddressUnavailable`](ErrorKind::AddressUnavailable) if the address is not one of this
    ///   host's.
    ///
    /// # Panics
    ///
    /// Panics outside a tokio runtime that has I/O enabled.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, nothing is left listening.
    #[doc(alias("rdma_listen", "rdma_bind_addr"))]
    pub async fn bind(address: impl ToSocketAddrs + Debug) -> Result<Self> {
        Self::bind_with(address, &ConnectionOptions::new()).await
    }

    /// Like [`bind`](Self::bind), with the same panics and cancel safety, but with options for the
    /// listener and its connections.
    ///
    /// # Errors
    ///
    /// Fails as `bind` does, and with [`InvalidInput`](ErrorKind::InvalidInput) if an option is out
    /// of range.
    pub async fn bind_with(
        address: impl ToSocketAddrs + Debug,
        options: &ConnectionOptions,
    ) -> Result<Self> {
        options.check(cm::MAX_ACCEPT_DATA)?;
        let requests = RequestListener::bind_with(address, options).await?;
        let address = requests.local_addr();
        let (requests, options) = (Mutex::new(Some(requests)), options.clone());
        let (backlog, established) = mpsc::channel(options.backlog);
        let shared = Arc::new(Shared { requests, failure: OnceLock::new(), options });
        let _task = Task::spawn(shared.clone().accept_loop(backlog));
        let (accept_turn, wakers) = Default::default();
        Ok(Self { address, shared, established: established.into(), accept_turn, wakers, _task })
    }

    /// The address that was bound.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Waits for the next established connection.
    ///
    /// # Errors
    ///
    /// Fails only if the listener itself has stopped, with [`DeviceLost`](ErrorKind::DeviceLost) or
    /// [`Shutdown`](ErrorKind::Shutdown) for example. A failed handshake is logged and skipped.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses no connection.
    pub async fn accept(&self) -> Result<Connection> {
        let _turn = self.accept_turn.lock().await;
        poll_fn(|cx| self.poll_backlog(&self.wakers.accept, cx)).await
    }

    /// Polls for the next established connection, with the errors of [`accept`](Self::accept). Of
    /// the tasks that call this, only the latest is woken.
    pub fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<Result<Connection>> {
        self.poll_backlog(&self.wakers.poll_accept, cx)
    }

    /// Turns the listener into a `Stream` of connections. If the listener stops, the stream yields
    /// the error and ends.
    ///
    /// # Cancel safety
    ///
    /// Cancelling a wait for the next item loses no connection.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// use futures::TryStreamExt;
    ///
    /// # async fn run() -> rdma_async::Result<()> {
    /// let listener = rdma_async::Listener::bind("127.0.0.1:7471").await?;
    /// let greet = async |connection: rdma_async::Connection| connection.send_slice(b"hello").await;
    /// listener.incoming().try_for_each_concurrent(100, greet).await
    /// # }
    /// ```
    pub fn incoming(self) -> impl Stream<Item = Result<Connection>> + Send + Sync + Unpin {
        until_error(move |cx| self.poll_accept(cx))
    }

    fn poll_backlog(&self, waker: &AtomicWaker, cx: &mut Context<'_>) -> Poll<Result<Connection>> {
        waker.register(cx.waker());
        let both = Waker::from(self.wakers.clone());
        let mut established = self.established.lock().unwrap_or_else(PoisonError::into_inner);
        let connection = ready!(established.poll_recv(&mut Context::from_waker(&both)));
        let failure = || self.shared.failure.get().cloned().unwrap_or_else(shutdown_error);
        Poll::Ready(connection.ok_or_else(failure))
    }
}

/// A stream of what `poll` returns, which ends after the first error. A listener's errors are
/// permanent, and a server that skips errors would otherwise spin on them.
pub(crate) fn until_error<T>(
    mut poll: impl FnMut(&mut Context<'_>) -> Poll<Result<T>>,
) -> impl Stream<Item = Result<T>> + Unpin {
    let mut has_failed = false;
    futures::stream::poll_fn(move |cx| {
        if has_failed {
            return Poll::Ready(None);
        }
        let item = ready!(poll(cx));
        has_failed = item.is_err();
        Poll::Ready(Some(item))
    })
}

impl Shared {
    fn requests(&self) -> MutexGuard<'_, Option<RequestListener>> {
        self.requests.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts a handshake for each request, whenever the backlog has space for its connection.
    async fn accept_loop(self: Arc<Self>, backlog: mpsc::Sender<Connection>) {
        let mut handshakes = JoinSet::new();
        while let Ok(permit) = backlog.clone().reserve_owned().await {
            let next = poll_fn(|cx| {
                // A finished task keeps its memory until it is joined.
                while let Poll::Ready(Some(_)) = handshakes.poll_join_next(cx) {}
                self.requests().as_ref().map_or(Poll::Pending, |requests| requests.poll_next(cx))
            });
            let request = match next.await {
                Ok(request) => request,
                Err(error) => {
                    log::error!(%error, "listener failed");
                    return drop(self.failure.set(error));
                }
            };
            let (shared, peer) = (self.clone(), request.peer_addr());
            handshakes.spawn(async move {
                match request.accept(&shared.options).await {
                    Ok(connection) => drop(permit.send(connection)),
                    Err(error) if is_caused_by_peer(&error) => {
                        log::debug!(%peer, %error, "handshake abandoned");
                    }
                    Err(error) => log::warn!(%peer, %error, "connection turned away"),
                }
            });
        }
    }
}

fn is_caused_by_peer(error: &Error) -> bool {
    use ErrorKind::{Disconnected, Rejected, TimedOut, Unreachable};
    matches!(error.kind(), Disconnected | Rejected | TimedOut | Unreachable)
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.shared.requests().take();
    }
}

impl Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("address", &self.address).finish()
    }
}
