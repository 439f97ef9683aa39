//! What `bench` and `copy` share when they are given several addresses.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use rdma_async::{ConnectionOptions, Peer, PeerOptions, RailStatus, RemoteMemory};
use serde::Serialize;
use tokio::time::timeout;

use super::reason;
use crate::failure::Result;
use crate::output::escape;
use crate::values::address::Endpoint;

/// How long a run waits with no rail up before it fails.
const REJOIN_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a server tries to tell a client why it stops.
const LAST_WORDS_TIMEOUT: Duration = Duration::from_secs(5);

pub fn options(connection: &ConnectionOptions) -> PeerOptions {
    PeerOptions::new().connection(connection.clone()).rejoin_timeout(REJOIN_TIMEOUT)
}

/// Connects, and sends what a single connection would have as its private data.
pub async fn connect(
    servers: &[Endpoint],
    connection: &ConnectionOptions,
    greeting: &[u8],
) -> Result<Peer> {
    let peer =
        Peer::connect_with(servers.iter().map(Endpoint::to_string), &options(connection)).await?;
    peer.send(greeting).await?;
    Ok(peer)
}

/// The server's next message, or its reason for stopping as an error.
pub async fn receive(peer: &Peer) -> Result<Vec<u8>> {
    let message = peer.recv().await?.ok_or("the other end went away")?;
    match reason::parse(&message) {
        Some(why) => Err(format!("the server says: {}", escape(&why)).into()),
        None => Ok(message),
    }
}

pub async fn receive_memory(peer: &Peer) -> Result<RemoteMemory> {
    Ok(RemoteMemory::from_bytes(&receive(peer).await?)?)
}

/// Sends a last message and closes. The outcome is settled by then, so a failure changes nothing.
pub async fn close_with(peer: &Peer, message: &[u8]) {
    let last_words = async { peer.send(message).await.and(peer.close().await) };
    let _ = timeout(LAST_WORDS_TIMEOUT, last_words).await;
}

pub async fn close_with_reason(peer: &Peer, why: &str) {
    close_with(peer, &reason::encode(why)).await;
}

/// The other end's address on the first rail that has connected.
pub fn address_of(peer: &Peer) -> SocketAddr {
    let connected = peer.rails().into_iter().filter(|rail| rail.local_addr().is_some());
    connected.filter_map(|rail| rail.peer_addr()).next().expect("a peer has had a rail")
}

/// What each rail did. It is empty for a run on one connection.
#[derive(Default, Serialize)]
pub struct RailsReport(Vec<Rail>);

#[derive(Serialize)]
struct Rail {
    peer: Option<SocketAddr>,
    device: Option<String>,
    path: Option<String>,
    up: bool,
    bytes: u64,
    failures: u64,
    last_error: Option<String>,
}

impl RailsReport {
    /// The counts are those since the snapshot `before`.
    pub fn new(peer: &Peer, before: &[RailStatus]) -> Self {
        let describe = |(index, rail): (usize, RailStatus)| {
            let before = before.get(index).cloned().unwrap_or_default();
            Rail {
                peer: rail.peer_addr(),
                device: rail.device().map(|device| device.name().to_owned()),
                path: rail.data_path().map(|path| path.to_string()),
                up: rail.is_up(),
                bytes: rail.bytes() - before.bytes(),
                failures: rail.failures() - before.failures(),
                last_error: rail.last_error().map(ToString::to_string),
            }
        };
        Self(peer.rails().into_iter().enumerate().map(describe).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Each rail starts a new line.
impl fmt::Display for RailsReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, Rail { peer, device, path, up, bytes, failures, last_error }) in
            self.0.iter().enumerate()
        {
            write!(f, "\nrail {index}")?;
            peer.iter().try_for_each(|peer| write!(f, " to {peer}"))?;
            device.iter().try_for_each(|device| write!(f, " on {}", escape(device)))?;
            path.iter().try_for_each(|path| write!(f, " by {path}"))?;
            write!(
                f,
                ": {}, {bytes} bytes, failures: {failures}",
                if *up { "up" } else { "down" }
            )?;
            last_error.iter().try_for_each(|error| write!(f, ", last error: {}", escape(error)))?;
        }
        Ok(())
    }
}
