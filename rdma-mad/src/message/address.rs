//! Where a datagram goes, or came from.

use std::fmt;

use rdma_core::wire::mad::GSI_Q_KEY;
use rdma_core::{Gid, Lid};

use super::DirectedRoute;
use crate::error::{Error, Result};

/// The address of a responder: its port and queue pair.
///
/// # Examples
///
/// ```
/// use rdma_mad::{Address, Lid};
///
/// let address = Address::from(Lid::new(7)).with_service_level(2).with_p_key(0x8001);
/// assert_eq!(address.to_string(), "LID 7");
/// ```
///
/// On RoCE, which has no LIDs, make one `from` a [`Gid`].
#[doc(alias = "ib_portid_t")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    pub(crate) lid: Lid,
    pub(crate) gid: Option<Gid>,
    pub(crate) queue_pair: u32,
    pub(crate) q_key: u32,
    pub(crate) p_key: Option<u16>,
    pub(crate) service_level: u8,
    pub(crate) traffic_class: u8,
    pub(crate) flow_label: u32,
    pub(crate) ingress: Option<Ingress>,
}

/// The local port's table entries through which a datagram arrived. Its reply must use the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Ingress {
    pub p_key_index: u16,
    pub gid_index: u8,
    pub path_bits: u8,
}

impl Address {
    /// The LID that a directed-route SMP carries as both source and destination.
    pub(crate) const PERMISSIVE_LID: Lid = Lid::new(0xffff);

    /// Adds a global route header, as a port behind a router needs.
    #[must_use]
    pub fn with_gid(self, gid: Gid) -> Self {
        Self { gid: Some(gid), ..self }
    }

    /// Sets the service level, which is 0 by default. Only the low 4 bits are used.
    #[must_use]
    pub fn with_service_level(self, level: u8) -> Self {
        Self { service_level: level & 0xf, ..self }
    }

    /// Sets the partition, which must be in the local port's P_Key table. By default it is 0xffff,
    /// or 0x7fff if the port is only a limited member.
    #[must_use]
    pub fn with_p_key(self, p_key: u16) -> Self {
        Self { p_key: Some(p_key), ingress: None, ..self }
    }

    /// Addresses a queue pair other than the class's usual one, with its Q_Key.
    #[must_use]
    pub fn with_queue_pair(self, number: u32, q_key: u32) -> Self {
        Self { queue_pair: number & 0xff_ffff, q_key, ..self }
    }

    /// The LID; zero on RoCE.
    pub fn lid(&self) -> Lid {
        self.lid
    }

    /// The GID, if datagrams carry a global route header.
    pub fn gid(&self) -> Option<Gid> {
        self.gid
    }

    pub(crate) fn check(&self) -> Result<()> {
        match self.lid.get() {
            1..0xc000 => Ok(()),
            0 if self.gid.is_some() => Ok(()),
            lid => Err(Error::invalid(format!("no port has LID {lid}: theirs are 1 to 49151"))),
        }
    }
}

impl From<Lid> for Address {
    fn from(lid: Lid) -> Self {
        Self {
            lid,
            gid: None,
            queue_pair: 1,
            q_key: GSI_Q_KEY,
            p_key: None,
            service_level: 0,
            traffic_class: 0,
            flow_label: 0,
            ingress: None,
        }
    }
}

impl From<Gid> for Address {
    fn from(gid: Gid) -> Self {
        Self::from(Lid::new(0)).with_gid(gid)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.gid {
            Some(gid) => write!(f, "GID {gid}"),
            None => write!(f, "LID {}", self.lid),
        }
    }
}

/// Whom a request is for. A [`Lid`], [`Gid`], [`Address`] or [`DirectedRoute`] converts to one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Destination {
    /// The master subnet manager, wherever it is at the time.
    SubnetManager,
    /// One port.
    Address(Address),
    /// The node at the end of a route. Only SMPs travel this way; they need no subnet manager.
    Route(DirectedRoute),
}

impl<A: Into<Address>> From<A> for Destination {
    fn from(address: A) -> Self {
        Self::Address(address.into())
    }
}

impl From<DirectedRoute> for Destination {
    fn from(route: DirectedRoute) -> Self {
        Self::Route(route)
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SubnetManager => f.write_str("the subnet manager"),
            Self::Address(address) => address.fmt(f),
            Self::Route(route) => write!(f, "route {route}"),
        }
    }
}
