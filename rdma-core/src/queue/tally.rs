//! Counts completions for each queue pair, and sums them for the device.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::QueuePair;
use super::check::Summary;
use super::ledger::Ledger;
use crate::sync::{Kind, lock};
use crate::work::Report;
use crate::{Counters, Status};

/// Only the holder of the drain lock adds, so counting needs no read-modify-write.
#[derive(Default)]
struct Total(AtomicU64);

impl Total {
    #[inline]
    fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Ordering::Relaxed);
    }

    #[inline]
    fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

#[derive(Default)]
struct Totals {
    operations: Total,
    bytes: Total,
    failures: Total,
    receives: Total,
    received_bytes: Total,
    probes: Total,
    wake_ups: Total,
}

impl Totals {
    fn add_to(&self, sum: &mut Counters) {
        for (sum, total) in [
            (&mut sum.operations, &self.operations),
            (&mut sum.bytes, &self.bytes),
            (&mut sum.failures, &self.failures),
            (&mut sum.receives, &self.receives),
            (&mut sum.received_bytes, &self.received_bytes),
            (&mut sum.probes, &self.probes),
            (&mut sum.wake_ups, &self.wake_ups),
        ] {
            *sum = sum.wrapping_add(total.get());
        }
    }
}

/// One ledger's counts.
pub(super) struct Tally {
    totals: Arc<Totals>,
    /// For each slot, its bytes above its number of requests: a completion tells neither.
    sizes: Box<[AtomicU64]>,
    depths: (usize, usize),
    census: Arc<Census>,
}

impl Tally {
    /// `depths` are those of the send and the receive queue.
    pub fn new(census: &Arc<Census>, depths: (usize, usize)) -> Self {
        let sizes = (0..depths.0 + depths.1).map(|_| AtomicU64::new(0)).collect();
        Self { totals: Arc::default(), sizes, depths, census: census.clone() }
    }

    /// Call before the device gets the work.
    #[inline]
    pub fn posted(&self, slot: u16, Summary { requests, bytes, .. }: Summary) {
        self.sizes[usize::from(slot)].store(bytes << 16 | requests as u64, Ordering::Relaxed);
    }

    /// Call with a slot's last completion, before the slot is completed.
    #[inline(always)]
    pub fn completed(&self, slot: u16, kind: Kind, report: &Report) {
        let (totals, size) = (&*self.totals, self.sizes[usize::from(slot)].load(Ordering::Relaxed));
        match (kind, report.status() == Status::SUCCESS) {
            (Kind::Receive, true) => {
                totals.receives.add(1);
                totals.received_bytes.add(report.len.into());
            }
            (Kind::Probe, true) => totals.probes.add(1),
            (Kind::Receive | Kind::Probe, false) => {}
            (_, true) => {
                totals.operations.add(size & 0xffff);
                totals.bytes.add(size >> 16);
            }
            (_, false) => totals.failures.add(size & 0xffff),
        }
    }

    pub fn woke_the_queue(&self) {
        self.totals.wake_ups.add(1);
    }

    fn key(&self) -> usize {
        Arc::as_ptr(&self.totals).addr()
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        let mut rolls = lock(&self.census.0);
        rolls.live.remove(&self.key());
        self.totals.add_to(&mut rolls.retired);
    }
}

/// All of a device's tallies, past and present.
#[derive(Default)]
pub(crate) struct Census(Mutex<Rolls>);

#[derive(Default)]
struct Rolls {
    live: BTreeMap<usize, (Arc<Totals>, Weak<Ledger>)>,
    retired: Counters,
}

impl Census {
    pub(super) fn enrol(&self, ledger: &Arc<Ledger>) {
        let entry = (ledger.tally.totals.clone(), Arc::downgrade(ledger));
        lock(&self.0).live.insert(ledger.tally.key(), entry);
    }

    pub fn sum(&self) -> Counters {
        let rolls = lock(&self.0);
        let (mut sum, live) = (rolls.retired, Vec::from_iter(rolls.live.values().cloned()));
        // A ledger that ends below takes the lock.
        drop(rolls);
        for (totals, ledger) in live {
            totals.add_to(&mut sum);
            ledger.upgrade().inspect(|ledger| add_slots(ledger, &mut sum));
        }
        sum
    }
}

fn add_slots(ledger: &Ledger, sum: &mut Counters) {
    let (send_depth, receive_depth) = ledger.tally.depths;
    sum.send_slots_in_use += send_depth.saturating_sub(ledger.send_room.credits.available());
    sum.receive_slots_in_use +=
        receive_depth.saturating_sub(ledger.receive_room.credits.available());
}

impl QueuePair {
    /// What the queue pair has done so far. Only the embedded provider tells its retransmissions,
    /// receiver-not-ready waits and drops.
    pub fn counters(&self) -> Counters {
        let (retransmissions, rnr_waits) = self.0.provider.setbacks().unzip();
        let drops = self.0.provider.drops();
        let mut counters = Counters { retransmissions, rnr_waits, drops, ..Counters::default() };
        self.0.ledger.tally.totals.add_to(&mut counters);
        add_slots(&self.0.ledger, &mut counters);
        counters
    }
}
