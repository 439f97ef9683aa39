//! One resolution: find the next hop, then have the kernel ask it for its MAC address.

use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::num::NonZeroU32;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;

use socket2::{Domain, Socket, Type};

use super::netlink::Netlink;
use super::tables::{Interface, Neighbour, Route, Tables};
use super::{NextHop, derived};
use crate::address::{Gid, LinkLayer, Mac};
use crate::description::{GidEntry, GidKind, Port};
use crate::error::{Error, ErrorKind, Result};
use crate::host;
use crate::sync::lock;

/// The UDP port to which probes go: the discard service (RFC 863).
const PROBE_PORT: u16 = 9;

/// A resolution in progress. Its descriptor becomes readable when the kernel's neighbour table
/// changes. The [module's documentation](super) has an example.
///
/// No method waits for the network. However, [`start`](Self::start) and [`advance`](Self::advance)
/// may block on the kernel's network configuration lock, which a driver can hold for a long time.
#[doc(alias = "ibv_resolve_eth_l2_from_gid")]
#[derive(Debug)]
pub struct Resolution {
    changes: Netlink,
    /// The lock keeps concurrent calls from reading each other's netlink replies.
    tables: Mutex<Tables>,
    source: IpAddr,
    destination: Gid,
    target: Target,
}

#[derive(Debug)]
enum Target {
    Known(NextHop),
    Neighbour { link: Interface, gateway: Option<IpAddr> },
}

impl Resolution {
    /// Finds the route from the GID at `gid_index` of `port` to `destination`. Nothing is sent.
    ///
    /// If the source is a RoCE v1 GID, or `legacy` is set, a destination in `fe80::/64` is read as
    /// a legacy GID, which contains its MAC address and VLAN.
    ///
    /// # Errors
    ///
    /// - [`Unsupported`](ErrorKind::Unsupported) if the port or the outgoing interface is not
    ///   Ethernet.
    /// - [`AddressUnavailable`](ErrorKind::AddressUnavailable) if the port has no GID at
    ///   `gid_index`.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if `destination` is unspecified, or is of
    ///   another IP version than the source.
    /// - [`Unreachable`](ErrorKind::Unreachable) if there is no route.
    pub fn start(port: &Port, gid_index: u32, destination: Gid, legacy: bool) -> Result<Self> {
        let source = source(port, gid_index)?;
        if destination.to_ip().is_unspecified() {
            return Err(Error::invalid(format!("{} is nobody's address", destination.to_ip())));
        }
        let failed = |error| Error::os("open a netlink socket", error);
        let changes = Netlink::open(libc::RTMGRP_NEIGH as u32).map_err(failed)?;
        let tables = Tables::open().map_err(failed)?;
        let target = target(&tables, source, destination, legacy)?;
        Ok(Self { changes, tables: tables.into(), source: source.gid.to_ip(), destination, target })
    }

    /// Returns the next hop if the kernel knows its MAC address. Otherwise this returns `None`,
    /// after making sure that the kernel is resolving it: if necessary, it sends an empty datagram
    /// to the next hop's UDP port 9.
    ///
    /// # Errors
    ///
    /// Fails if the neighbour table cannot be read, or the datagram cannot be sent.
    pub fn advance(&self) -> Result<Option<NextHop>> {
        let (link, gateway) = match &self.target {
            Target::Known(hop) => return Ok(Some(hop.clone())),
            Target::Neighbour { link, gateway } => (link, *gateway),
        };
        let (tables, address) = (lock(&self.tables), gateway.unwrap_or(self.destination.to_ip()));
        let look = || {
            self.changes.discard()?;
            match tables.neighbour(link.index, address)? {
                // Look again after probing. On an interface without ARP the probe creates the entry
                // at once, and the kernel sends no notification of that.
                Neighbour::Unknown => probe(self.source, link.index, address)
                    .and_then(|()| tables.neighbour(link.index, address)),
                neighbour => Ok(neighbour),
            }
        };
        match look() {
            Ok(Neighbour::Known(mac)) => {
                Ok(Some(NextHop { gateway: gateway.map(Gid::from), ..hop(link, mac) }))
            }
            Ok(_) => Ok(None),
            Err(error) => {
                Err(Error::os(format_args!("look for {address} on {:?}", link.name), error))
            }
        }
    }

