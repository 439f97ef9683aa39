//! What is known of the port that a client uses.

use rdma_core::{Gid, Guid, Lid, LinkLayer, PortState};

use crate::error::{Error, ErrorKind, Result};
use crate::message::Address;

/// A snapshot of the port that a client sends from; see
/// [`Client::local_port`](crate::Client::local_port).
#[doc(alias = "umad_port_t")]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalPort {
    pub(crate) device: String,
    pub(crate) number: u8,
    pub(crate) link_layer: LinkLayer,
    pub(crate) state: PortState,
    pub(crate) lid: Lid,
    pub(crate) gid_prefix: u64,
    /// This is zero if the transport does not know it. The client then reads it with an SMP.
    pub(crate) guid: Guid,
    pub(crate) sm_lid: Lid,
    pub(crate) sm_service_level: u8,
}

impl LocalPort {
    /// The device's name, or the simulated node's.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// The port's number on its device.
    pub fn number(&self) -> u8 {
        self.number
    }

    /// The kind of network that the port is on.
    pub fn link_layer(&self) -> LinkLayer {
        self.link_layer
    }

    /// The link's logical state.
    pub fn state(&self) -> PortState {
        self.state
    }

    /// The port's base LID, once a subnet manager has given it one.
    pub fn lid(&self) -> Option<Lid> {
        Some(self.lid).filter(|&lid| Address::from(lid).check().is_ok())
    }

    /// The port's GUID.
    pub fn guid(&self) -> Guid {
        self.guid
    }

    /// The port's first GID.
    pub fn gid(&self) -> Gid {
        Gid::new((u128::from(self.gid_prefix) << 64 | u128::from(self.guid.get())).to_be_bytes())
    }

    /// The address of the master subnet manager, according to this port.
    ///
    /// # Errors
    ///
    /// Fails with [`NoSubnetManager`](ErrorKind::NoSubnetManager) if the link is down or no manager
    /// has configured the port, and with [`EthernetPort`](ErrorKind::EthernetPort) on RoCE.
    pub fn subnet_manager(&self) -> Result<Address> {
        let Self { device, number, state, .. } = self;
        if self.link_layer == LinkLayer::Ethernet {
            return Err(Error::ethernet(format_args!("port {number} of {device}")));
        }
        let address = Address::from(self.sm_lid).with_service_level(self.sm_service_level);
        let reason = match *state {
            PortState::DOWN => "its link is down; check the cable",
            PortState::ARMED | PortState::ACTIVE if address.check().is_ok() => return Ok(address),
            _ => "none has brought it up; start one, such as opensm",
        };
        let message = format!("no subnet manager on port {number} of {device}: {reason}");
        Err(Error::new(ErrorKind::NoSubnetManager, message))
    }
}
