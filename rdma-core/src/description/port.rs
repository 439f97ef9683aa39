//! What a device reports about its ports.

use std::fmt;

use crate::address::{Gid, Lid, LinkLayer, Mtu};

/// A port's logical state, numbered as in verbs and on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PortState(u8);

impl PortState {
    /// There is no link.
    pub const DOWN: Self = Self(1);
    /// The link is up, and no subnet manager has configured it.
    pub const INIT: Self = Self(2);
    /// The subnet manager is bringing the port up.
    pub const ARMED: Self = Self(3);
    /// The port carries traffic.
    pub const ACTIVE: Self = Self(4);

    /// The state with this number.
    pub const fn from_code(code: u8) -> Self {
        Self(code)
    }

    /// The state's number.
    pub const fn code(self) -> u8 {
        self.0
    }
}

impl fmt::Display for PortState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::DOWN => f.pad("down"),
            Self::INIT => f.pad("init"),
            Self::ARMED => f.pad("armed"),
            Self::ACTIVE => f.pad("active"),
            Self(code) => code.fmt(f),
        }
    }
}

/// The protocol that a GID is used with, numbered as in verbs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GidKind(pub(crate) u32);

impl GidKind {
    /// InfiniBand.
    pub const INFINIBAND: Self = Self(0);
    /// RoCE v1, directly over Ethernet.
    pub const ROCE_V1: Self = Self(1);
    /// RoCE v2, over UDP.
    pub const ROCE_V2: Self = Self(2);
}

impl fmt::Display for GidKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::INFINIBAND => f.pad("infiniband"),
            Self::ROCE_V1 => f.pad("roce-v1"),
            Self::ROCE_V2 => f.pad("roce-v2"),
            Self(code) => f.pad(&format!("kind {code}")),
        }
    }
}

/// One entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias("ibv_gid_entry", "ibv_query_gid"))]
pub struct GidEntry {
    pub(crate) index: u32,
    pub(crate) gid: Gid,
    pub(crate) kind: GidKind,
    pub(crate) interface_index: Option<u32>,
}

impl GidEntry {
    /// The place in the table.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// The GID.
    pub fn gid(&self) -> Gid {
        self.gid
    }

    /// The protocol that it is used with.
    pub fn kind(&self) -> GidKind {
        self.kind
    }

    /// The index of the network interface that has the address, on RoCE.
    pub fn interface_index(&self) -> Option<u32> {
        self.interface_index
    }
}

/// A port, as it was when [`Device::ports`](crate::Device::ports) was called.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_port_attr")]
pub struct Port {
    pub(crate) number: u8,
    pub(crate) state: PortState,
    pub(crate) link_layer: LinkLayer,
    pub(crate) mtu: Mtu,
    pub(crate) lid: Lid,
    pub(crate) gids: Vec<GidEntry>,
}

impl Port {
    /// The port's number, from 1.
    pub fn number(&self) -> u8 {
        self.number
    }

    /// The logical state.
    pub fn state(&self) -> PortState {
        self.state
    }

    /// The kind of network.
    pub fn link_layer(&self) -> LinkLayer {
        self.link_layer
    }

    /// The active MTU. On the embedded device each route has its own, up to this.
    pub fn mtu(&self) -> Mtu {
        self.mtu
    }

    /// The LID, on an InfiniBand port that has been given one.
    pub fn lid(&self) -> Option<Lid> {
        (self.link_layer == LinkLayer::InfiniBand && self.lid.get() != 0).then_some(self.lid)
    }

    /// The GIDs in use.
    pub fn gids(&self) -> &[GidEntry] {
        &self.gids
    }
}
