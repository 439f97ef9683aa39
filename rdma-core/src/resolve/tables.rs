//! Looks up single entries in the kernel's tables of links, routes and neighbours (rtnetlink(7)).

use std::io;
use std::net::IpAddr;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::netlink::{Netlink, attribute};
use crate::address::Mac;

const IFLA_VLAN_ID: u16 = 1;
const RTA_VIA: u16 = 18;
/// Asks for the matching entry of the routing table. Without this flag, IPv4 assumes that an
/// address with no route is on the link.
const RTM_F_FIB_MATCH: u32 = 0x2000;

/// `ifinfomsg`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct LinkHeader {
    family: u16,
    hardware: u16,
    index: u32,
    flags: u32,
    change: u32,
}

/// `rtmsg`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RouteHeader {
    family: u8,
    destination_len: u8,
    source_len: u8,
    unused: [u8; 4],
    kind: u8,
    flags: u32,
}

/// `ndmsg`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct NeighbourHeader {
    family: u8,
    unused: [u8; 3],
    index: u32,
    state: u16,
    flags: u8,
    kind: u8,
}

#[derive(Debug)]
pub(super) struct Interface {
    pub index: u32,
    pub name: String,
    /// `None` unless the interface carries Ethernet frames.
    pub mac: Option<Mac>,
    pub vlan_id: Option<u16>,
    pub is_loopback: bool,
}

pub(super) enum Route {
    Local,
    Broadcast,
    Out { interface: u32, gateway: Option<IpAddr> },
}

pub(super) enum Neighbour {
    Known(Mac),
    /// The kernel is resolving the address.
    Incomplete,
    Unknown,
}

#[derive(Debug)]
pub(super) struct Tables(Netlink);

impl Tables {
    pub fn open() -> io::Result<Self> {
        Netlink::open(0).map(Self)
    }

    pub fn link(&self, index: u32) -> io::Result<Interface> {
        let request = LinkHeader { index, ..LinkHeader::default() };
        let (header, attributes) = self.0.get(libc::RTM_GETLINK, &request, &[])?;
        let name = attribute(&attributes, libc::IFLA_IFNAME).unwrap_or_default();
        let is_loopback = header.hardware == libc::ARPHRD_LOOPBACK;
        let vlan_id = attribute(&attributes, libc::IFLA_LINKINFO)
            .filter(|info| attribute(info, libc::IFLA_INFO_KIND) == Some(b"vlan\0"))
            .and_then(|info| attribute(attribute(info, libc::IFLA_INFO_DATA)?, IFLA_VLAN_ID))
            .and_then(|id| u16::read_from_bytes(id).ok());
        Ok(Interface {
            index,
            name: String::from_utf8_lossy(name).trim_end_matches('\0').to_owned(),
            mac: mac(attribute(&attributes, libc::IFLA_ADDRESS))
                .filter(|_| is_loopback || header.hardware == libc::ARPHRD_ETHER),
            vlan_id,
            is_loopback,
        })
    }

    /// The route that a packet would take, which must leave by `interface` if one is given.
    pub fn route(
        &self,
        source: IpAddr,
        destination: IpAddr,
        interface: Option<u32>,
    ) -> io::Result<Option<Route>> {
        let (from, to, index) = (octets(source), octets(destination), interface.unwrap_or(0));
        let ask = |flags| {
            let len = 8 * to.len() as u8;
            let request = RouteHeader {
                family: family(destination),
                destination_len: len,
                source_len: len,
                flags,
                ..RouteHeader::default()
            };
            let keys =
                [(libc::RTA_DST, &*to), (libc::RTA_SRC, &*from), (libc::RTA_OIF, index.as_bytes())];
            self.0.get(libc::RTM_GETROUTE, &request, &keys)
        };
        let (header, attributes) = match ask(RTM_F_FIB_MATCH).and_then(|_| ask(0)) {
            Ok(route) => route,
            // These mean that there is no route, or one of type unreachable, prohibit or blackhole.
            Err(error) => match error.raw_os_error() {
                Some(libc::ENETUNREACH | libc::EHOSTUNREACH | libc::EACCES | libc::EINVAL) => {
                    return Ok(None);
                }
                _ => return Err(error),
            },
        };
        // A gateway of the other IP version is in `RTA_VIA`, after two bytes that give its family.
        let gateway = attribute(&attributes, libc::RTA_GATEWAY)
            .or_else(|| attribute(&attributes, RTA_VIA)?.get(2..))
            .and_then(ip);
        // IPv6 treats the requested interface only as a preference, so check the one that it chose.
        let leaves_by = attribute(&attributes, libc::RTA_OIF)
            .and_then(|index| u32::read_from_bytes(index).ok())
            .filter(|&index| interface.is_none_or(|wanted| wanted == index));
        Ok(match header.kind {
            libc::RTN_LOCAL | libc::RTN_ANYCAST => Some(Route::Local),
            libc::RTN_BROADCAST => Some(Route::Broadcast),
            libc::RTN_UNICAST => leaves_by.map(|interface| Route::Out { interface, gateway }),
            _ => None,
        })
    }

    pub fn neighbour(&self, index: u32, address: IpAddr) -> io::Result<Neighbour> {
        let request = NeighbourHeader { family: family(address), index, ..Default::default() };
        let key = [(libc::NDA_DST, &*octets(address))];
        match self.0.get(libc::RTM_GETNEIGH, &request, &key) {
            // The kernel includes the MAC address only while the entry is valid for sending.
            Ok((header, attributes)) => Ok(match mac(attribute(&attributes, libc::NDA_LLADDR)) {
                Some(mac) => Neighbour::Known(mac),
                None if header.state == libc::NUD_INCOMPLETE => Neighbour::Incomplete,
                None => Neighbour::Unknown,
            }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Neighbour::Unknown),
            Err(error) => Err(error),
        }
    }
}

fn family(address: IpAddr) -> u8 {
    (if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }) as u8
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

fn ip(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

fn mac(bytes: Option<&[u8]>) -> Option<Mac> {
    bytes?.try_into().ok().map(Mac::new)
}
