//! The values that flags and the configuration file share.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use rdma_async::vnic::{DatagramCarrier, ExtendedLid, PortConfig};
use rdma_async::{DatagramAddress, Gid};

const ROCE_PORT: u16 = 4791;

/// A number from `MIN` to `MAX`, written in decimal, or in hex after `0x`.
#[derive(Clone, Copy)]
pub struct Number<const MIN: u32, const MAX: u32>(pub u32);

pub type SwitchId = Number<0, { PortConfig::MAX_SWITCH_ID as u32 }>;
pub type EthernetMtu = Number<{ PortConfig::MIN_MTU as u32 }, 65535>;

impl<const MIN: u32, const MAX: u32> FromStr for Number<MIN, MAX> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let value =
            lower.strip_prefix("0x").map_or(lower.parse(), |hex| u32::from_str_radix(hex, 16));
        (value.ok().filter(|value| (MIN..=MAX).contains(value)).map(Self))
            .ok_or_else(|| format!("write a number from {MIN} to {MAX}, not {text:?}"))
    }
}

/// A port's LID, or with `GROUP` a multicast group's.
#[derive(Clone, Copy)]
pub struct LidOf<const GROUP: bool>(pub ExtendedLid);

pub type PortLid = LidOf<false>;
pub type GroupLid = LidOf<true>;

impl<const GROUP: bool> FromStr for LidOf<GROUP> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse::<ExtendedLid>().map_err(|error| error.to_string())? {
            lid if GROUP && !lid.is_multicast() => {
                Err(format!("a group's LID is from 0xf00000, not {lid}"))
            }
            lid if !GROUP && !lid.is_unicast() => {
                Err(format!("a port's LID is from 1 to 0xefffff, not {lid}"))
            }
            lid => Ok(Self(lid)),
        }
    }
}

/// One host's address or GID, and a UDP port.
#[derive(Clone, Copy)]
pub struct Host(pub SocketAddr);

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bare = || text.parse().ok().map(|gid: Gid| SocketAddr::new(gid.to_ip(), ROCE_PORT));
        let socket = text.trim().parse().ok().or_else(bare).ok_or_else(|| {
            format!("{text:?} is not an address; write it like 192.0.2.1, 192.0.2.1:4791 or [fd00::1]:4791")
        })?;
        let ip: IpAddr = socket.ip().to_canonical();
        if ip.is_unspecified() || ip.is_multicast() || socket.port() == 0 {
            return Err(format!("{socket} is not one port of one host; see `rdmactl devices`"));
        }
        Ok(Self(SocketAddr::new(ip, socket.port())))
    }
}

/// An embedded carrier's [`Host`], or the line that any carrier prints when it starts.
#[derive(Clone, Copy)]
pub struct PeerAddress(pub DatagramAddress);

impl FromStr for PeerAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains("qp=") {
            return text.parse().map(Self).map_err(|error| error.to_string());
        }
        text.parse().map(|Host(socket)| Self(DatagramCarrier::address_at(socket)))
    }
}
