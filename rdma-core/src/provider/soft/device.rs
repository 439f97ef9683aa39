//! The embedded device: one port, whose GIDs are the host's IP addresses.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::sync::LazyLock;

use super::DEVICE_NAME;
use super::link::{DEVICE_STATS, read_clock};
use crate::address::{DatagramAddress, Guid, Lid, LinkLayer, Mtu};
use crate::buffer::MAX_LEN;
use crate::description::{
    Capabilities, Counters, DeviceInfo, GidEntry, GidKind, Limits, Port, PortState, Provider,
};
use crate::error::{Error, ErrorKind, Result};
use crate::host;
use crate::options::{DatagramOptions, MAX_SEGMENTS, QueuePairOptions};
use crate::provider::api;
use crate::wire::extensions::EMBEDDED_GUID_PREFIX;
use crate::wire::roce::{self, path_mtu};

/// Each process has a new GUID, because a peer rejects a GUID and queue pair number that it has
/// seen before.
pub(super) static GUID: LazyLock<Guid> = LazyLock::new(|| {
    Guid::new(u64::from(EMBEDDED_GUID_PREFIX) << 32 | RandomState::new().hash_one(()) >> 32)
});

pub(crate) struct Device;

impl api::Device for Device {
    fn info(&self) -> DeviceInfo {
        DeviceInfo {
            name: DEVICE_NAME.to_owned(),
            provider: Provider::Soft,
            guid: *GUID,
            vendor_id: None,
            limits: Limits {
                queue_capacity: 1 << 20,
                queue_depth: (1 << 15) - 1,
                segments: MAX_SEGMENTS,
                request_len: MAX_LEN,
                read_depth: QueuePairOptions::MAX_READS,
            },
            capabilities: Capabilities::all() - Capabilities::NATIVE_VNIC,
            // The clock counts nanoseconds, which is 1,000,000 kHz, in all 64 bits.
            clock: (1_000_000, u64::MAX),
        }
    }

    fn has_address(&self, _: IpAddr) -> bool {
        true
    }

    fn add_counters(&self, counters: &mut Counters) {
        DEVICE_STATS.report(counters);
    }

    fn ports(&self) -> Result<Vec<Port>> {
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

    fn read_clock(&self) -> Result<u64> {
        Ok(read_clock())
    }

    fn datagram_port(&self, options: &DatagramOptions) -> Result<(DatagramAddress, Mtu)> {
        check_partition(options.p_key)?;
        let (local, mtu) = source(&options.pair)?;
        Ok((DatagramAddress::roce(local.ip().into(), 0), mtu))
    }
}

pub(super) fn check_port(options: &QueuePairOptions) -> Result<()> {
    match options.port {
        None | Some(1) => Ok(()),
        Some(port) => Err(Error::invalid(format!("soft has only port 1, and no port {port}"))),
    }
}

/// Accepts only the default partition. A key's top bit only tells full from limited membership.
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
    let ip_mtu = host::interface_mtu(&interface.name)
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
