//! What a device says about itself, as plain values.

#![forbid(unsafe_code)]

mod capabilities;
mod counters;
mod data_path;
mod device;
mod event;
mod port;

pub use capabilities::Capabilities;
pub use counters::{Counters, Drops};
pub use data_path::DataPath;
pub(crate) use device::DeviceInfo;
pub use device::{Limits, Provider};
pub use event::DeviceEvent;
pub use port::{GidEntry, GidKind, Port, PortState};
