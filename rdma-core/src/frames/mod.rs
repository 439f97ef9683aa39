//! Whole Ethernet frames.

#![forbid(unsafe_code)]

mod hashing;
mod options;
mod pair;

pub use hashing::HashingPair;
pub use options::FrameOptions;
pub use pair::RawPacketPair;
