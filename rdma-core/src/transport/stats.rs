//! Counts retransmissions, receiver-not-ready waits and dropped packets.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::description::{Counters, Drops};

/// The last four are the reasons for dropping a packet, as [`Drops`] describes them.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Counter {
    Retransmission,
    RnrWait,
    Corrupt,
    Stray,
    Shed,
    Refused,
}

#[derive(Default)]
pub(crate) struct TransportStats {
    counts: [AtomicU64; 6],
    /// The device's totals, to which everything that is counted here is added too.
    parent: Option<&'static Self>,
}

impl TransportStats {
    pub const fn new(parent: Option<&'static Self>) -> Self {
        Self { counts: [const { AtomicU64::new(0) }; _], parent }
    }

    pub fn count(&self, counter: Counter) {
        self.counts[counter as usize].fetch_add(1, Ordering::Relaxed);
        self.parent.inspect(|parent| parent.count(counter));
    }

    pub fn report(&self, counters: &mut Counters) {
        let [retransmissions, rnr_waits, corrupt, stray, shed, refused] =
            self.counts.each_ref().map(|count| count.load(Ordering::Relaxed));
        (counters.retransmissions, counters.rnr_waits) = (Some(retransmissions), Some(rnr_waits));
        counters.drops = Some(Drops { corrupt, stray, shed, refused });
    }
}
