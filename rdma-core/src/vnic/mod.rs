//! The hardware-independent half of Omni-Path's virtual NIC: which packet each Ethernet frame
//! becomes, which port each packet is for, and the counters. Nothing here does I/O.
//!
//! ```
//! use rdma_core::vnic::{PortConfig, Switchboard};
//! use rdma_core::wire::vnic::HEADER_LEN;
//!
//! let (near, far) = (PortConfig::new("1".parse()?, 7), PortConfig::new("2".parse()?, 7));
//! let mut buffer = [0; 1024];
//! buffer[HEADER_LEN..][..6].copy_from_slice(&far.mac().octets());
//!
//! let (near, far) = (Switchboard::new([near], 1024)?, Switchboard::new([far], 1024)?);
//! let metadata = near.ports()[0].encapsulate(&mut buffer, 100, |_| true).unwrap();
//! assert_eq!(metadata.dlid().get(), 2);
//! let packet = &buffer[..metadata.packet_len()];
//! assert_eq!(far.decapsulate(packet), Some((0, HEADER_LEN..HEADER_LEN + 100)));
//! # Ok::<_, rdma_core::Error>(())
//! ```

#![forbid(unsafe_code)]

mod config;
mod encapsulation;
mod ethernet;
mod lid;
mod mac_table;
mod port;
mod statistics;
mod switchboard;
#[cfg(test)]
mod tests;

pub use config::{Cast, PortConfig, ServiceClass};
pub use encapsulation::{Metadata, PacketFlags};
pub use lid::ExtendedLid;
pub use mac_table::{MacEntry, MacTable};
pub use port::{Interface, VirtualPort};
pub use statistics::{Fault, Statistics, Traffic};
pub use switchboard::Switchboard;
