//! Addresses and host names, with and without ports.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use rdma_async::Gid;

/// A host and a port. It displays in the form that the library takes.
#[derive(Clone, Debug)]
pub struct Endpoint {
    host: Host,
    port: u16,
    /// What to tell the user if the text could also have meant another endpoint.
    pub remark: Option<String>,
}

#[derive(Clone, Debug)]
enum Host {
    Ip(ZonedIp),
    Name(String),
}

/// An address, and the index of the interface that was named after a `%`.
#[derive(Clone, Copy, Debug)]
pub struct ZonedIp {
    pub ip: IpAddr,
    pub zone: Option<u32>,
}

impl Endpoint {
    /// Reads `HOST` or `HOST:PORT`. The host is a name, or an address with or without brackets.
    pub fn remote(text: &str, default_port: u16) -> Result<Self, String> {
        let text = text.trim();
        if let Some(port) = port_alone(text) {
            return Err(format!("{text} is a port with no host; write HOST:{port}"));
        }
        let (host, typed_port) = split_port(text)?;
        let port = typed_port.map_or(Ok(default_port), parse_port)?;
        let host = parse_host(host)?;
        let remark = match &host {
            Host::Ip(ZonedIp { ip: IpAddr::V4(ip), zone: Some(_) }) => {
                return Err(format!("only an IPv6 address can name an interface; write {ip}"));
            }
            // `:::7471` is how netstat prints a port, but `fd00:::1` is more likely a slip.
            Host::Ip(ZonedIp { ip, .. }) if text.contains(":::") && !ip.is_unspecified() => {
                Some(format!("{text} is taken to mean {host}:{port}"))
            }
            Host::Ip(ZonedIp { ip, .. }) => {
                text.parse::<Ipv6Addr>().ok().filter(|whole| ip != whole).map(|whole| {
                    format!(
                        "{text} is taken to mean [{ip}]:{port}; for the address {whole}, write \
                         [{whole}] or [{whole}]:PORT"
                    )
                })
            }
            Host::Name(name) if is_host_name(name) => None,
            // The C library reads `10.0.1` as 10.0.0.1, and `010.0.0.1` as 8.0.0.1. The first
            // release passed such an address on if it had a port.
            Host::Name(name) => {
                match typed_port.and_then(|_| text.to_socket_addrs().ok()?.next()) {
                    Some(meant) => Some(format!("{text} is taken to mean {meant}")),
                    None => return Err(not_four_numbers(name)),
                }
            }
        };
        Ok(Self { host, port, remark })
    }

    /// Like [`Self::remote`], but `PORT` or `:PORT` alone means every IPv4 address of this host.
    pub fn local(text: &str, default_port: u16) -> Result<Self, String> {
        match port_alone(text.trim()) {
            Some(port) => Self::remote(&format!("0.0.0.0:{port}"), default_port),
            None => Self::remote(text, default_port),
        }
    }

    /// This endpoint as it is reached through one interface. Returns `None` if it names another
    /// interface, or is not an IPv6 address.
    pub fn in_zone(&self, zone: u32) -> Option<Self> {
        let Host::Ip(ZonedIp { ip, zone: own }) = self.host else { return None };
        let host = Host::Ip(ZonedIp { ip, zone: Some(zone) });
        (ip.is_ipv6() && own.is_none_or(|own| own == zone)).then(|| Self { host, ..self.clone() })
    }

    /// Finds the one address to use, which blocks if the host is a name. IPv4 is preferred, so that
    /// names on several flags agree on the IP version.
    pub fn look_up(&self) -> Result<SocketAddr, String> {
        if matches!(&self.host, Host::Name(name) if !is_host_name(name)) {
            return Err(not_four_numbers(&self.host.to_string()));
        }
        let found = (self.to_string().to_socket_addrs())
            .map_err(|error| format!("cannot resolve {}: {error}", self.host))?;
        found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| format!("{} has no address", self.host))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Ip(ZonedIp { ip: IpAddr::V4(ip), .. }) => ip.fmt(f),
            Self::Ip(ZonedIp { ip, zone: None }) => write!(f, "[{ip}]"),
            Self::Ip(ZonedIp { ip, zone: Some(zone) }) => write!(f, "[{ip}%{zone}]"),
        }
    }
}

