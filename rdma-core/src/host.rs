//! Questions for the host's network stack. None of them sends a packet.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::fd::AsRawFd;

use rustix::rand::{GetRandomFlags, getrandom};
use socket2::{Domain, Socket, Type};

use crate::error::{Error, Result};

/// Nearly every path carries packets of this size.
const MIN_IPV6_MTU: usize = 1280;

pub(crate) fn interfaces() -> Result<Vec<if_addrs::Interface>> {
    if_addrs::get_if_addrs().map_err(|error| Error::os("list the network interfaces", error))
}

/// `address`, with an IPv4-mapped address turned into the IPv4 one.
pub(crate) fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip if ip.is_ipv4() => SocketAddr::new(ip, address.port()),
        _ => address,
    }
}

/// The kernel's route to a peer.
pub(crate) struct RouteProbe {
    socket: Socket,
    pub local: SocketAddr,
    /// The peer, with the wildcard address turned into loopback as TCP does.
    pub peer: SocketAddr,
}

impl RouteProbe {
    /// The route from `source`, one of this host's addresses. Without one the kernel chooses.
    pub fn with_source(source: Option<IpAddr>, peer: SocketAddr) -> Result<Self> {
        if let SocketAddr::V6(peer) = peer
            && peer.ip().is_unicast_link_local()
            && peer.scope_id() == 0
        {
            let (ip, port) = (peer.ip(), peer.port());
            return Err(Error::invalid(format!(
                "{ip} is a link-local address, which needs its interface: write [{ip}%eth0]:{port}"
            )));
        }
        let probe = || {
            let socket = Socket::new(Domain::for_address(peer), Type::DGRAM, None)?;
            match (source, peer) {
                // A link-local source is on the interface through which the peer is reached.
                (Some(IpAddr::V6(ip)), SocketAddr::V6(peer)) => {
                    socket.bind(&SocketAddrV6::new(ip, 0, 0, peer.scope_id()).into())?;
                }
                (Some(ip), _) => socket.bind(&SocketAddr::new(ip, 0).into())?,
                (None, _) => {}
            }
            socket.connect(&peer.into())?;
            let socket = std::net::UdpSocket::from(socket);
            let (local, peer) = (socket.local_addr()?, socket.peer_addr()?);
            Ok(Self { socket: socket.into(), local, peer })
        };
        probe().map_err(|error: std::io::Error| match source {
            Some(source) => Error::os(format_args!("reach {peer} from {source}"), error),
            None => Error::os(format_args!("reach {peer}"), error),
        })
    }

    /// The largest IP packet that the route carries. Some sandboxes, such as gVisor, do not say, and
    /// then it is what the source's interface carries.
    pub fn ip_mtu(&self) -> usize {
        let mtu = match self.peer {
            SocketAddr::V4(_) => rustix::net::sockopt::ip_mtu(&self.socket),
            SocketAddr::V6(_) => rustix::net::sockopt::ipv6_mtu(&self.socket),
        };
        let of_interface = || {
            let mut interfaces = interfaces().ok()?.into_iter();
            interface_mtu(&interfaces.find(|it| it.ip() == self.local.ip())?.name).ok()
        };
        mtu.map(|mtu| mtu as usize).ok().or_else(of_interface).unwrap_or(MIN_IPV6_MTU)
    }
}

/// Whether `address` is this host's. For such a one the kernel's route starts where it ends.
pub(crate) fn is_own(address: SocketAddr) -> bool {
    let starts_there = |route: RouteProbe| route.local.ip() == address.ip();
    address.ip().is_loopback() || RouteProbe::with_source(None, address).is_ok_and(starts_there)
}

/// A number that a peer cannot guess.
pub(crate) fn random() -> Result<u64> {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::empty())
        .map_err(|error| Error::os("draw a random number", error))?;
    Ok(u64::from_ne_bytes(bytes))
}

/// The MAC address of this namespace's network interface with `index`.
pub(crate) fn interface_mac(index: u32) -> Option<crate::address::Mac> {
    let socket = Socket::new(Domain::UNIX, Type::DGRAM, None).ok()?;
    let name = rustix::net::netdevice::index_to_name(socket, index).ok()?;
    std::fs::read_to_string(format!("/sys/class/net/{name}/address")).ok()?.trim().parse().ok()
}

/// The index of the network interface called `name`.
pub(crate) fn interface_index(name: &str) -> Result<u32> {
    Socket::new(Domain::UNIX, Type::DGRAM, None)
        .and_then(|socket| Ok(rustix::net::netdevice::name_to_index(socket, name)?))
        .map_err(|error| Error::os(format_args!("find the network interface {name:?}"), error))
}

#[allow(unsafe_code)]
pub(crate) fn interface_mtu(interface: &str) -> std::io::Result<usize> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    // SAFETY: all zeros is a valid request. Its name stays terminated, and after success the
    // kernel has put the MTU in its union.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        let name = request.ifr_name.iter_mut().take(libc::IFNAMSIZ - 1);
        name.zip(interface.bytes()).for_each(|(place, byte)| *place = byte as libc::c_char);
        if libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &mut request) < 0 {
            return Err(std::io::Error::last_os_error());
        }
        Ok(request.ifr_ifru.ifru_mtu as usize)
    }
}
