//! How much fits on the way to one peer.

use std::net::SocketAddr;

use super::DatagramPair;
use crate::address::{DatagramAddress, LinkLayer, Mtu};
use crate::host::RouteProbe;
use crate::wire::roce::{ROCE_PORT, path_mtu};

impl DatagramPair {
    /// The longest datagram that is known to reach `address`: the [MTU](Self::mtu), or less if the
    /// address's path or the kernel's route says so. Nothing is sent.
    pub fn mtu_towards(&self, address: &DatagramAddress) -> Mtu {
        let route = || {
            let ip = address.gid.to_ip();
            let (own, peer) = (self.address().gid.to_ip(), SocketAddr::new(ip, ROCE_PORT));
            let source = Some(own).filter(|own| !own.is_loopback());
            let ip_mtu = RouteProbe::with_source(source, peer).ok()?.ip_mtu();
            Some(path_mtu(ip_mtu, ip).unwrap_or(Mtu::MIN))
        };
        let route = (address.link_layer == LinkLayer::Ethernet).then(route).flatten();
        route.into_iter().chain(address.path.mtu).fold(self.mtu(), Mtu::min)
    }
}
