//! How a port's link layer decides the way that peers are addressed.

use std::net::IpAddr;

use libc::c_int;
use zerocopy::FromZeros;

use super::abi::*;
use crate::address::{DatagramAddress, Endpoint, Gid, Lid, LinkLayer, Mac, Path};
use crate::description::{GidEntry, GidKind, Port};
use crate::error::{Error, ErrorKind, Result};
use crate::host;

/// The hop limit of routed packets, as for IP.
const DEFAULT_HOP_LIMIT: u8 = 64;

/// A port that gives no link layer falls back on its device's transport.
pub(super) fn link_layer(reported: u8, transport: c_int) -> LinkLayer {
    match (reported, transport) {
        (IBV_LINK_LAYER_INFINIBAND, _) | (0, IBV_TRANSPORT_IB) => LinkLayer::InfiniBand,
        (IBV_LINK_LAYER_ETHERNET, _) | (0, IBV_TRANSPORT_IWARP) => LinkLayer::Ethernet,
        _ => LinkLayer::Unspecified,
    }
}

/// The GID to send from: `wanted`, or else the best that belongs to this network namespace.
pub(super) fn source_gid(port: &Port, wanted: Option<Gid>, peer: Option<Gid>) -> Result<GidEntry> {
    if port.link_layer != LinkLayer::Ethernet {
        return best_gid(port, wanted, peer, |_| true);
    }
    let interfaces = host::interfaces()?;
    best_gid(port, wanted, peer, |entry| is_in_this_namespace(entry, &interfaces))
}

/// Whether `entry` belongs to this network namespace. The kernel's table has the addresses of every
/// namespace, and their interface indices can coincide, so the index alone does not tell.
fn is_in_this_namespace(entry: &GidEntry, interfaces: &[if_addrs::Interface]) -> bool {
    let has_address = |interface: &if_addrs::Interface| {
        interface.ip() == entry.gid.to_ip()
            && entry.interface_index.is_none_or(|index| interface.index == Some(index))
    };
    // A port's default GID is made from its MAC address, and exists even where IPv6 is off.
    let is_default = || match entry.gid.octets() {
        [0xfe, 0x80, .., a, b, c, 0xff, 0xfe, d, e, f] => {
            let mac = Mac::new([a ^ 2, b, c, d, e, f]);
            entry.interface_index.and_then(host::interface_mac) == Some(mac)
        }
        _ => false,
    };
    interfaces.iter().any(has_address) || is_default()
}

/// Picks the default source GID. The first entry will not do: on Ethernet each address is in the
/// table once for each RoCE version, and index 0 is usually a link-local v1 entry that no router
/// passes. If the `peer` is known, it chooses the address family.
fn best_gid(
    port: &Port,
    wanted: Option<Gid>,
    peer: Option<Gid>,
    is_ours: impl Fn(&GidEntry) -> bool,
) -> Result<GidEntry> {
    let drawbacks = |entry: &&GidEntry| {
        let ethernet = port.link_layer == LinkLayer::Ethernet;
        let unlike = peer.is_some_and(|peer| scope(peer) != scope(entry.gid));
        (
            !is_ours(entry),
            ethernet.then_some((unlike, entry.kind != GidKind::ROCE_V2, scope(entry.gid))),
            entry.index,
        )
    };
    // An address handle has one byte for the GID's index, so later entries cannot be used.
    let usable = |entry: &&GidEntry| {
        entry.index < 256 && wanted.map_or_else(|| is_ours(entry), |gid| gid == entry.gid)
    };
    port.gids.iter().filter(usable).min_by_key(drawbacks).copied().ok_or_else(|| {
        let (kind, problem) = match wanted {
            Some(gid) => (ErrorKind::AddressUnavailable, format!("{gid}; see `rdmactl devices`")),
            None if port.gids.is_empty() => (
                ErrorKind::Unsupported,
                "at all; turn RoCE on, and give its network interface an IP address".to_owned(),
            ),
            None => (
                ErrorKind::Unsupported,
                "in this network namespace; give the container one of the adapter's network \
                 interfaces, with an IP address"
                    .to_owned(),
            ),
        };
        Error::new(kind, format!("port {} has no GID {problem}", port.number))
    })
}

/// Whether the address is link-local, and whether it is IPv6.
pub(super) fn scope(gid: Gid) -> (bool, bool) {
    match gid.to_ip() {
        IpAddr::V4(address) => (address.is_link_local(), false),
        IpAddr::V6(address) => (address.is_unicast_link_local(), true),
    }
}

/// What endpoints and datagram addresses have in common.
pub(super) struct Peer {
    lid: Option<Lid>,
    gid: Option<Gid>,
    path: Path,
}

impl From<&Endpoint> for Peer {
    fn from(peer: &Endpoint) -> Self {
        Self { lid: peer.lid(), gid: Some(peer.gid), path: peer.path }
    }
}

impl From<&DatagramAddress> for Peer {
    fn from(peer: &DatagramAddress) -> Self {
        Self { lid: peer.lid(), gid: peer.gid(), path: peer.path }
    }
}

