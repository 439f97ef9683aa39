//! The running totals of each queue pair, and their sum for a device.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use crate::description::Counters;
use crate::sync::lock;

/// Only a completion queue's drainer adds to a total, so adding needs no read-modify-write.
#[derive(Default)]
pub(crate) struct Total(AtomicU64);

impl Total {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Ordering::Relaxed);
    }

    #[inline]
    fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// What one queue pair has done. [`Counters`] describes each total.
#[derive(Default)]
pub(crate) struct Stats {
    pub operations: Total,
    pub bytes: Total,
    pub doorbells: Total,
    pub failures: Total,
    pub receives: Total,
    pub received_bytes: Total,
    pub probes: Total,
    pub wake_ups: Total,
    /// Any thread may add to this one.
    pub stalls: AtomicU64,
    /// What a shared receive queue took for this queue pair, and has counted for the device. Any
    /// thread may add to these.
    pub shared_receives: AtomicU64,
    pub shared_received_bytes: AtomicU64,
}

impl Stats {
    pub fn add_to(&self, sum: &mut Counters) {
        for (sum, total) in [
            (&mut sum.operations, &self.operations),
            (&mut sum.bytes, &self.bytes),
            (&mut sum.doorbells, &self.doorbells),
            (&mut sum.failures, &self.failures),
            (&mut sum.receives, &self.receives),
            (&mut sum.received_bytes, &self.received_bytes),
            (&mut sum.probes, &self.probes),
            (&mut sum.wake_ups, &self.wake_ups),
        ] {
            *sum = sum.wrapping_add(total.get());
        }
        sum.stalls += self.stalls.load(Ordering::Relaxed);
    }
}

/// A queue pair, as far as it can tell how many of its slots are in use now.
pub(crate) trait SlotUsage: Send + Sync {
    fn add_slots_in_use(&self, sum: &mut Counters);
}

/// The stats of all of a device's queue pairs, past and present.
#[derive(Default)]
pub(crate) struct StatsRegistry(Mutex<Registered>);

#[derive(Default)]
struct Registered {
    /// By the address of the stats.
    live: BTreeMap<usize, (Arc<Stats>, Weak<dyn SlotUsage>)>,
    retired: Counters,
}

impl StatsRegistry {
    pub fn register(&self, stats: &Arc<Stats>, pair: Weak<dyn SlotUsage>) {
        lock(&self.0).live.insert(Arc::as_ptr(stats).addr(), (stats.clone(), pair));
    }

    /// Keeps the totals of a queue pair that is gone.
    pub fn retire(&self, stats: &Arc<Stats>) {
        let mut registered = lock(&self.0);
        registered.live.remove(&Arc::as_ptr(stats).addr());
        stats.add_to(&mut registered.retired);
    }

    pub fn sum(&self) -> Counters {
        let registered = lock(&self.0);
        let (mut sum, live) =
            (registered.retired, Vec::from_iter(registered.live.values().cloned()));
        // The loop may drop the last reference to a queue pair, which then takes this lock.
        drop(registered);
        for (stats, pair) in live {
            stats.add_to(&mut sum);
            pair.upgrade().inspect(|pair| pair.add_slots_in_use(&mut sum));
        }
        sum
    }
}
