//! How ports and paths are named.

mod identifiers;
mod link;

pub use identifiers::{Gid, Guid, Lid};
pub use link::{LinkLayer, Mtu};
