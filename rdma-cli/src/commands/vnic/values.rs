//! The values that flags and the configuration file share.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use rdma_async::vnic::{DatagramCarrier, ExtendedLid, PortConfig};
use rdma_async::{DatagramAddress, Gid};

use crate::values::address::{self, Endpoint};
use crate::values::{number, size};

const ROCE_PORT: u16 = 4791;

/// A number from `MIN` to `MAX`, written in decimal, or in hex after `0x`.
#[derive(Clone, Copy)]
pub struct Number<const MIN: u32, const MAX: u32>(pub u32);

pub type SwitchId = Number<0, { PortConfig::MAX_SWITCH_ID as u32 }>;

impl<const MIN: u32, const MAX: u32> FromStr for Number<MIN, MAX> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let value = number(text).and_then(|value| u32::try_from(value).ok());
        (value.filter(|value| (MIN..=MAX).contains(value)).map(Self))
            .ok_or_else(|| format!("write a number from {MIN} to {MAX}, not {text:?}"))
    }
}

/// A size from `MIN` to `MAX` bytes.
#[derive(Clone, Copy)]
pub struct Size<const MIN: u32, const MAX: u32>(pub u32);

pub type EthernetMtu = Size<{ PortConfig::MIN_MTU as u32 }, 65535>;

impl<const MIN: u32, const MAX: u32> FromStr for Size<MIN, MAX> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        size::parse(text, MIN..=MAX).map(Self)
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

/// One host's name, address or GID, and a UDP port. Parsing it blocks to look up a name.
#[derive(Clone, Copy)]
pub struct Host {
    pub socket: SocketAddr,
    /// The interface that was named after a `%`.
    pub zone: Option<u32>,
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // An IPv6 address without brackets is a whole GID here, as it was in the first release.
        let socket = match text.parse::<Gid>() {
            Ok(gid) => SocketAddr::new(gid.to_ip(), ROCE_PORT),
            Err(_) => Endpoint::remote(text, ROCE_PORT)?.look_up()?,
        };
        let ip: IpAddr = socket.ip().to_canonical();
        if ip.is_unspecified() || ip.is_multicast() || socket.port() == 0 {
            return Err(format!("{socket} is not one port of one host; see `rdmactl devices`"));
        }
        let zone = match socket {
            SocketAddr::V6(socket) if socket.scope_id() != 0 => Some(socket.scope_id()),
            _ => None,
        };
        Ok(Self { socket: SocketAddr::new(ip, socket.port()), zone })
    }
}

/// An embedded carrier's [`Host`], or the line that any carrier prints when it starts.
#[derive(Clone, Copy)]
pub struct PeerAddress {
    pub address: DatagramAddress,
    pub zone: Option<u32>,
}

impl FromStr for PeerAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains("qp=") {
            let address = text.parse::<DatagramAddress>().map_err(|error| error.to_string())?;
            return Ok(Self { address, zone: None });
        }
        let Host { socket, zone } = text.parse()?;
        Ok(Self { address: DatagramCarrier::address_at(socket), zone })
    }
}

/// The Ethernet Manager's name, address or GID. Parsing it blocks to look up a name.
#[derive(Clone, Copy)]
pub struct Manager(pub Gid);

impl FromStr for Manager {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        address::ip(text).map(|ip| Self(ip.into()))
    }
}
