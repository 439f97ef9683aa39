//! Counts the times that a requester had to go back.

use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Clone, Copy)]
pub(super) enum Setback {
    Retransmission,
    NotReady,
}

#[derive(Default)]
pub(crate) struct Setbacks {
    counts: [AtomicU64; 2],
    /// Counts the same for many queue pairs.
    total: Option<&'static Self>,
}

impl Setbacks {
    pub const fn new(total: Option<&'static Self>) -> Self {
        Self { counts: [const { AtomicU64::new(0) }; 2], total }
    }

    pub(super) fn count(&self, setback: Setback) {
        self.counts[setback as usize].fetch_add(1, Ordering::Relaxed);
        self.total.inspect(|total| total.count(setback));
    }

    /// Retransmissions, and receiver-not-ready waits.
    pub fn get(&self) -> (u64, u64) {
        self.counts.each_ref().map(|count| count.load(Ordering::Relaxed)).into()
    }
}
