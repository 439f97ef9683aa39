//! The hardware-independent half of Omni-Path's virtual NIC (VNIC), which carries Ethernet frames
//! over the fabric. Nothing here does I/O; `rdma_async::vnic` adds that.
//!
//! A *carrier* is whatever moves the packets. A [`Switchboard`] holds the ports that share one, and
//! finds the port for each incoming packet. Each [`VirtualPort`] encapsulates outgoing frames by
//! the rules in its [`PortConfig`], and keeps [`Statistics`].
//!
//! # Examples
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
mod mac_table;
mod port;
mod statistics;
mod switchboard;
#[cfg(test)]
mod tests;

pub use config::{Cast, PortConfig, ServiceClass};
pub use encapsulation::{Metadata, PacketFlags};
pub use mac_table::{MacEntry, MacTable};
pub use port::{Interface, VirtualPort};
pub use statistics::{Fault, Statistics, Traffic};
pub use switchboard::Switchboard;

pub use crate::address::ExtendedLid;
