//! Packets that were read from the socket for one shard by a thread that was polling another.

use std::ops::Range;

use crate::transport::{Arrival, Flow};

/// As much as a socket's receive buffer holds at most. Senders' windows keep well below it.
const MAX_BYTES: usize = 8 << 20;

#[derive(Default)]
pub(super) struct Backlog {
    bytes: Vec<u8>,
    packets: Vec<Queued>,
}

struct Queued {
    flow: Flow,
    position: u16,
    timestamp: Option<u64>,
    bytes: Range<usize>,
}

impl Backlog {
    /// Copies a packet in. Returns false if the backlog is full.
    pub fn push(&mut self, arrival: Arrival<'_>, packet: &[u8]) -> bool {
        let start = self.bytes.len();
        if start + self.packets.len() * size_of::<Queued>() >= MAX_BYTES {
            return false;
        }
        self.bytes.extend_from_slice(packet);
        let (Arrival { flow, position, timestamp }, bytes) = (arrival, start..self.bytes.len());
        self.packets.push(Queued { flow: *flow, position, timestamp, bytes });
        true
    }

    pub fn packets(&self) -> impl Iterator<Item = (Arrival<'_>, &[u8])> {
        self.packets.iter().map(|&Queued { ref flow, position, timestamp, ref bytes }| {
            (Arrival { flow, position, timestamp }, &self.bytes[bytes.clone()])
        })
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.packets.clear();
    }
}
