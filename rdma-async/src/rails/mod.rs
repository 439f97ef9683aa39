//! A peer that is reached over several connections, called rails, and outlives any of them.
//!
//! The client's `dial` tasks and the server's `listener` make connections, each of which a
//! `connection` task then serves. All share the `state` of their [`Peer`]. A `transfer` gives each
//! slice to the rail that `load` expects to finish it first, and the `monitor` gives up a rail that
//! has gone silent.

#![forbid(unsafe_code)]

mod connection;
mod dial;
mod grant;
mod listener;
mod load;
mod monitor;
mod options;
mod peer;
mod receive_window;
mod report;
mod state;
mod transfer;
mod wire;

pub use grant::PeerGrant;
pub use listener::PeerListener;
pub use options::PeerOptions;
pub use peer::Peer;
use rdma_core::{Error, Result};
pub use report::{RailEvent, RailStatus};
use rustix::rand::{GetRandomFlags, getrandom};

/// The most rails that a peer has.
const MAX_RAILS: usize = 16;

/// A number that nobody can guess, and that is not zero.
fn random() -> Result<u64> {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::empty())
        .map_err(|error| Error::os("draw a random number", error))?;
    Ok(u64::from_ne_bytes(bytes).max(1))
}
