//! Counters of calls and connections.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// A live view of the counters of a [client](crate::Client::metrics) and its clones, or of a
/// [server](crate::Serve::metrics). Each call ends in exactly one of the four ways that are counted.
///
/// # Examples
///
/// ```
/// let metrics = rdma_rpc::Client::new("storage:7471").metrics();
/// println!("{} of {} calls failed", metrics.failed(), metrics.calls());
/// ```
#[derive(Clone)]
pub struct Metrics(Arc<Counts>);

#[derive(Default)]
struct Counts {
    calls: AtomicU64,
    /// Indexed by [`Outcome`].
    outcomes: [AtomicU64; 4],
    connections: AtomicU64,
    open_connections: AtomicUsize,
    bytes_held: AtomicUsize,
}

/// How a call ended.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Outcome {
    Succeeded,
    Failed,
    Cancelled,
    TimedOut,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    /// The calls that have started.
    pub fn calls(&self) -> u64 {
        self.0.calls.load(Relaxed)
    }

    /// The calls that have started and not ended, including those that wait at a limit.
    pub fn in_flight(&self) -> u64 {
        let ended = self.0.outcomes.iter().map(|count| count.load(Relaxed)).sum();
        self.calls().saturating_sub(ended)
    }

    /// The calls that ended with a reply.
    pub fn succeeded(&self) -> u64 {
        self.count(Outcome::Succeeded)
    }

    /// The calls that ended with a status, or with an error other than their deadline.
    pub fn failed(&self) -> u64 {
        self.count(Outcome::Failed)
    }

    /// The calls that were dropped. A server also counts here those whose client went away, and
    /// those whose client noticed the deadline first.
    pub fn cancelled(&self) -> u64 {
        self.count(Outcome::Cancelled)
    }

    /// The calls whose deadline passed.
    pub fn timed_out(&self) -> u64 {
        self.count(Outcome::TimedOut)
    }

    /// The connections that have been established, hellos included.
    pub fn connections(&self) -> u64 {
        self.0.connections.load(Relaxed)
    }

    /// How many of those are still open.
    pub fn open_connections(&self) -> usize {
        self.0.open_connections.load(Relaxed)
    }

    /// The bytes of large bodies that count towards `max_bytes` now, in both directions.
    pub fn bytes_held(&self) -> usize {
        self.0.bytes_held.load(Relaxed)
    }

    fn count(&self, outcome: Outcome) -> u64 {
        self.0.outcomes[outcome as usize].load(Relaxed)
    }

    pub(crate) fn on_call(&self) {
        self.0.calls.fetch_add(1, Relaxed);
    }

    pub(crate) fn on_outcome(&self, outcome: Outcome) {
        self.0.outcomes[outcome as usize].fetch_add(1, Relaxed);
    }

    pub(crate) fn on_connected(&self) {
        self.0.connections.fetch_add(1, Relaxed);
        self.0.open_connections.fetch_add(1, Relaxed);
    }

    pub(crate) fn on_disconnected(&self) {
        self.0.open_connections.fetch_sub(1, Relaxed);
    }

    pub(crate) fn on_held(&self, len: usize) {
        self.0.bytes_held.fetch_add(len, Relaxed);
    }

    pub(crate) fn on_freed(&self, len: usize) {
        self.0.bytes_held.fetch_sub(len, Relaxed);
    }
}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Metrics")
            .field("calls", &self.calls())
            .field("succeeded", &self.succeeded())
            .field("failed", &self.failed())
            .field("cancelled", &self.cancelled())
            .field("timed_out", &self.timed_out())
            .field("connections", &self.connections())
            .field("open_connections", &self.open_connections())
            .field("bytes_held", &self.bytes_held())
            .finish()
    }
}
