//! A server's ports, which take both single connections and peers with several rails.

use std::net::SocketAddr;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use rdma_async::{ConnectRequest, ConnectionOptions, Peer, PeerListener};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::rails;
use crate::failure::Result;
use crate::output::print_status;
use crate::values::address::Endpoint;

/// How long a peer has to say what it wants, and how many may be about to.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_SILENT_PEERS: usize = 64;

pub struct Listening {
    peers: PeerListener,
    requests: BoxStream<'static, ConnectRequest>,
    silent: JoinSet<Option<Incoming>>,
}

pub enum Incoming {
    Request(Box<ConnectRequest>),
    /// A peer, and its first message.
    Peer(Peer, Vec<u8>),
}

impl Listening {
    /// Listens, and prints each address, for which scripts wait.
    pub async fn new(addresses: &[Endpoint], options: &ConnectionOptions) -> Result<Self> {
        let names = Vec::from_iter(addresses.iter().map(Endpoint::to_string));
        let (peers, requests) = PeerListener::bind_sharing(names, &rails::options(options)).await?;
        peers
            .local_addrs()
            .iter()
            .for_each(|address| print_status(format_args!("listening on {address}")));
        // These come last, since scripts take the address from the first line.
        addresses.iter().filter_map(|address| address.remark.as_ref()).for_each(print_status);
        Ok(Self { peers, requests: requests.boxed(), silent: JoinSet::new() })
    }

    /// Cancelling loses no client.
    pub async fn next(&mut self) -> Result<Incoming> {
        loop {
            tokio::select! {
                Some(request) = self.requests.next() => return Ok(Incoming::Request(request.into())),
                Some(greeted) = self.silent.join_next() => {
                    if let Some(incoming) = greeted? {
                        return Ok(incoming);
                    }
                }
                peer = self.peers.accept() => {
                    let peer = peer?;
                    if self.silent.len() < MAX_SILENT_PEERS {
                        self.silent.spawn(greeting(peer));
                    }
                }
            }
        }
    }
}

async fn greeting(peer: Peer) -> Option<Incoming> {
    let message = timeout(GREETING_TIMEOUT, peer.recv()).await.ok()?.ok()??;
    Some(Incoming::Peer(peer, message))
}

impl Incoming {
    /// What the client says that it wants.
    pub fn greeting(&self) -> &[u8] {
        match self {
            Self::Request(request) => request.private_data(),
            Self::Peer(_, message) => message,
        }
    }

    pub fn client(&self) -> SocketAddr {
        match self {
            Self::Request(request) => request.peer_addr(),
            Self::Peer(peer, _) => rails::address_of(peer),
        }
    }

    pub fn refuse(self, reason: &str) {
        print_status(format_args!("refused {}: {reason}", self.client()));
        match self {
            // This fails only if the client has already given up.
            Self::Request(request) => _ = request.reject(reason.as_bytes()),
            Self::Peer(peer, _) => {
                let reason = reason.to_owned();
                tokio::spawn(async move { rails::close_with_reason(&peer, &reason).await });
            }
        }
    }
}
