//! What datagrams carry: SA records, and the attributes of nodes and ports.
//!
//! Each type keeps the bytes as they lay on the wire and has a method for each field. A record
//! also has a [`Query`], with a method of the same name for each component that can be matched.
//! Section numbers are those of the InfiniBand Architecture Specification, volume 1.

#![forbid(unsafe_code)]

#[macro_use]
mod layout;

mod class_port_info;
mod codes;
mod counters;
mod field;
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
    TrapNumber,
};
pub use counters::{ExtendedPortCounters, PortCounters};
pub(crate) use layout::Attribute;
pub use multicast::McMemberRecord;
pub use node::{NodeInfo, NodeRecord, SwitchInfo};
pub use notice::{InformInfo, Notice};
pub use path::PathRecord;
pub use port::{GuidInfoRecord, LinkRecord, PortInfo, PortInfoRecord};
pub use query::{Query, Record};
pub use service::ServiceRecord;
pub use text::Text;
