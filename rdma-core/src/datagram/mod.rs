//! Unreliable datagrams.

#![forbid(unsafe_code)]

mod pair;
mod path;

pub use pair::{Datagram, DatagramPair};
