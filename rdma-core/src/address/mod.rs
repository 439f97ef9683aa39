//! How ports, queue pairs and paths are named.

#![forbid(unsafe_code)]

mod datagram;
mod endpoint;
mod extended_lid;
mod identifiers;
mod line;
mod link;
mod mac;
mod path;

pub use datagram::DatagramAddress;
pub use endpoint::Endpoint;
pub use extended_lid::ExtendedLid;
pub(crate) use identifiers::parse_number;
pub use identifiers::{Gid, Guid, Lid};
pub use link::{LinkLayer, Mtu};
pub use mac::Mac;
pub use path::Path;

/// The standard UDP port of RoCE v2. An address gives a port only if it is another one.
pub(crate) const ROCE_PORT: u16 = 4791;
