//! Safe, runtime-free RDMA.

mod address;
mod error;
pub mod wire;

pub use address::{Gid, Guid, Lid, LinkLayer, Mtu};
pub use error::{Error, ErrorKind, Result};
