//! Finds the MAC address and VLAN of the next hop towards a GID, without a runtime.
//!
//! [`Resolution::start`] looks up the kernel's route. Then call [`Resolution::advance`], and call
//! it again whenever the descriptor is readable, until it returns the answer or you give up. On
//! tokio, use `rdma_async::Resolver` instead.
//!
//! # Examples
//!
//! ```
//! use rdma_core::Device;
//! use rdma_core::resolve::Resolution;
//!
//! let port = &Device::open(Device::SOFT)?.ports()?[0];
//! let resolution = Resolution::start(port, 0, "239.129.2.3".parse()?, false)?;
//! // A multicast group's MAC address follows from its GID, so the first call has the answer.
//! let hop = resolution.advance()?.unwrap();
//! assert_eq!(hop.mac().to_string(), "01:00:5e:01:02:03");
//! # Ok::<_, rdma_core::Error>(())
//! ```

#![forbid(unsafe_code)]

mod derived;
mod lookup;
mod netlink;
mod tables;

pub use lookup::Resolution;

use crate::address::{Gid, Mac};

/// The Ethernet addressing that frames for a GID need.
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

    /// The network interface through which the frames leave. A port with legacy GIDs may have none.
    pub fn interface(&self) -> Option<&str> {
        self.interface.as_deref()
    }

    /// The router whose MAC address this is, if the destination is not on the link.
    pub fn gateway(&self) -> Option<Gid> {
        self.gateway
    }
}
