//! [`Listener`], for servers that accept every client.

use std::fmt::{self, Debug};
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::Poll;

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
    established: tokio::sync::Mutex<mpsc::Receiver<Connection>>,
    _task: Task,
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
        Ok(Self { address, shared, established: established.into(), _task })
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
        let connection = self.established.lock().await.recv().await;
        connection.ok_or_else(|| self.shared.failure.get().cloned().unwrap_or_else(shutdown_error))
    }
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
