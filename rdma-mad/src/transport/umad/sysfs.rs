//! Finding umad devices, and reading their ports' attributes.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use rdma_core::{Gid, Guid, Lid, LinkLayer, PortState};

use super::abi;
use crate::error::{Error, ErrorKind, Result};
use crate::transport::LocalPort;

const MEMBERSHIP_BIT: u16 = 0x8000;
/// The bit of a port's capability mask that says that it takes no SMPs from programs.
const IS_SM_DISABLED: u32 = 1 << 10;

#[derive(Clone, Debug)]
pub(super) struct SysfsPort {
    /// The name of its file in `/dev/infiniband`.
    pub node: String,
    device: String,
    number: u8,
    folder: PathBuf,
}

impl SysfsPort {
    /// Picks the best port that matches `device` and `number`: InfiniBand before Ethernet, and
    /// active before inactive. `classes` is `/sys/class`, except in tests.
    pub fn choose(classes: &Path, device: Option<&str>, number: Option<u8>) -> Result<Self> {
        let ports = Self::list(classes);
        if ports.is_empty() {
            return Err(Error::new(
                ErrorKind::NoDevice,
                "no RDMA port has a umad device; run `modprobe ib_umad` if there is an adapter, \
                 or use the ibsim simulator",
            ));
        }
        let version = read(&classes.join("infiniband_mad/abi_version")).unwrap_or_default();
        if version != abi::VERSION {
            let message = format!("the kernel's umad is version {version:?}, not {}", abi::VERSION);
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let fits = |port: &&Self| {
            device.is_none_or(|device| device == port.device)
                && number.is_none_or(|number| number == port.number)
        };
        ports.iter().filter(fits).min_by_key(|port| port.drawbacks()).cloned().ok_or_else(|| {
            let port = number.map_or("port".into(), |number| format!("port {number}"));
            let device = device.map_or("any device".into(), |name| format!("a device {name:?}"));
            let known = ports.iter().map(Self::to_string).collect::<Vec<_>>().join(", ");
            let message = format!("there is no {port} on {device}; the choices are {known}");
            Error::new(ErrorKind::NoDevice, message)
        })
    }

    /// Returns the port to use in place of this one, and another for SMPs if they need their own.
    ///
    /// A multi-plane adapter appears as two devices whose ports have the same GUID. One takes only
    /// SMPs, and the other everything else. Choosing either of them means both.
    pub fn pair(self, classes: &Path) -> (Self, Option<Self>) {
        let guid = |port: &Self| port.gid(0).map(|gid| u128::from_be_bytes(gid.octets()) as u64);
        let Some(own_guid) = guid(&self).filter(|&guid| guid != 0 && !self.is_ethernet()) else {
            return (self, None);
        };
        let is_partner = |other: &Self| {
            other.device != self.device
                && guid(other) == Some(own_guid)
                && other.takes_smps() != self.takes_smps()
        };
        match Self::list(classes).into_iter().filter(is_partner).min_by_key(Self::drawbacks) {
            Some(gsi) if self.takes_smps() => (gsi, Some(self)),
            smi => (self, smi),
        }
    }

    fn takes_smps(&self) -> bool {
        let mask = self.read("cap_mask").unwrap_or_default();
        u32::from_str_radix(mask.trim_start_matches("0x"), 16).unwrap_or(0) & IS_SM_DISABLED == 0
    }

    /// A key by which the most useful port sorts first.
    fn drawbacks(&self) -> (bool, bool, bool) {
        let state = self.describe().map_or(PortState::DOWN, |port| port.state);
        (self.is_ethernet(), state != PortState::ACTIVE, state == PortState::DOWN)
    }

    fn list(classes: &Path) -> Vec<Self> {
        let entries = fs::read_dir(classes.join("infiniband_mad")).into_iter().flatten().flatten();
        let to_port = |entry: fs::DirEntry| {
            let node = entry.file_name().into_string().ok().filter(|n| n.starts_with("umad"))?;
            let device = read(&entry.path().join("ibdev"))?;
            let number = read(&entry.path().join("port"))?.parse().ok()?;
            let folder = classes.join(format!("infiniband/{device}/ports/{number}"));
            Some(Self { node, device, number, folder })
        };
        let mut ports: Vec<_> = entries.filter_map(to_port).collect();
        ports.sort_by(|left, right| left.folder.cmp(&right.folder));
        ports
    }

    pub fn describe(&self) -> Result<LocalPort> {
        // The state reads like "4: ACTIVE".
        let state = self.read("state").and_then(|text| text.split(':').next()?.parse().ok());
        let state = state.ok_or_else(|| self.removed())?;
        let lid = |name| self.read(name).and_then(|text| text.parse::<Lid>().ok());
        let gid = u128::from_be_bytes(self.gid(0).unwrap_or_default().octets());
        Ok(LocalPort {
            device: self.device.clone(),
            number: self.number,
            link_layer: self.link_layer(),
            state: PortState::from_code(state),
            lid: lid("lid").unwrap_or_default(),
            gid_prefix: (gid >> 64) as u64,
            guid: Guid::new(gid as u64),
            sm_lid: lid("sm_lid").unwrap_or_default(),
            sm_service_level: self.read("sm_sl").and_then(|text| text.parse().ok()).unwrap_or(0),
        })
    }

    pub fn removed(&self) -> Error {
        Error::new(ErrorKind::DeviceLost, format!("{self} was removed"))
    }

    pub fn is_ethernet(&self) -> bool {
        self.link_layer() == LinkLayer::Ethernet
    }

    fn link_layer(&self) -> LinkLayer {
        match self.read("link_layer").as_deref() {
            Some("InfiniBand") => LinkLayer::InfiniBand,
            Some("Ethernet") => LinkLayer::Ethernet,
            _ => LinkLayer::Unspecified,
        }
    }

    /// The index of a partition in the port's P_Key table, preferring full membership.
    pub fn p_key_index(&self, p_key: u16) -> Option<u16> {
        let mut limited = None;
        for index in 0..=u16::MAX {
            let Some(text) = self.read(&format!("pkeys/{index}")) else { break };
            let entry = u16::from_str_radix(text.trim_start_matches("0x"), 16).unwrap_or(0);
            if entry == p_key | MEMBERSHIP_BIT {
                return Some(index);
            } else if entry == p_key & !MEMBERSHIP_BIT {
                limited.get_or_insert(index);
            }
        }
        limited
    }

    /// The index of the first RoCE v2 GID that has this scope.
    pub fn roce_gid_index(&self, scope: Scope) -> Option<u8> {
        (0..=u8::MAX).find(|&index| {
            self.gid(index).is_some_and(|gid| Scope::of(gid) == scope)
                && self.read(&format!("gid_attrs/types/{index}")).as_deref() == Some("RoCE v2")
        })
    }

    /// The GID that has this port's subnet prefix, and `guid`.
    pub fn gid_in_subnet(&self, guid: u64) -> Option<Gid> {
        let mut octets = self.gid(0)?.octets();
        octets[8..].copy_from_slice(&guid.to_be_bytes());
        Some(Gid::new(octets))
    }

    fn gid(&self, index: u8) -> Option<Gid> {
        self.read(&format!("gids/{index}"))?.parse().ok().filter(|&gid| gid != Gid::default())
    }

    fn read(&self, name: &str) -> Option<String> {
        read(&self.folder.join(name))
    }
}

impl fmt::Display for SysfsPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "port {} of {}", self.number, self.device)
    }
}

/// The kind of IP address in a GID. On RoCE, a GID can reach only GIDs of the same kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Scope {
    Ipv4,
    LinkLocal,
    Global,
}

impl Scope {
    pub fn of(gid: Gid) -> Self {
        match gid.to_ip() {
            IpAddr::V4(_) => Self::Ipv4,
            IpAddr::V6(address) if address.is_unicast_link_local() => Self::LinkLocal,
            IpAddr::V6(_) => Self::Global,
        }
    }
}

fn read(path: &Path) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}
