//! The embedded device: one port, whose GIDs are the host's IP addresses.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::LazyLock;

use super::engine::EMBEDDED_GUID_PREFIX;
use crate::provider::MAX_SEGMENTS;
use crate::wire::{icrc, roce};
use crate::{
    Error, ErrorKind, GidEntry, GidKind, Guid, Lid, Limits, LinkLayer, Mtu, Port, PortState,
    Result, host,
};

/// New in each process, since peers reject a GUID and queue pair number that they have seen.
pub(super) static GUID: LazyLock<Guid> = LazyLock::new(|| {
    Guid::new(u64::from(EMBEDDED_GUID_PREFIX) << 32 | RandomState::new().hash_one(()) >> 32)
});

pub(crate) struct Device;

impl Device {
    pub fn guid(&self) -> Guid {
        *GUID
    }

    pub fn limits(&self) -> Limits {
        Limits { queue_capacity: 1 << 20, queue_depth: (1 << 15) - 1, segments: MAX_SEGMENTS }
    }

    pub fn ports(&self) -> Result<Vec<Port>> {
        let entry = |(index, interface): (u32, if_addrs::Interface)| GidEntry {
            index,
            gid: interface.ip().into(),
            kind: GidKind::ROCE_V2,
            interface_index: interface.index,
        };
        let gids: Vec<_> = (0..).zip(host::interfaces()?).map(entry).collect();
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

/// The largest path MTU whose packets to `address` fit in `ip_mtu`.
pub(super) fn path_mtu(ip_mtu: usize, address: IpAddr) -> Result<Mtu> {
    Mtu::at_most(ip_mtu.saturating_sub(icrc::header_len(address) + roce::MAX_OVERHEAD)).ok_or_else(
        || {
            let message =
                format!("the MTU for {address} is {ip_mtu}, too small for RoCE; raise it");
            Error::new(ErrorKind::Unsupported, message)
        },
    )
}