/// Builds the address of `peer`. InfiniBand routes by LID, and adds a global route header only
/// across subnets. On Ethernet every packet has that header.
pub(super) fn address_vector(
    port: u8,
    source: &GidEntry,
    grh_required: bool,
    peer: impl Into<Peer>,
) -> ibv_ah_attr {
    let Peer { lid, gid, path } = peer.into();
    let mut vector = ibv_ah_attr {
        dlid: lid.map_or(0, |lid| path.destination_lid.unwrap_or(lid).get()),
        sl: path.service_level,
        static_rate: path.rate,
        port_num: port,
        ..FromZeros::new_zeroed()
    };
    let Some(gid) = gid else { return vector };
    let other_subnet = source.gid.octets()[..8] != gid.octets()[..8];
    if lid.is_none() || grh_required || other_subnet || path.hop_limit > 1 {
        vector.is_global = 1;
        vector.grh.dgid = gid.octets();
        vector.grh.sgid_index = source.index as u8;
        vector.grh.flow_label = path.flow_label;
        vector.grh.traffic_class = path.traffic_class;
        vector.grh.hop_limit = if path.hop_limit == 0 { DEFAULT_HOP_LIMIT } else { path.hop_limit };
    }
    vector
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::Mtu;
    use crate::description::PortState;

    fn port(link_layer: LinkLayer, gids: &[(&str, GidKind)]) -> Port {
        let entry = |(index, &(gid, kind)): (u32, &(&str, GidKind))| GidEntry {
            index,
            gid: gid.parse().unwrap(),
            kind,
            interface_index: None,
        };
        let gids = (0..).zip(gids).map(entry).collect();
        Port {
            number: 1,
            state: PortState::ACTIVE,
            link_layer,
            mtu: Mtu::MAX,
            lid: Lid::new(3),
            gids,
        }
    }

    fn source_gid(port: &Port, wanted: Option<Gid>, peer: Option<Gid>) -> Result<GidEntry> {
        best_gid(port, wanted, peer, |_| true)
    }

    #[test]
    fn another_namespaces_gid_is_used_only_when_it_is_named() {
        let gids = [("192.0.2.1", GidKind::ROCE_V2), ("fd00::1", GidKind::ROCE_V2)];
        let port = port(LinkLayer::Ethernet, &gids);
        assert_eq!(best_gid(&port, None, None, |entry| entry.index == 1).unwrap().index, 1);
        assert_eq!(best_gid(&port, "192.0.2.1".parse().ok(), None, |_| false).unwrap().index, 0);
        let error = best_gid(&port, None, None, |_| false).unwrap_err();
        assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("namespace"));
    }

    fn peer(gid: &str, link: &str) -> Endpoint {
        format!("rdma1,qp=2,psn=0,gid={gid},lid=7,mtu=4096,reads=1,link={link}").parse().unwrap()
    }

    #[test]
    fn a_silent_port_takes_its_transports_link_layer() {
        assert_eq!(link_layer(2, IBV_TRANSPORT_IB), LinkLayer::Ethernet);
        assert_eq!(link_layer(0, IBV_TRANSPORT_IB), LinkLayer::InfiniBand);
        assert_eq!(link_layer(0, IBV_TRANSPORT_IWARP), LinkLayer::Ethernet);
        assert_eq!(link_layer(0, 4), LinkLayer::Unspecified);
    }

    #[test]
    fn ethernet_goes_by_a_routable_roce_v2_gid() {
        let (v1, v2) = (GidKind::ROCE_V1, GidKind::ROCE_V2);
        let gids = [
            ("fe80::1", v1),
            ("fe80::1", v2),
            ("fd00::1", v2),
            ("192.0.2.1", v1),
            ("192.0.2.1", v2),
        ];
        let port = port(LinkLayer::Ethernet, &gids);
        let source = source_gid(&port, None, None).unwrap();
        assert_eq!(source.index, 4);
        assert_eq!(source_gid(&port, "fe80::1".parse().ok(), None).unwrap().index, 1);
        assert_eq!(source_gid(&port, None, "fd00::9".parse().ok()).unwrap().index, 2);
        assert!(source_gid(&port, "fd00::9".parse().ok(), None).is_err());

        let peer = peer("192.0.2.9", "ethernet");
        let vector = address_vector(1, &source, false, &peer);
        assert_eq!((vector.is_global, vector.dlid), (1, 0));
        assert_eq!((vector.grh.dgid, vector.grh.sgid_index), (peer.gid.octets(), 4));
        assert_eq!(vector.grh.hop_limit, 64);
    }

    #[test]
    fn infiniband_goes_by_lid_and_adds_a_global_header_only_when_needed() {
        let gids = [("fe80::1", GidKind::INFINIBAND), ("fec0::1", GidKind::INFINIBAND)];
        let source = source_gid(&port(LinkLayer::InfiniBand, &gids), None, None).unwrap();
        assert_eq!(source.index, 0);
        let route = |required, peer: Endpoint| {
            let vector = address_vector(1, &source, required, &peer);
            (vector.dlid, vector.sl, vector.is_global)
        };
        let near = peer("fe80::2", "infiniband");
        assert_eq!(route(false, near), (7, 0, 0));
        assert_eq!(route(true, near), (7, 0, 1));
        let by_router = Path::new().destination_lid(Lid::new(9)).service_level(3);
        assert_eq!(route(false, peer("fec0::2", "infiniband").with_path(by_router)), (9, 3, 1));
    }
}
