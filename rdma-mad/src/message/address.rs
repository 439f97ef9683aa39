//! Where a datagram goes, or came from.

use std::fmt;

use rdma_core::wire::mad::GSI_Q_KEY;
use rdma_core::{Gid, Lid};

use super::DirectedRoute;
use crate::attributes::ClassPortInfo;
use crate::{Error, Result};

/// A responder's port and queue pair. Make one `from` a [`Lid`], or on RoCE from a [`Gid`].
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
    pub(crate) entry: Option<Entry>,
}

/// How a datagram entered the local port, which is how its reply must leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Entry {
    pub p_key_index: u16,
    pub gid_index: u8,
    pub path_bits: u8,
}

impl Address {
    /// Stands in for the LIDs of an SMP that follows a directed route.
    pub(crate) const PERMISSIVE_LID: Lid = Lid::new(0xffff);

    /// Adds a global route header, as a port behind a router needs.
    #[must_use]
    pub fn with_gid(self, gid: Gid) -> Self {
        Self { gid: Some(gid), ..self }
    }

    /// The service level, 0 by default; the low 4 bits count.
    #[must_use]
    pub fn with_service_level(self, level: u8) -> Self {
        Self { service_level: level & 0xf, ..self }
    }

    /// The partition, which must be in the local port's table. By default 0xffff, or else 0x7fff.
    #[must_use]
    pub fn with_p_key(self, p_key: u16) -> Self {
        Self { p_key: Some(p_key), entry: None, ..self }
    }

    /// A queue pair other than the class's usual one, and its Q_Key.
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

    /// Where a redirect points (13.5.2).
    pub(crate) fn redirected(info: &ClassPortInfo) -> Result<Self> {
        let gid = Some(info.redirect_gid()).filter(|&gid| gid != Gid::default());
        let address = Self {
            gid,
            queue_pair: info.redirect_queue_pair(),
            q_key: info.redirect_q_key(),
            p_key: Some(info.redirect_p_key()).filter(|key| key & 0x7fff != 0),
            service_level: info.redirect_service_level(),
            traffic_class: info.redirect_traffic_class(),
            flow_label: info.redirect_flow_label(),
            ..info.redirect_lid().into()
        };
        if address.queue_pair == 0 || address.check().is_err() {
            return Err(Error::malformed("the reply redirects to no usable port or queue pair"));
        }
        Ok(address)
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
            entry: None,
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
