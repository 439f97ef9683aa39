//! Listening for servers that accept everybody.

use std::fmt::{self, Debug};
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::Poll;

use rdma_core::cm;
use tokio::net::ToSocketAddrs;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::{Connection, ConnectionOptions, RequestListener};
use crate::log;
use crate::reactor::{Task, shutdown};
use crate::{Error, ErrorKind, Result};

/// Accepts connections. As with TCP, handshakes finish in the background, several at once, and
/// wait in a bounded backlog for [`accept`](Self::accept).
///
/// Dropping the listener ends the connections in its backlog, and no others.
pub struct Listener {
    address: SocketAddr,
    shared: Arc<Shared>,
    established: tokio::sync::Mutex<mpsc::Receiver<Connection>>,
    _task: Task,
}

struct Shared {
    /// Taken when the listener is dropped, so that the address is free at once.
    requests: Mutex<Option<RequestListener>>,
    failure: OnceLock<Error>,
    options: ConnectionOptions,
}

impl Listener {
    /// Listens on an address such as `"0.0.0.0:7471"`; port 0 takes a free one.
    ///
    /// Cancelled, nothing listens.
    pub async fn bind(address: impl ToSocketAddrs + Debug) -> Result<Self> {
        Self::bind_with(address, &ConnectionOptions::new()).await
    }

    /// [`bind`](Self::bind), with options for the listener and its connections. Cancelled, nothing
    /// listens.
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
        let _task = Task::spawn(shared.clone().admit(backlog));
        Ok(Self { address, shared, established: established.into(), _task })
    }

    /// The address that was bound.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The next established connection. Fails only if the listener itself has: a failed handshake
    /// is logged and skipped.
    ///
    /// Cancelling loses no connection.
    pub async fn accept(&self) -> Result<Connection> {
        let connection = self.established.lock().await.recv().await;
        connection.ok_or_else(|| self.shared.failure.get().cloned().unwrap_or_else(shutdown))
    }
}

impl Shared {
    fn requests(&self) -> MutexGuard<'_, Option<RequestListener>> {
        self.requests.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn admit(self: Arc<Self>, backlog: mpsc::Sender<Connection>) {
        let mut handshakes = JoinSet::new();
        while let Ok(place) = backlog.clone().reserve_owned().await {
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
                    Ok(connection) => drop(place.send(connection)),
                    Err(error) if is_the_peers_doing(&error) => {
                        log::debug!(%peer, %error, "handshake abandoned");
                    }
                    Err(error) => log::warn!(%peer, %error, "connection turned away"),
                }
            });
        }
    }
}

fn is_the_peers_doing(error: &Error) -> bool {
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
