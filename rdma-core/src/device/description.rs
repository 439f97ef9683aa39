//! What a device reports about itself and its ports.

use std::fmt;

use crate::{Gid, Lid, LinkLayer, Mtu};

/// What implements a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Provider {
    /// libibverbs: an adapter, or one of the kernel's software devices.
    Verbs,
    /// The embedded RoCE v2 provider.
    Soft,
}

impl Provider {
    /// Loads the libraries that the provider needs, or says which is missing. Using a device does
    /// this by itself.
    pub fn load(self) -> crate::Result<()> {
        match self {
            Self::Verbs => crate::provider::load_libraries(),
            Self::Soft => Ok(()),
        }
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Verbs => "verbs",
            Self::Soft => "soft",
        })
    }
}

/// The largest queues and requests that a device takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub(crate) queue_capacity: usize,
    pub(crate) queue_depth: usize,
    pub(crate) segments: usize,
    pub(crate) request_len: usize,
    pub(crate) read_depth: u8,
}

impl Limits {
    /// Entries in a completion queue.
    pub fn queue_capacity(&self) -> usize {
        self.queue_capacity
    }

    /// Requests in a send or receive queue.
    pub fn queue_depth(&self) -> usize {
        self.queue_depth
    }

    /// Buffers in one request.
    pub fn segments(&self) -> usize {
        self.segments
    }

    /// Bytes in one send, write or READ: 2 GiB, or less where a port's `max_msg_sz` says so.
    pub fn request_len(&self) -> usize {
        self.request_len
    }

    /// READs and atomic operations that a queue pair has in flight, and serves, at once.
    pub fn read_depth(&self) -> u8 {
        self.read_depth
    }
}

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
