//! Omni-Path's Ethernet Manager class: its attributes, and the agent that applies them to running
//! VNIC ports. Start with [`EthernetAgent`].
//!
//! The attributes are structs whose memory layout is their wire format, so they can be read and
//! written with `zerocopy`. The low byte of a request's modifier is the index of the port.

#![forbid(unsafe_code)]

mod agent;
mod attributes;
mod convert;
mod datagrams;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
#[cfg(test)]
mod tests;

pub use agent::EthernetAgent;
pub use attributes::{
    ErrorCounters, MacListHeader, MacTableEntry, MacTableHeader, PortIdentity, SummaryCounters,
    TrafficCounters, VeswPortInfo,
};

use crate::message::Class;

const OUI: u32 = 0x00_066a;
/// Both the base version of the datagram format and the version of the class.
const VERSION: u8 = 0x80;

/// The class, whose datagrams have up to 2048 bytes.
pub const CLASS: Class = Class::new(0x34, VERSION).with_base_version(VERSION).with_oui(OUI);

/// The attributes' numbers.
pub mod id {
    /// Get: the versions, and the number of ports in the top byte of the capabilities.
    pub const CLASS_PORT_INFO: u16 = 0x01;
    /// Get and Set: a [`VeswPortInfo`](super::VeswPortInfo).
    pub const PORT_INFO: u16 = 0x11;
    /// Get and Set: a [`MacTableHeader`](super::MacTableHeader) and its entries.
    pub const MAC_TABLE: u16 = 0x12;
    /// Get: a [`MacListHeader`](super::MacListHeader) and the interface's further addresses.
    pub const UNICAST_MACS: u16 = 0x13;
    /// Get: a [`MacListHeader`](super::MacListHeader) and the interface's groups.
    pub const MULTICAST_MACS: u16 = 0x14;
    /// Set: restores the initial values, and answers with the port's information.
    pub const DELETE: u16 = 0x15;
    /// Get: [`SummaryCounters`](super::SummaryCounters).
    pub const SUMMARY_COUNTERS: u16 = 0x20;
    /// Get: [`ErrorCounters`](super::ErrorCounters).
    pub const ERROR_COUNTERS: u16 = 0x22;
}
