//! `rdmactl resolve`

use std::fmt;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use rdma_async::{Device, Error, ErrorKind, Gid, GidEntry, GidKind, Port, Resolver, Result};
use serde::Serialize;

use crate::Outcome;
use crate::output::Format;
use crate::values::address::{self, ZonedIp};
use crate::values::time;

#[derive(clap::Args)]
pub struct Arguments {
    /// A GID, an address or a host. A link-local one can name its interface: fe80::1%eth0
    #[arg(value_name = "GID-OR-IP", value_parser = address::zoned_ip)]
    destination: ZonedIp,
    /// The source: a GID that `rdmactl devices` lists [default: the one that the route prefers]
    #[arg(long, value_name = "GID-OR-IP", value_parser = address::zoned_ip)]
    from: Option<ZonedIp>,
    /// The device that has the source [default: the first, adapters before the embedded one]
    #[arg(short, long, value_name = "NAME")]
    device: Option<String>,
    /// Read the MAC address and VLAN out of a link-local GID, as RoCE v1 does
    #[arg(long)]
    legacy: bool,
    /// How long to wait for the neighbour; a bare number is seconds
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = time::timeout)]
    timeout: Duration,
    #[command(flatten)]
    format: Format,
}

pub async fn run(arguments: &Arguments) -> Outcome {
    let (port, source) = source(arguments)?;
    let resolver = Resolver::new().timeout(arguments.timeout).legacy_gids(arguments.legacy);
    let destination = Gid::from(arguments.destination.ip);
    let hop = resolver.resolve(&port, source.index(), destination).await?;
    arguments.format.print(&Report {
        destination: destination.to_ip(),
        source: source.gid().to_ip(),
        gateway: hop.gateway().map(Gid::to_ip),
        mac: hop.mac().to_string(),
        vlan_id: hop.vlan_id(),
        tagged: hop.is_tagged(),
        interface: hop.interface().map(str::to_owned),
    })
}

/// Chooses the GID to resolve from, and returns it with its port.
fn source(arguments: &Arguments) -> Result<(Port, GidEntry)> {
    let Arguments { destination, from, device, .. } = arguments;
    let devices = match device {
        Some(name) => vec![Device::open(name)?],
        None => Device::list(),
    };
    let to = destination.ip.to_canonical();
    let interface = destination.zone.or(from.and_then(|from| from.zone));
    let wanted = match from {
        Some(from) => Some(Gid::from(from.ip)),
        None if interface.is_some() => None,
        None => match preferred_source(to) {
            Ok(source) => Some(source.into()),
            // Multicast and link-local destinations need no route, only an interface.
            Err(_) if to.is_multicast() || is_link_local(to) => None,
            Err(error) => {
                let message = format!("no route to {to} ({error}); check it and `ip route`");
                return Err(Error::new(ErrorKind::Unreachable, message));
            }
        },
    };
    let suits = |entry: &GidEntry| {
        let own = entry.gid().to_ip();
        let could_serve = own.is_ipv4() == to.is_ipv4() && !own.is_loopback();
        wanted.map_or(could_serve, |gid| gid == entry.gid())
            && interface.is_none_or(|index| entry.interface_index() == Some(index))
    };
    let mut found = Vec::new();
    for device in devices {
        for port in device.ports()? {
            found.extend(port.gids().iter().filter(|e| suits(e)).map(|&e| (port.clone(), e)));
        }
    }
    found.sort_by_key(|(_, entry)| {
        let other_scope = is_link_local(entry.gid().to_ip()) != is_link_local(to);
        (entry.interface_index().is_none(), other_scope, entry.kind() != GidKind::ROCE_V2)
    });
    let Some((_, best)) = found.first() else {
        let wanted = wanted.map_or(format!("a GID to reach {to} from"), |gid| format!("GID {gid}"));
        let message = format!("no port has {wanted}; see `rdmactl devices`");
        return Err(Error::new(ErrorKind::AddressUnavailable, message));
    };
    let mut interfaces = found.iter().filter_map(|(_, entry)| entry.interface_index());
    if interfaces.any(|index| Some(index) != best.interface_index()) {
        let message = format!("several interfaces could lead to {to}; name one: {to}%INTERFACE");
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    Ok(found.swap_remove(0))
}

/// The source address that the kernel would use. Connecting a datagram socket looks up the route,
/// and sends nothing.
fn preferred_source(destination: IpAddr) -> std::io::Result<IpAddr> {
    let socket = UdpSocket::bind(if destination.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
    socket.set_broadcast(true)?;
    socket.connect(SocketAddr::new(destination, 9))?;
    Ok(socket.local_addr()?.ip())
}

fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

#[derive(Serialize)]
struct Report {
    destination: IpAddr,
    source: IpAddr,
    gateway: Option<IpAddr>,
    mac: String,
    vlan_id: Option<u16>,
    tagged: bool,
    interface: Option<String>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} from {}", self.destination, self.source)?;
        self.gateway.map_or(Ok(()), |gateway| write!(f, " via {gateway}"))?;
        write!(f, ": {}, ", self.mac)?;
        match self.vlan_id {
            Some(id) => write!(f, "VLAN {id}")?,
            None => f.write_str("untagged")?,
        }
        self.interface.as_ref().map_or(Ok(()), |name| write!(f, ", on {}", name.escape_debug()))
    }
}
