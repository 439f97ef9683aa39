//! Unreliable datagrams.

mod handle;
mod options;
mod pair;

pub use handle::AddressHandle;
pub use options::DatagramOptions;
pub use pair::{Datagram, DatagramPair};
