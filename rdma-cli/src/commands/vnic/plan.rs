//! What to run, whether flags or a file said so.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::net::SocketAddr;

use rdma_async::vnic::{ExtendedLid, Peers, PortConfig};
use rdma_async::{DatagramAddress, Gid, Mtu};

/// The switch of a port that names none.
pub const DEFAULT_SWITCH: u16 = 1;

/// A value, and where the user wrote it.
#[derive(Debug)]
pub struct Given<T> {
    pub value: T,
    pub place: String,
}

impl<T> Given<T> {
    pub fn blame(&self, problem: impl Display) -> String {
        format!("{}: {problem}", self.place)
    }
}

#[derive(Debug)]
pub struct Plan {
    pub listen: Given<SocketAddr>,
    pub device: Option<Given<String>>,
    pub path_mtu: Option<Mtu>,
    pub manager: Option<Gid>,
    pub peers: Peers,
    /// Each with the name of its interface.
    pub ports: Vec<(Given<String>, PortConfig)>,
    lids: BTreeSet<ExtendedLid>,
}

impl Plan {
    pub fn new(listen: Given<SocketAddr>) -> Self {
        let (device, path_mtu, manager, peers, ports, lids) = Default::default();
        Self { listen, device, path_mtu, manager, peers, ports, lids }
    }

    pub fn has_peer(&self, lid: ExtendedLid) -> bool {
        self.lids.contains(&lid)
    }

    pub fn add_peer(&mut self, lid: ExtendedLid, address: DatagramAddress) -> Result<(), String> {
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