/// Reads a GID, an address or a host's name, with no port. It blocks to look up a name.
pub fn zoned_ip(text: &str) -> Result<ZonedIp, String> {
    let text = text.trim();
    let not_a_gid = match text.parse::<Gid>() {
        Ok(gid) => return Ok(ZonedIp { ip: gid.to_ip(), zone: None }),
        Err(error) => error.to_string(),
    };
    match parse_host(text) {
        Ok(Host::Ip(ip)) => Ok(ip),
        Ok(host) if is_host_name(text) => {
            Ok(ZonedIp { ip: Endpoint { host, port: 0, remark: None }.look_up()?.ip(), zone: None })
        }
        Err(problem) if text.contains('%') => Err(problem),
        _ if split_port(text).is_ok_and(|(_, port)| port.is_some()) => {
            Err(format!("{text:?} has a port; write only the address"))
        }
        _ => Err(not_a_gid),
    }
}

/// Like [`zoned_ip`], for a flag that cannot name an interface.
pub fn ip(text: &str) -> Result<IpAddr, String> {
    match zoned_ip(text)? {
        ZonedIp { ip, zone: None } => Ok(ip),
        ZonedIp { ip, .. } => Err(format!("no interface can be named here; write {ip}")),
    }
}

/// Whether `text` could be a host's name, and is not a mistyped address such as `10.0.0`.
fn is_host_name(text: &str) -> bool {
    has_only_name_characters(text) && !text.split('.').all(is_digits)
}

fn not_four_numbers(text: &str) -> String {
    format!("{text} is not an address; IPv4 has four numbers, with no leading zeros")
}

fn has_only_name_characters(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

fn is_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

fn port_alone(text: &str) -> Option<&str> {
    Some(text.strip_prefix(':').unwrap_or(text)).filter(|port| !port.is_empty() && is_digits(port))
}

fn parse_port(text: &str) -> Result<u16, String> {
    text.parse().map_err(|_| format!("{text:?} is not a port; give a number from 0 to 65535"))
}

fn split_port(text: &str) -> Result<(&str, Option<&str>), String> {
    if text.starts_with('[') {
        let (host, rest) = text.split_at(text.find(']').ok_or("the closing ] is missing")? + 1);
        return match rest.strip_prefix(':') {
            None if !rest.is_empty() => Err(format!("write a colon between {host} and its port")),
            port => Ok((host, port)),
        };
    }
    let is_ipv6 =
        |host: &str| host.split('%').next().is_some_and(|ip| ip.parse::<Ipv6Addr>().is_ok());
    Ok(match text.rsplit_once(':') {
        Some((host, port)) if !host.contains(':') => (host, Some(port)),
        // `fd00::2:5` is an address in itself. But the first release read it as `[fd00::2]:5`, and
        // scripts may rely on that.
        Some((host, port))
            if is_ipv6(host) && (is_digits(port) && !port.is_empty() || host.contains('%')) =>
        {
            (host, Some(port))
        }
        _ => (text, None),
    })
}

fn parse_host(text: &str) -> Result<Host, String> {
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let (address, zone) = bare.split_once('%').map_or((bare, None), |(ip, zone)| (ip, Some(zone)));
    if let Ok(ip) = address.parse() {
        return Ok(Host::Ip(ZonedIp { ip, zone: zone.map(interface_index).transpose()? }));
    }
    // The C library takes short forms such as `127.1`, so only what it would refuse is refused.
    let is_bad_ipv4 = text.split('.').all(is_digits)
        && (text.split('.').count() > 4 || text.split('.').any(|part| part.parse::<u8>().is_err()));
    if is_bad_ipv4 || !has_only_name_characters(text) {
        return Err(format!(
            "{text:?} is not an address or a host's name; write it like 192.0.2.1, [fd00::1] or \
             node7, and a port after a colon"
        ));
    }
    Ok(Host::Name(text.to_owned()))
}

fn interface_index(zone: &str) -> Result<u32, String> {
    let by_name = |_| -> std::io::Result<u32> {
        let socket = std::os::unix::net::UnixDatagram::unbound()?;
        Ok(rustix::net::netdevice::name_to_index(socket, zone)?)
    };
    (zone.parse().or_else(by_name))
        .map_err(|error| format!("cannot find the interface {zone:?}: {error}; see `ip link`"))
}
