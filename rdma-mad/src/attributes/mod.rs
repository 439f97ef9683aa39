//! The contents of datagrams: SA records, and the attributes of nodes and ports.
//!
//! Each type keeps its bytes in wire format, and has a method for each field. A record also has a
//! [`Query`], with a method of the same name for each component that can be matched. Section
//! numbers refer to the InfiniBand Architecture Specification, volume 1.
//!
//! | Topic | Records from the subnet administrator | Attributes read from a node |
//! |---|---|---|
//! | Nodes | [`NodeRecord`] | [`NodeInfo`], [`SwitchInfo`], [`Text`] |
//! | Ports and cables | [`PortInfoRecord`], [`GuidInfoRecord`], [`LinkRecord`] | [`PortInfo`] |
//! | Paths, groups and services | [`PathRecord`], [`McMemberRecord`], [`ServiceRecord`] | |
//! | Counters | | [`PortCounters`], [`ExtendedPortCounters`] |
//! | Subnet managers | | [`SmInfo`] |
//! | Events | [`InformInfo`], [`Notice`] | |
//! | A class's capabilities | [`ClassPortInfo`] | [`ClassPortInfo`] |

#![forbid(unsafe_code)]

#[macro_use]
mod layout;

mod class_port_info;
mod codes;
mod counters;
mod field;
mod manager;
mod mellanox;
mod multicast;
mod node;
mod notice;
mod path;
mod port;
mod query;
mod service;
#[cfg(test)]
mod tests;
mod text;

pub use class_port_info::ClassPortInfo;
pub use codes::{
    JoinState, LinkSpeed, LinkWidth, NodeType, PacketLifetime, PhysicalState, Rate, Select,
    SmState, TrapNumber,
};
pub use counters::{ExtendedPortCounters, PortCounters};
pub(crate) use layout::Attribute;
pub use manager::SmInfo;
pub(crate) use mellanox::MellanoxPortInfo;
pub use multicast::McMemberRecord;
pub use node::{NodeInfo, NodeRecord, SwitchInfo};
pub use notice::{InformInfo, Notice};
pub use path::PathRecord;
pub use port::{GuidInfoRecord, LinkRecord, PortInfo, PortInfoRecord};
pub use query::{Query, Record};
pub use service::ServiceRecord;
pub use text::Text;
