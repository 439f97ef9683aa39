//! The header that opens every management datagram (IBTA volume 1, 13.4.3).

use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The length of a management datagram, header included.
pub const MAD_LEN: usize = 256;

/// The Q_Key of queue pair 1, which carries every class but subnet management.
pub const GSI_Q_KEY: u32 = 0x8001_0000;

/// The common header, as it lies on the wire.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    FromBytes,
    IntoBytes,
    KnownLayout,
    Immutable,
    Unaligned,
)]
#[repr(C)]
pub struct MadHeader {
    /// 1 on InfiniBand and RoCE.
    pub base_version: u8,
    /// The management class.
    pub class: u8,
    /// The version of that class.
    pub class_version: u8,
    /// The method; the top bit marks a response.
    pub method: u8,
    /// Zero in requests and on success.
    pub status: U16,
    /// The hop pointer and count of a directed route; otherwise zero.
    pub class_specific: U16,
    /// Pairs a response with its request.
    pub transaction_id: U64,
    /// What the data describes.
    pub attribute_id: U16,
    /// Zero.
    pub reserved: U16,
    /// Narrows the attribute, to a port for example.
    pub attribute_modifier: U32,
}
