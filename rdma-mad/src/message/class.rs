//! Management classes and methods (13.4.4, 13.4.5).

use std::fmt;

use rdma_core::wire::mad::MAD_LEN;

use super::HEADER_LEN;

/// A management class and its version. The class says which kind of agent answers a request, and
/// which attributes it knows.
#[doc(alias = "mgmt_class")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Class {
    pub(crate) id: u8,
    pub(crate) version: u8,
    pub(crate) base_version: u8,
    pub(crate) oui: u32,
}

impl Class {
    /// SMPs, whether sent to a LID or along a [`DirectedRoute`](super::DirectedRoute).
    pub const SUBNET_MANAGEMENT: Self = Self::new(0x01, 1);
    /// The subnet administrator's records.
    pub const SUBNET_ADMINISTRATION: Self = Self::new(0x03, 2);
    /// Port counters.
    pub const PERFORMANCE: Self = Self::new(0x04, 1);
    pub(crate) const DIRECTED_ROUTE: Self = Self::new(0x81, 1);

    const OMNI_PATH_BASE_VERSION: u8 = 0x80;
    const OMNI_PATH_MAD_LEN: usize = 2048;

    /// The class with this number and version.
    pub const fn new(id: u8, version: u8) -> Self {
        Self { id, version, base_version: 1, oui: 0 }
    }

    /// Sets the vendor's 24-bit OUI, which classes 0x30 to 0x4f need.
    #[must_use]
    pub const fn with_oui(self, oui: u32) -> Self {
        Self { oui: oui & 0xff_ffff, ..self }
    }

    /// Sets the datagram format: 1 by default, or 0x80 for Omni-Path's datagrams of up to 2048
    /// bytes.
    #[must_use]
    pub const fn with_base_version(self, base_version: u8) -> Self {
        Self { base_version, ..self }
    }

    /// The class's number.
    pub const fn id(self) -> u8 {
        self.id
    }

    pub(crate) fn is_smp(self) -> bool {
        self.id & 0x7f == Self::SUBNET_MANAGEMENT.id
    }

    pub(crate) fn is_sa(self) -> bool {
        self.id == Self::SUBNET_ADMINISTRATION.id
    }

    pub(crate) fn has_oui(self) -> bool {
        matches!(self.id, 0x30..=0x4f)
    }

    /// Whether the class has an RMPP header. The numbered classes here are device management,
    /// device administration and boot information.
    pub(crate) fn has_rmpp(self) -> bool {
        self.is_sa() || self.has_oui() || matches!(self.id, 0x06 | 0x10 | 0x12)
    }

    /// Where the attribute starts, after the class's own header.
    pub(crate) fn data_offset(self) -> usize {
        match self.id {
            0x03 => 56,
            0x01 | 0x04 | 0x06 | 0x10 | 0x12 | 0x81 => 64,
            _ if self.has_oui() => 40,
            _ => HEADER_LEN,
        }
    }

    /// How much of an attribute fits one datagram.
    pub(crate) fn max_data_len(self) -> usize {
        match self.base_version {
            Self::OMNI_PATH_BASE_VERSION => Self::OMNI_PATH_MAD_LEN - self.data_offset(),
            _ if self.is_smp() => 64,
            _ => MAD_LEN - self.data_offset(),
        }
    }
}

/// What a request asks its responder to do.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Method(u8);

impl Method {
    /// Reads an attribute.
    pub const GET: Self = Self(0x01);
    /// Writes an attribute.
    pub const SET: Self = Self(0x02);
    /// Tells a manager of an event.
    pub const TRAP: Self = Self(0x05);
    /// Forwards an event to a subscriber.
    pub const REPORT: Self = Self(0x06);
    /// Reads every matching record from the subnet administrator.
    pub const GET_TABLE: Self = Self(0x12);
    /// Removes a record from the subnet administrator.
    pub const DELETE: Self = Self(0x15);

    const TRAP_REPRESS: Self = Self(0x07);
    const RESPONSE_BIT: u8 = 0x80;

    /// The method that has this code on the wire.
    pub const fn from_code(code: u8) -> Self {
        Self(code)
    }

    /// The method's code on the wire.
    pub const fn code(self) -> u8 {
        self.0
    }

    pub(crate) fn is_response(self) -> bool {
        self.0 & Self::RESPONSE_BIT != 0 || self == Self::TRAP_REPRESS
    }

    /// The method that answers this one.
    pub(crate) fn response(self) -> Self {
        match self {
            Self::SET => Self::GET.response(),
            Self::TRAP => Self::TRAP_REPRESS,
            _ => Self(self.0 | Self::RESPONSE_BIT),
        }
    }
}

impl fmt::Debug for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::GET => f.write_str("Get"),
            Self::SET => f.write_str("Set"),
            Self::TRAP => f.write_str("Trap"),
            Self::REPORT => f.write_str("Report"),
            Self::GET_TABLE => f.write_str("GetTable"),
            Self::DELETE => f.write_str("Delete"),
            Self(code) => write!(f, "{code:#04x}"),
        }
    }
}
