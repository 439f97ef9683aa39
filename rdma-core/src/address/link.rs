//! What a link carries.

use std::fmt;

/// The kind of network that a port is attached to. It decides how peers are addressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkLayer {
    /// Peers are addressed by LID.
    InfiniBand,
    /// Peers are addressed by GID.
    Ethernet,
    /// Neither the port nor its device's transport type tells the link layer.
    Unspecified,
}

impl fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "infiniband",
            Self::Ethernet => "ethernet",
            Self::Unspecified => "unspecified",
        })
    }
}

/// The most payload that one packet carries: 256, 512, 1024, 2048 or 4096 bytes.
#[doc(alias("ibv_mtu"))]
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Mtu(u8);

impl Mtu {
    /// 256 bytes.
    pub const MIN: Self = Self(1);
    /// 4096 bytes.
    pub const MAX: Self = Self(5);

    /// The largest MTU of at most `bytes`.
    pub fn at_most(bytes: usize) -> Option<Self> {
        (Self::MIN.0..=Self::MAX.0).rev().map(Self).find(|mtu| mtu.bytes() <= bytes)
    }

    /// The MTU that verbs and management datagrams number `code`, 1 to 5.
    pub fn from_code(code: u8) -> Option<Self> {
        (Self::MIN.0..=Self::MAX.0).contains(&code).then_some(Self(code))
    }

    /// The number that verbs and management datagrams use.
    pub const fn code(self) -> u8 {
        self.0
    }

    /// The size in bytes.
    pub const fn bytes(self) -> usize {
        128 << self.0
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes().fmt(f)
    }
}

impl fmt::Debug for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mtu({self})")
    }
}
