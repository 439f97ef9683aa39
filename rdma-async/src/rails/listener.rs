//! The server's side, which gathers the rails that arrive into peers.

use std::collections::HashMap;
use std::fmt::{self, Debug};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use futures::Stream;
use rdma_core::{Device, Error, ErrorKind, Result};
use tokio::net::ToSocketAddrs;
use tokio::sync::{Semaphore, mpsc};
use zerocopy::IntoBytes;

use super::connection::{Established, serve};
use super::state::Shared;
use super::wire::{Hello, MAGIC, Refusal, Secret, Welcome};
use super::{MAX_RAILS, Peer, PeerOptions, random};
use crate::connection::{ConnectRequest, RequestListener};
use crate::log;
use crate::task::{Task, shutdown_error};
use crate::time::timeout;

/// Listens on several addresses, and gives one [`Peer`] for each client, however many rails that
/// has and in whatever order they arrive. Only the client knows the secret that joins a rail to it.
///
/// The addresses stay bound while this or any of its peers lives, so that rails can reconnect.
///
/// # Examples
///
/// See [`Peer`].
pub struct PeerListener {
    server: Arc<Server>,
    peers: tokio::sync::Mutex<mpsc::Receiver<Peer>>,
    tasks: Arc<[Task]>,
}

struct Server {
    id: u64,
    options: PeerOptions,
    addresses: Vec<SocketAddr>,
    known: Mutex<HashMap<Secret, Arc<Shared>>>,
    handshakes: Arc<Semaphore>,
    failure: OnceLock<Error>,
}

/// Lets rails join a peer until this is dropped.
pub(super) struct Membership {
    server: Arc<Server>,
    secret: Secret,
    tasks: Option<Arc<[Task]>>,
}

impl PeerListener {
    /// Listens on each of 1 to 16 addresses. One wildcard address serves every device.
    ///
    /// # Errors
    ///
    /// Fails as [`Listener::bind`](crate::Listener::bind) does for any of them.
    ///
    /// # Panics
    ///
    /// Panics outside a tokio runtime that has I/O and time enabled.
    ///
    /// # Cancel safety
    ///
    /// Cancelling leaves nothing bound.
    pub async fn bind<A: ToSocketAddrs + Debug>(
        addresses: impl IntoIterator<Item = A>,
    ) -> Result<Self> {
        Self::bind_with(addresses, &PeerOptions::new()).await
    }

    /// Like [`bind`](Self::bind), with the same panics and cancel safety, but with options.
    ///
    /// # Errors
    ///
    /// Fails as `bind` does, and with `InvalidInput` if an option is out of range.
    pub async fn bind_with<A: ToSocketAddrs + Debug>(
        addresses: impl IntoIterator<Item = A>,
        options: &PeerOptions,
    ) -> Result<Self> {
        Ok(Self::bind_sharing(addresses, options).await?.0)
    }

    /// Like [`bind_with`](Self::bind_with), but also gives the requests for ordinary connections,
    /// so that one port can serve both. Without this, and once the stream is dropped or `backlog`
    /// requests wait in it, they are rejected.
    ///
    /// # Errors
    ///
    /// As for `bind_with`.
    pub async fn bind_sharing<A: ToSocketAddrs + Debug, I: IntoIterator<Item = A>>(
        addresses: I,
        options: &PeerOptions,
    ) -> Result<(Self, impl Stream<Item = ConnectRequest> + Send + Unpin + use<A, I>)> {
        let (addresses, mut listeners) = (Vec::from_iter(addresses), Vec::new());
        options.check(addresses.len())?;
        if options.discovers {
            return Err(Error::new(ErrorKind::InvalidInput, "`discover` is an option for clients"));
        }
        for (index, address) in addresses.into_iter().enumerate() {
            listeners
                .push(RequestListener::bind_with(address, options.for_address(Some(index))).await?);
        }
        let backlog = options.for_address(Some(0)).backlog;
        let server = Arc::new(Server {
            id: random()?,
            options: options.clone(),
            addresses: listeners.iter().map(RequestListener::local_addr).collect(),
            known: Mutex::default(),
            handshakes: Arc::new(Semaphore::new(backlog)),
            failure: OnceLock::new(),
        });
        let ((new_peers, peers), (others, mut other_requests)) =
            (mpsc::channel(backlog), mpsc::channel(backlog));
        let listen = |(index, listener)| {
            Task::spawn(server.clone().listen(index, listener, new_peers.clone(), others.clone()))
        };
        let tasks = listeners.into_iter().enumerate().map(listen).collect();
        let other_requests = futures::stream::poll_fn(move |cx| other_requests.poll_recv(cx));
        Ok((Self { server, peers: peers.into(), tasks }, other_requests))
    }

    /// The addresses that are bound, in the order in which they were given.
    pub fn local_addrs(&self) -> &[SocketAddr] {
        &self.server.addresses
    }

    /// Waits for the next client. At least one of its rails has been up, and others may follow.
    ///
    /// # Errors
    ///
    /// Fails once listening has failed on every address, or the runtime has shut down.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses no client.
    pub async fn accept(&self) -> Result<Peer> {
        let peer = self.peers.lock().await.recv().await;
        let mut peer =
            peer.ok_or_else(|| self.server.failure.get().cloned().unwrap_or_else(shutdown_error))?;
        peer.membership.iter_mut().for_each(|it| it.tasks = Some(self.tasks.clone()));
        Ok(peer)
    }
}

