//! What is fixed when a queue pair connects.

use std::sync::Arc;
use std::time::Duration;

use crate::transport::packet::Flow;
use crate::transport::receive_queue::SharedReceiveQueue;
use crate::transport::regions::KeyTable;
use crate::transport::stats::TransportStats;
use crate::wire::extensions::{Extensions, Features};

pub(crate) struct PairSettings {
    pub number: u32,
    pub flow: Flow,
    pub remote_number: u32,
    /// The first packet sequence number (PSN) in each direction.
    pub send_psn: u32,
    pub receive_psn: u32,
    /// The most payload in a packet, in bytes.
    pub mtu: usize,
    /// How many READ and atomic requests this end may have in flight.
    pub read_depth: u8,
    /// How long the peer may stay silent before the queue pair fails.
    pub peer_timeout: Duration,
    pub retries: Retries,
    /// The extensions that both ends have, and what else the peer has said about itself.
    pub peer: Extensions,
    pub send_depth: usize,
    pub receive_depth: usize,
    pub max_segments: usize,
    pub keys: Arc<KeyTable>,
    pub stats: Arc<TransportStats>,
    pub shared_receives: Option<Arc<SharedReceiveQueue>>,
}

impl PairSettings {
    /// How much room a queue of at most `limit` items starts with. Queue pairs that share their
    /// receives are many and mostly idle, so their queues grow as they are used.
    pub(super) fn reserved(&self, limit: usize) -> usize {
        if self.shared_receives.is_some() { limit.min(1) } else { limit }
    }

    #[inline]
    pub(super) fn is_selective(&self) -> bool {
        self.peer.features.contains(Features::SELECTIVE_ACK)
    }

    #[inline]
    pub(super) fn carries_acks(&self) -> bool {
        self.peer.features.contains(Features::CARRIED_ACK)
    }

    /// How much of a socket's buffer one full packet takes. The kernel rounds up to a power of two.
    #[inline]
    pub(super) fn packet_cost(&self) -> usize {
        2 * self.mtu + 768
    }
}

/// How often a request is sent again, and how long a peer is told to wait for a receive.
#[derive(Clone, Copy, Default)]
pub(crate) struct Retries {
    /// The exact number of retries after timeouts, which then divide the peer timeout evenly, as on
    /// an adapter. With `None`, the measured round trip decides when to retry.
    pub on_timeout: Option<u8>,
    /// The number of retries after receiver-not-ready (RNR) NAKs. `None` retries for ever.
    pub on_rnr: Option<u8>,
    /// The timer code in this end's RNR NAKs.
    pub rnr_timer: u8,
}
