//! Tells a channel's driver whether anybody needs it, and wakes it when somebody starts to.

use std::task::{Poll, Waker};

use super::primitive::{AtomicU64, AtomicWaker, Ordering};

// One word, so that an arrival and the driver going to sleep cannot miss each other.
const WAITERS: u64 = (1 << 30) - 1;
/// The driver sleeps and wants to be woken by the next arrival.
const ON_CALL: u64 = 1 << 30;
/// The driver must take a turn whether or not anybody waits.
const KICKED: u64 = 1 << 31;
/// Arrivals ever, wrapping, in the upper half.
const ARRIVAL: u64 = 1 << 32;

#[derive(Default)]
pub(crate) struct Demand {
    state: AtomicU64,
    driver: AtomicWaker,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct DemandSnapshot(u64);

impl DemandSnapshot {
    pub fn has_waiters(self) -> bool {
        self.0 & WAITERS != 0
    }

    pub fn arrivals(self) -> u64 {
        self.0 / ARRIVAL
    }
}

impl Demand {
    /// Counts one more waiter, until the matching [`leave`](Self::leave).
    #[inline]
    pub fn enter(&self) {
        if self.state.fetch_add(ARRIVAL + 1, Ordering::AcqRel) & ON_CALL != 0 {
            self.state.fetch_and(!ON_CALL, Ordering::AcqRel);
            self.driver.wake();
        }
    }

    #[inline]
    pub fn leave(&self) {
        self.state.fetch_sub(1, Ordering::Relaxed);
    }

    pub fn kick(&self) {
        if self.state.fetch_or(KICKED, Ordering::AcqRel) & KICKED == 0 {
            self.driver.wake();
        }
    }

    pub fn snapshot(&self) -> DemandSnapshot {
        DemandSnapshot(self.state.load(Ordering::Relaxed))
    }

    /// The driver is awake, and will answer any kick made so far.
    pub fn begin_turn(&self) -> DemandSnapshot {
        DemandSnapshot(self.state.fetch_and(!(ON_CALL | KICKED), Ordering::AcqRel))
    }

    /// Pending if the driver may sleep. A kick wakes it; so does an arrival after `seen` when it
    /// is `on_call`.
    pub fn poll_called(&self, waker: &Waker, seen: DemandSnapshot, on_call: bool) -> Poll<()> {
        self.driver.register(waker);
        let now = self.state.fetch_or(if on_call { ON_CALL } else { 0 }, Ordering::AcqRel);
        let arrived = DemandSnapshot(now).arrivals() != seen.arrivals();
        if now & KICKED != 0 || (on_call && arrived) { Poll::Ready(()) } else { Poll::Pending }
    }
}
