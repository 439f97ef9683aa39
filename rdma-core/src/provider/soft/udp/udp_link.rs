//! One completion queue's use of one UDP port.

use std::collections::hash_map::Entry;
use std::io;
use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrayvec::ArrayVec;

use super::registry::UdpPort;
use super::shard::Shard;
use crate::provider::soft::link::{CompletionRing, Link, PollMode, Polled};
use crate::transport::shrink_if_sparse;
use crate::wire::roce::Destination;

/// Keeps the port open, and dereferences to the shard that has the queue's queue pairs on it.
pub(crate) struct UdpLink {
    /// This is dropped before the port, whose socket it shares.
    shard: Arc<Shard>,
    port: Arc<UdpPort>,
}

impl UdpLink {
    pub fn new(port: &Arc<UdpPort>, ring: &Arc<CompletionRing>) -> Self {
        let shard = Shard::new(&port.socket, &port.timer, Some(ring.clone()));
        port.routes_mut().shards.push(shard.clone());
        Self { shard, port: port.clone() }
    }

    pub fn uses(&self, port: &Arc<UdpPort>) -> bool {
        Arc::ptr_eq(&self.port, port)
    }

    /// Has the packets for a queue pair come here. Returns false if the port has such a one already.
    pub fn add_route(&self, destination: Destination) -> bool {
        match self.port.routes_mut().by_destination.entry(destination) {
            Entry::Vacant(entry) => _ = entry.insert(self.shard.clone()),
            Entry::Occupied(_) => return false,
        }
        true
    }

    pub fn remove_route(&self, destination: Destination) {
        let routes = &mut self.port.routes_mut().by_destination;
        routes.remove(&destination);
        shrink_if_sparse(routes);
    }
}

impl Deref for UdpLink {
    type Target = Shard;

    #[inline]
    fn deref(&self) -> &Shard {
        &self.shard
    }
}

impl Link for UdpLink {
    fn poll(&self, mode: PollMode) -> Polled {
        self.shard.was_polled.store(true, Relaxed);
        self.shard.flush_deferred();
        self.port.poll(&self.port.socket, &self.shard, mode)
    }

    fn descriptors(&self) -> ArrayVec<BorrowedFd<'_>, 2> {
        self.port.descriptors().into()
    }

    fn enable_timestamps(&self) -> io::Result<()> {
        self.port.socket.enable_timestamps()
    }
}

impl Drop for UdpLink {
    fn drop(&mut self) {
        self.port.routes_mut().shards.retain(|shard| !Arc::ptr_eq(shard, &self.shard));
    }
}
