//! Connecting queue pairs by IP address and port, through the standard connection manager.
//!
//! Nothing here blocks. [`Listener`] and [`Link`] are mio event sources: when one is readable,
//! call it until it has nothing more, since readiness is not signalled again before that.

#![forbid(unsafe_code)]

mod link;
mod listener;
mod route;

pub use link::{Link, LinkEvent};
pub use listener::{ConnectRequest, Listener};
pub use route::Route;

use crate::device::Device;
use crate::error::{Error, Result};
use crate::queue::QueuePair;

/// The most private data that a request to connect carries.
pub const MAX_CONNECT_DATA: usize = 56;
/// The most private data that an acceptance carries.
pub const MAX_ACCEPT_DATA: usize = 196;
/// The most private data that a rejection carries.
pub const MAX_REJECT_DATA: usize = 148;

fn check_private_data(data: &[u8], limit: usize, message: &str) -> Result<()> {
    if data.len() <= limit {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{message} carries at most {limit} bytes of private data, not {}; send the rest as a message",
        data.len()
    )))
}

fn claim(pair: &QueuePair, device: &Device) -> Result<()> {
    if pair.domain().device() != device {
        return Err(Error::invalid(format!(
            "the connection is on {} and the queue pair on {}; make it on the connection's device",
            device.name(),
            pair.domain().device().name()
        )));
    }
    pair.claim()
}