impl Server {
    fn known(&self) -> MutexGuard<'_, HashMap<Secret, Arc<Shared>>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn listen(
        self: Arc<Self>,
        index: usize,
        listener: RequestListener,
        new_peers: mpsc::Sender<Peer>,
        others: mpsc::Sender<ConnectRequest>,
    ) {
        loop {
            let request = match listener.next().await {
                Ok(request) => request,
                Err(error) => {
                    log::warn!(address = %self.addresses[index], %error, "listener failed");
                    return drop(self.failure.set(error));
                }
            };
            let (request, refusal) = if !Hello::is_for_a_rail(request.private_data()) {
                let Err(refused) = others.try_send(request) else { continue };
                (refused.into_inner(), b"the server is busy, or takes only rails".to_vec())
            } else {
                match self.admit(index, &request, &new_peers) {
                    Ok((hello, shared)) => {
                        self.start_handshake(index, request, hello, shared).await;
                        continue;
                    }
                    Err(refusal) => (request, refusal.to_bytes()),
                }
            };
            log::debug!(peer = %request.peer_addr(), reason = %refusal.escape_ascii(), "request refused");
            let _ = request.reject(&refusal);
        }
    }

    /// Finds the peer that a request is for, or makes one.
    fn admit(
        self: &Arc<Self>,
        index: usize,
        request: &ConnectRequest,
        new_peers: &mpsc::Sender<Peer>,
    ) -> Result<(Hello, Arc<Shared>), Refusal> {
        let hello = Hello::parse(request.private_data()).ok_or(Refusal::NotUnderstood)?;
        if ![0, self.id].contains(&hello.listener.get()) {
            return Err(Refusal::OtherListener);
        }
        let mut known = self.known();
        if let Some(shared) = known.get(&hello.secret) {
            let has_ended = shared.state().end.is_some();
            return if has_ended { Err(Refusal::UnknownPeer) } else { Ok((hello, shared.clone())) };
        } else if hello.listener != 0 {
            return Err(Refusal::UnknownPeer);
        }
        let place = new_peers.clone().try_reserve_owned().map_err(|error| match error {
            mpsc::error::TrySendError::Full(_) => Refusal::Busy,
            mpsc::error::TrySendError::Closed(_) => Refusal::NotAccepting,
        })?;
        let shared = Shared::new(&self.options);
        known.insert(hello.secret, shared.clone());
        drop(known);
        let membership = Membership { server: self.clone(), secret: hello.secret, tasks: None };
        let peer = Peer::new(shared.clone(), Some(membership));
        let limit = self.options.for_address(Some(index)).connect_timeout;
        tokio::spawn(async move {
            // A client that has been quick may have come, sent and gone already.
            let shared = peer.shared.clone();
            let has_been_up =
                shared.until(&shared.changed, |state| state.has_been_up.then_some(()));
            if timeout(limit, has_been_up).await.is_some() {
                place.send(peer);
            }
        });
        Ok((hello, shared))
    }

    async fn start_handshake(
        &self,
        index: usize,
        request: ConnectRequest,
        hello: Hello,
        shared: Arc<Shared>,
    ) {
        let permit = self.handshakes.clone().acquire_owned().await;
        let welcome = Welcome { magic: MAGIC, listener: self.id.into() };
        let options =
            self.options.for_address(Some(index)).clone().private_data(welcome.as_bytes());
        let addresses = self.advertised(request.local_addr());
        tokio::spawn(async move {
            let accepted = shared.unless_ended(request.accept(&options)).await.flatten();
            drop(permit);
            let (rail, id, ready_timeout) =
                (hello.rail.into(), hello.connection.get(), options.connect_timeout);
            match accepted {
                Ok(connection) => {
                    serve(&shared, Established { rail, id, connection, addresses, ready_timeout })
                        .await;
                }
                Err(error) => log::debug!(rail, %error, "a rail's handshake failed"),
            }
        });
    }

    /// Where else a client that has reached `reached` may find this listener. A wildcard stands for
    /// the host's addresses of the same IP version, and loopback is named only to a client on it.
    fn advertised(&self, reached: SocketAddr) -> Vec<SocketAddr> {
        let expand = |bound: &SocketAddr| {
            if !bound.ip().is_unspecified() {
                return vec![*bound];
            }
            let of_host =
                Device::open(Device::SOFT).and_then(|it| it.addresses()).unwrap_or_default();
            let same_version = of_host.into_iter().filter(|ip| ip.is_ipv4() == reached.is_ipv4());
            same_version.map(|ip| SocketAddr::new(ip, bound.port())).collect()
        };
        let all = self.addresses.iter().flat_map(expand).filter(|&address| address != reached);
        all.filter(|it| reached.ip().is_loopback() || !it.ip().is_loopback())
            .take(MAX_RAILS)
            .collect()
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let _shared = self.server.known().remove(&self.secret);
    }
}

impl Debug for PeerListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PeerListener").field("addresses", &self.server.addresses).finish()
    }
}
