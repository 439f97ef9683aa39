//! What a user is told about each rail.

use std::net::SocketAddr;

use rdma_core::{DataPath, Device, Error};

/// A change in a rail, which is named by its index in [`Peer::rails`](super::Peer::rails).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum RailEvent {
    /// The rail has connected, for the first time or again.
    Up(usize),
    /// The rail has failed or was given up, for this cause.
    Down(usize, Error),
}

/// A snapshot of one rail. Its counters cover all the connections that the rail has had.
#[derive(Clone, Debug, Default)]
pub struct RailStatus {
    pub(super) is_up: bool,
    pub(super) device: Option<Device>,
    pub(super) data_path: Option<DataPath>,
    pub(super) local_addr: Option<SocketAddr>,
    pub(super) peer_addr: Option<SocketAddr>,
    pub(super) bytes: u64,
    pub(super) failures: u64,
    pub(super) last_error: Option<Error>,
}

impl RailStatus {
    /// Whether the rail can carry data now.
    pub fn is_up(&self) -> bool {
        self.is_up
    }

    /// This end's device, once the rail has connected.
    pub fn device(&self) -> Option<&Device> {
        self.device.as_ref()
    }

    /// What carries the rail's traffic, once it has been up.
    pub fn data_path(&self) -> Option<DataPath> {
        self.data_path
    }

    /// This end's address, once the rail has connected.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.local_addr
    }

    /// The other end's address. A server knows it once the rail has connected.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.peer_addr
    }

    /// The bytes of this end's transfers that the rail has carried, in either direction.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// How often the rail has gone down.
    pub fn failures(&self) -> u64 {
        self.failures
    }

    /// Why the rail last went down, or since then could not connect.
    pub fn last_error(&self) -> Option<&Error> {
        self.last_error.as_ref()
    }
}
