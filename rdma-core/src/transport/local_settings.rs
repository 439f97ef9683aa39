//! What a connected queue pair brings to its transport, whichever link carries it.

use std::sync::Arc;
use std::time::Duration;

use super::receive_queue::SharedReceiveQueue;
use super::regions::KeyTable;
use super::stats::TransportStats;

/// None of this depends on the peer.
pub(crate) struct LocalSettings {
    pub number: u32,
    /// How long the peer may stay silent before a request fails.
    pub peer_timeout: Duration,
    pub send_depth: usize,
    pub receive_depth: usize,
    pub max_segments: usize,
    pub keys: Arc<KeyTable>,
    pub stats: Arc<TransportStats>,
    pub shared_receives: Option<Arc<SharedReceiveQueue>>,
}

impl LocalSettings {
    /// How much room a queue of at most `limit` items starts with. Queue pairs that share their
    /// receives are many and mostly idle, so their queues grow as they are used.
    pub(super) fn reserved(&self, limit: usize) -> usize {
        if self.shared_receives.is_some() { limit.min(1) } else { limit }
    }

    /// A queue pair with receives of its own, no memory for its peer, and no timeout.
    #[cfg(any(test, fuzzing))]
    pub(super) fn for_tests(number: u32, depth: usize) -> Self {
        Self {
            number,
            peer_timeout: Duration::MAX,
            send_depth: depth,
            receive_depth: depth,
            max_segments: 2,
            keys: Arc::default(),
            stats: Arc::default(),
            shared_receives: None,
        }
    }
}
