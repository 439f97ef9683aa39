//! The embedded device: one port, whose GIDs are the host's IP addresses.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::sync::LazyLock;
use std::time::SystemTime;

use super::udp::interface_mtu;
use crate::address::{DatagramAddress, Guid, Lid, LinkLayer, Mtu};
use crate::description::{Capabilities, GidEntry, GidKind, Limits, Port, PortState};
use crate::error::{Error, ErrorKind, Result};
use crate::host;
use crate::options::{DatagramOptions, MAX_SEGMENTS, QueuePairOptions};
use crate::provider::api::Subscribers;
use crate::transport::{EMBEDDED_GUID_PREFIX, Setbacks};
use crate::wire::{icrc, roce};

/// New in each process, since peers reject a GUID and queue pair number that they have seen.
pub(super) static GUID: LazyLock<Guid> = LazyLock::new(|| {
    Guid::new(u64::from(EMBEDDED_GUID_PREFIX) << 32 | RandomState::new().hash_one(()) >> 32)
});

pub(super) static SETBACKS: Setbacks = Setbacks::new(None);

pub(super) static EVENTS: Subscribers = Subscribers::new();

/// The clock that the kernel stamps packets with.
pub(super) fn read_clock() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

pub(crate) struct Device;

impl Device {
    pub(super) fn guid(&self) -> Guid {
        *GUID
    }

    pub(super) fn limits(&self) -> Limits {
        Limits {
            queue_capacity: 1 << 20,
            queue_depth: (1 << 15) - 1,
            segments: MAX_SEGMENTS,
            request_len: crate::buffer::MAX_LEN,
            read_depth: QueuePairOptions::MAX_READS,
        }
    }

    pub(super) fn capabilities(&self) -> Capabilities {
        Capabilities::all() - Capabilities::NATIVE_VNIC
    }

    pub(super) fn clock(&self) -> (u64, u64) {
        (1_000_000, u64::MAX)
    }

    pub(super) fn read_clock(&self) -> Result<u64> {
        Ok(read_clock())
    }

    pub(super) fn datagram_port(
        &self,
        options: &DatagramOptions,
    ) -> Result<(DatagramAddress, Mtu)> {
        check_partition(options.p_key)?;
        let (local, mtu) = source(&options.pair)?;
        Ok((DatagramAddress::roce(local.ip().into(), 0), mtu))
    }

    pub(super) fn setbacks(&self) -> Option<(u64, u64)> {
        Some(SETBACKS.get())
    }

    pub(super) fn drops(&self) -> crate::description::Drops {
        SETBACKS.drops()
    }

    pub(super) fn ports(&self) -> Result<Vec<Port>> {
        let entry = |(index, interface): (u32, if_addrs::Interface)| GidEntry {
            index,
            gid: interface.ip().into(),
            kind: GidKind::ROCE_V2,
            interface_index: interface.index,
        };
        let running = host::interfaces()?.into_iter().filter(if_addrs::Interface::is_oper_up);
        let gids: Vec<_> = (0..).zip(running).map(entry).collect();
        Ok(vec![Port {
            number: 1,
            state: if gids.is_empty() { PortState::DOWN } else { PortState::ACTIVE },
            link_layer: LinkLayer::Ethernet,
            mtu: Mtu::MAX,
            lid: Lid::new(0),
            gids,
        }])
    }
}

pub(super) fn check_port(options: &QueuePairOptions) -> Result<()> {
    match options.port {
        None | Some(1) => Ok(()),
        Some(port) => Err(Error::invalid(format!("soft has only port 1, and no port {port}"))),
    }
}

/// The top bit of a key only tells full from limited membership.
pub(super) fn check_partition(p_key: Option<u16>) -> Result<()> {
    p_key.filter(|key| key | 0x8000 != 0xffff).map_or(Ok(()), |key| {
        Err(Error::invalid(format!("soft is not in partition {key:#06x}; it has only 0xffff")))
    })
}

/// The address, without a port, that `options` choose to send from, and its interface's path MTU.
pub(super) fn source(options: &QueuePairOptions) -> Result<(SocketAddr, Mtu)> {
    check_port(options)?;
    let ip = options.gid.map_or(Ipv4Addr::LOCALHOST.into(), |gid| gid.to_ip());
    let owns = |interface: &if_addrs::Interface| {
        interface.ip() == ip || (interface.is_loopback() && ip.is_loopback())
    };
    let interface = host::interfaces()?.into_iter().find(owns).ok_or_else(|| {
        let message = format!("{ip} is not an address of this host; see `rdmactl devices`");
        Error::new(ErrorKind::AddressUnavailable, message)
    })?;
    let ip_mtu = interface_mtu(&interface.name)
        .map_err(|error| Error::os(format_args!("read the MTU of {}", interface.name), error))?;
    Ok((scoped(ip, 0, interface.index.unwrap_or(0)), path_mtu(ip_mtu, ip)?))
}

/// The address of a peer that is reached from `local`.
pub(super) fn peer_of(local: SocketAddr, ip: IpAddr, udp_port: Option<u16>) -> SocketAddr {
    let interface = if let SocketAddr::V6(local) = local { local.scope_id() } else { 0 };
    scoped(ip, udp_port.unwrap_or(roce::ROCE_PORT), interface)
}

/// A link-local address means nothing without its interface.
fn scoped(ip: IpAddr, port: u16, interface: u32) -> SocketAddr {
    match ip {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => {
            SocketAddrV6::new(ip, port, 0, interface).into()
        }
        _ => SocketAddr::new(ip, port),
    }
}

/// The largest path MTU whose packets to `address` fit in `ip_mtu`.
pub(crate) fn path_mtu(ip_mtu: usize, address: IpAddr) -> Result<Mtu> {
    Mtu::at_most(ip_mtu.saturating_sub(icrc::header_len(address) + roce::MAX_OVERHEAD)).ok_or_else(
        || {
            let message =
                format!("the MTU for {address} is {ip_mtu}, too small for RoCE; raise it");
            Error::new(ErrorKind::Unsupported, message)
        },
    )
}