    /// The error to report when giving up. Its kind is [`TimedOut`](ErrorKind::TimedOut), and its
    /// text names the neighbour that did not answer.
    pub fn unanswered(&self) -> Error {
        let destination = self.destination.to_ip();
        let mut message = match &self.target {
            Target::Known(_) => format!("{destination} was not resolved in time"),
            Target::Neighbour { link, gateway } => {
                let silent = gateway.map_or(destination.to_string(), |gateway| {
                    format!("{gateway}, the gateway to {destination},")
                });
                format!("{silent} does not answer on {:?}; check that it is up", link.name)
            }
        };
        if let Some((mac, vlan_id)) = derived::embedded(self.destination) {
            let vlan = vlan_id.map(|id| format!(" on VLAN {id}")).unwrap_or_default();
            message += &format!(" (asked for as a legacy GID, it would stand for {mac}{vlan})");
        }
        Error::new(ErrorKind::TimedOut, message)
    }
}

impl AsFd for Resolution {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.changes.as_fd()
    }
}

crate::source::impl_source!(Resolution);

fn source(port: &Port, gid_index: u32) -> Result<GidEntry> {
    let number = port.number;
    if port.link_layer != LinkLayer::Ethernet {
        let message = format!(
            "the link layer of port {number} is {}, which has no MAC addresses; InfiniBand peers \
             are addressed by LID",
            port.link_layer
        );
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    port.gids.iter().find(|entry| entry.index == gid_index).copied().ok_or_else(|| {
        let message = format!("port {number} has no GID at {gid_index}; see `rdmactl devices`");
        Error::new(ErrorKind::AddressUnavailable, message)
    })
}

fn target(tables: &Tables, source: GidEntry, destination: Gid, legacy: bool) -> Result<Target> {
    let link = source.interface_index.map(|index| ethernet(tables, index)).transpose()?;
    // Only a legacy GID contains a MAC address. In other link-local addresses, such as fe80::1, the
    // same bytes mean nothing.
    let is_legacy = legacy || source.kind == GidKind::ROCE_V1;
    let embedded = derived::embedded(destination).filter(|_| is_legacy);
    if let Some((mac, vlan_id)) = embedded.or(derived::group(destination).map(|mac| (mac, None))) {
        let source_vlan_id = match &link {
            Some(link) => link.vlan_id,
            None => derived::embedded(source.gid).and_then(|(_, vlan_id)| vlan_id),
        };
        let (vlan_id, interface) = (vlan_id.or(source_vlan_id), link.map(|link| link.name));
        return Ok(Target::Known(NextHop { mac, vlan_id, interface, gateway: None }));
    }

    let (from, to) = (source.gid.to_ip(), destination.to_ip());
    if from.is_ipv4() != to.is_ipv4() {
        return Err(Error::invalid(format!(
            "{to} cannot be reached from {from}; choose a source GID of the same IP version"
        )));
    }
    let no_route = |detail: &str| {
        Error::new(ErrorKind::Unreachable, format!("no route to {to} from {from}{detail}"))
    };
    let link = link.ok_or_else(|| no_route(", which belongs to no network interface"))?;
    if let Some(mac) = own_mac(tables, &link, to)? {
        return Ok(Target::Known(hop(&link, mac)));
    }
    // If the source address is on loopback, the route may leave through any interface.
    let interface = (!link.is_loopback).then_some(link.index);
    let route = tables.route(from, to, interface);
    match route.map_err(|error| Error::os(format_args!("look up the route to {to}"), error))? {
        None => Err(no_route(&format!(" on {:?}; check the address and `ip route`", link.name))),
        Some(Route::Local) => Ok(Target::Known(hop(&link, link.mac.unwrap_or_default()))),
        Some(Route::Broadcast) => Ok(Target::Known(hop(&link, Mac::BROADCAST))),
        Some(Route::Out { interface, gateway }) => {
            Ok(Target::Neighbour { link: ethernet(tables, interface)?, gateway })
        }
    }
}

fn hop(link: &Interface, mac: Mac) -> NextHop {
    NextHop { mac, vlan_id: link.vlan_id, interface: Some(link.name.clone()), gateway: None }
}

fn ethernet(tables: &Tables, index: u32) -> Result<Interface> {
    match tables.link(index) {
        Ok(link) if link.mac.is_some() => Ok(link),
        Ok(Interface { name, .. }) => Err(Error::new(
            ErrorKind::Unsupported,
            format!("{name:?} is not an Ethernet interface, so it has no MAC addresses"),
        )),
        Err(error) => Err(Error::os(format_args!("look up network interface {index}"), error)),
    }
}

/// If `address` is this host's, the MAC address of the interface that has it.
fn own_mac(tables: &Tables, source: &Interface, address: IpAddr) -> Result<Option<Mac>> {
    let interfaces = host::interfaces()?;
    let owners = interfaces.iter().filter(|interface| interface.ip() == address);
    // A link-local address counts only on the source's own interface, since other links may use it
    // too.
    let owner = owners
        .filter(|owner| owner.index == Some(source.index) || !owner.is_link_local())
        .filter_map(|owner| owner.index)
        .min_by_key(|&index| index != source.index);
    Ok(owner.and_then(|index| {
        let owner = tables.link(index).ok().filter(|link| !link.is_loopback);
        owner.and_then(|link| link.mac).or(source.mac)
    }))
}

/// Makes the kernel resolve a neighbour. Without privileges, the only way is to send it a packet.
fn probe(source: IpAddr, interface: u32, neighbour: IpAddr) -> io::Result<()> {
    let on_link = |ip, port| match ip {
        IpAddr::V4(_) => SocketAddr::new(ip, port),
        IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, interface).into(),
    };
    let target = on_link(neighbour, PROBE_PORT);
    let socket = Socket::new(Domain::for_address(target), Type::DGRAM.nonblocking(), None)?;
    // Despite its name, this option also works on an IPv6 socket.
    socket.bind_device_by_index_v4(NonZeroU32::new(interface))?;
    if source.is_ipv4() == neighbour.is_ipv4() {
        socket.bind(&on_link(source, 0).into())?;
    }
    socket.send_to_with_flags(&[], &target.into(), libc::MSG_DONTROUTE).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::{Lid, Mtu};
    use crate::description::PortState;

    /// Resolves from a port whose one GID belongs to no interface.
    fn resolve(link_layer: LinkLayer, kind: GidKind, from: &str, to: &str) -> Result<NextHop> {
        let gids = vec![GidEntry { index: 3, gid: from.parse()?, kind, interface_index: None }];
        let (state, mtu, lid) = (PortState::ACTIVE, Mtu::MAX, Lid::new(0));
        let port = Port { number: 1, state, link_layer, mtu, lid, gids };
        Ok(Resolution::start(&port, 3, to.parse()?, false)?.advance()?.unwrap())
    }

    #[test]
    fn an_infiniband_port_is_refused_by_name() {
        let error = resolve(LinkLayer::InfiniBand, GidKind::INFINIBAND, "fe80::1", "fe80::2");
        let error = error.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("infiniband"), "{error}");
    }

    #[test]
    fn only_a_roce_v1_source_reads_the_mac_out_of_a_link_local_gid() {
        let on_vlan_7 = "fe80::202:c900:70a:1b2c";
        let from = |kind, to| {
            let hop = resolve(LinkLayer::Ethernet, kind, on_vlan_7, to);
            hop.map(|hop| (hop.mac().to_string(), hop.vlan_id())).map_err(|error| error.kind())
        };
        let (v1, peer) = (GidKind::ROCE_V1, "fe80::211:2200:6433:4455");
        assert_eq!(from(v1, peer), Ok(("00:11:22:33:44:55".into(), Some(100))));
        assert_eq!(from(v1, "ff02::1"), Ok(("33:33:00:00:00:01".into(), Some(7))));
        assert_eq!(from(GidKind::ROCE_V2, peer), Err(ErrorKind::Unreachable));
    }
}
