//! From a GID to the MAC address and VLAN of the next hop, without a runtime.
//!
//! [`Resolution::start`] asks the kernel's routes. Then call [`Resolution::advance`], and again
//! whenever the descriptor is readable, until it answers or you give up.

#![forbid(unsafe_code)]

mod derived;
mod lookup;
mod netlink;
mod tables;

pub use lookup::Resolution;

use crate::{Gid, Mac};

/// Where on an Ethernet the frames for a GID go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NextHop {
    mac: Mac,
    vlan_id: Option<u16>,
    interface: Option<String>,
    gateway: Option<Gid>,
}

impl NextHop {
    /// The frames' destination address.
    pub fn mac(&self) -> Mac {
        self.mac
    }

    /// The VLAN that the frames are tagged for.
    pub fn vlan_id(&self) -> Option<u16> {
        self.vlan_id
    }

    /// Whether the frames have an 802.1Q tag.
    pub fn is_tagged(&self) -> bool {
        self.vlan_id.is_some()
    }

    /// The network interface that they leave by. A port with legacy GIDs may name none.
    pub fn interface(&self) -> Option<&str> {
        self.interface.as_deref()
    }

    /// The router whose MAC address this is, if the destination is not on the link.
    pub fn gateway(&self) -> Option<Gid> {
        self.gateway
    }
}
