//! Unreliable datagrams.

#![forbid(unsafe_code)]

mod handle;
mod options;
mod pair;
mod path;

pub use handle::AddressHandle;
pub use options::DatagramOptions;
pub use pair::{Datagram, DatagramPair};
