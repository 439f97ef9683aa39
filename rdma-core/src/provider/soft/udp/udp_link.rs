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
use crate::sync::lock;
use crate::transport::shrink_if_sparse;
use crate::wire::roce::Destination;

/// Keeps the port open, and dereferences to the shard that has the queue's queue pairs on it.
pub(crate) struct UdpLink {
    /// This is dropped before the port, whose socket it shares.
    shard: Arc<Shard>,
    port: Arc<UdpPort>,
}

impl UdpLink {
    /// With `may_steer`, the link is for peers that can name a socket in their packets. It then gets
    /// a socket of its own if another link has the port's first.
    pub fn new(port: &Arc<UdpPort>, ring: &Arc<CompletionRing>, may_steer: bool) -> Self {
        let mut group = lock(&port.group);
        let has_first = |shard: &Arc<Shard>| !shard.is_cm() && shard.is_on(&port.first);
        let wants_own = may_steer && port.routes().shards.iter().any(has_first);
        let own = wants_own.then(|| group.claim(&port.first)).flatten();
        let shard = Shard::new(own.as_ref().unwrap_or(&port.first), Some(ring.clone()));
        port.routes_mut().shards.push(shard.clone());
        drop(group);
        if wants_own {
            port.standby.update_sockets();
        }
        Self { shard, port: port.clone() }
    }

    /// Whether a peer's packets for `port` can reach this link directly.
    pub fn serves(&self, port: &Arc<UdpPort>, may_steer: bool) -> bool {
        Arc::ptr_eq(&self.port, port) && (may_steer || self.socket_index() == 0)
    }

    /// The socket that peers are to name in their packets.
    pub fn socket_index(&self) -> u8 {
        self.shard.home.index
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
        self.port.poll(&self.shard.home, &self.shard.home.socket, &self.shard, mode)
    }

    fn descriptors(&self) -> ArrayVec<BorrowedFd<'_>, 2> {
        self.shard.home.descriptors().into()
    }

    fn enable_timestamps(&self) -> io::Result<()> {
        self.shard.home.socket.enable_timestamps()
    }
}

impl Drop for UdpLink {
    fn drop(&mut self) {
        self.port.routes_mut().shards.retain(|shard| !Arc::ptr_eq(shard, &self.shard));
        if self.socket_index() != 0 {
            lock(&self.port.group).release(self.socket_index());
            self.port.standby.update_sockets();
        }
    }
}
