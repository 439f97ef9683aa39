//! Whole Ethernet frames.

#![forbid(unsafe_code)]

mod hashing;
mod pair;

pub use hashing::HashingPair;
pub use pair::RawPacketPair;
