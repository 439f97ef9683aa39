//! The validated configuration, whether it came from flags or from a file.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::net::SocketAddr;

use rdma_async::vnic::{ExtendedLid, Peers, PortConfig};
use rdma_async::{Gid, Mtu};

use super::values::{Host, PeerAddress};

/// The switch of a port that names none.
pub const DEFAULT_SWITCH: u16 = 1;

/// A value, and where the user wrote it.
#[derive(Debug)]
pub struct Located<T> {
    pub value: T,
    pub place: String,
}

impl<T> Located<T> {
    pub fn error_at(&self, problem: impl Display) -> String {
        format!("{}: {problem}", self.place)
    }
}

#[derive(Debug)]
pub struct Plan {
    pub listen: Located<SocketAddr>,
    /// The interface that addresses have named. The carrier uses only one.
    pub zone: Option<u32>,
    pub device: Option<Located<String>>,
    pub path_mtu: Option<Mtu>,
    pub manager: Option<Gid>,
    pub peers: Peers,
    /// Each port's interface name and configuration.
    pub ports: Vec<(Located<String>, PortConfig)>,
    lids: BTreeSet<ExtendedLid>,
}

impl Plan {
    pub fn new(Located { value: Host { socket, zone }, place }: Located<Host>) -> Self {
        let listen = Located { value: socket, place };
        let (device, path_mtu, manager, peers, ports, lids) = Default::default();
        Self { listen, zone, device, path_mtu, manager, peers, ports, lids }
    }

    pub fn has_peer(&self, lid: ExtendedLid) -> bool {
        self.lids.contains(&lid)
    }

    pub fn add_peer(&mut self, lid: ExtendedLid, peer: PeerAddress) -> Result<(), String> {
        let PeerAddress { address, zone } = peer;
        if zone.is_some_and(|zone| *self.zone.get_or_insert(zone) != zone) {
            return Err("the addresses name two interfaces, and a carrier uses only one".into());
        }
        let own = self.listen.value.ip();
        let ip = address.gid().filter(|_| address.lid().is_none()).map(Gid::to_ip);
        if let Some(ip) = ip.filter(|ip| ip.is_ipv4() != own.is_ipv4()) {
            return Err(format!("{ip} cannot be reached from {own}; use one IP version"));
        }
        if !self.lids.insert(lid) {
            return Err(format!("two peers have the LID {lid}"));
        }
        self.peers = std::mem::take(&mut self.peers).peer(lid, address);
        Ok(())
    }
}
