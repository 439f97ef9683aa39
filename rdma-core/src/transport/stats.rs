//! Counts the times that a requester had to go back, and the packets that were turned away.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::description::Drops;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Setback {
    Retransmission,
    NotReady,
    Corrupt,
    Stray,
    Shed,
    Refused,
}

#[derive(Default)]
pub(crate) struct Setbacks {
    counts: [AtomicU64; 6],
    /// Counts the same for many queue pairs.
    total: Option<&'static Self>,
}

impl Setbacks {
    pub const fn new(total: Option<&'static Self>) -> Self {
        Self { counts: [const { AtomicU64::new(0) }; _], total }
    }

    pub(crate) fn count(&self, setback: Setback) {
        self.counts[setback as usize].fetch_add(1, Ordering::Relaxed);
        self.total.inspect(|total| total.count(setback));
    }

    /// Retransmissions, and receiver-not-ready waits.
    pub fn get(&self) -> (u64, u64) {
        self.read([Setback::Retransmission, Setback::NotReady]).into()
    }

    pub fn drops(&self) -> Drops {
        let [corrupt, stray, shed, refused] =
            self.read([Setback::Corrupt, Setback::Stray, Setback::Shed, Setback::Refused]);
        Drops { corrupt, stray, shed, refused }
    }

    fn read<const N: usize>(&self, setbacks: [Setback; N]) -> [u64; N] {
        setbacks.map(|setback| self.counts[setback as usize].load(Ordering::Relaxed))
    }
}
