//! Tells a queue's driver whether anybody needs it, and wakes it when somebody starts to.
//!
//! The driver is either a task, which sleeps with a waker, or an event loop, which blocks on a
//! descriptor. All flags and counts share one word, so that a request and the driver going to
//! sleep cannot miss each other.

use std::task::{Poll, Waker};

use super::primitive::{AtomicU64, AtomicWaker, Ordering};
use super::wake;

/// The lowest bits count the futures that are waiting.
const WAITERS: u64 = (1 << 28) - 1;
/// The task sleeps, and wants to be woken when a future starts to wait.
const WAKE_FOR_WAITER: u64 = 1 << 28;
/// The driver must take a turn whether or not anybody waits.
const KICKED: u64 = 1 << 29;
/// There are new results, which an event loop must take before it blocks.
const HAS_RESULTS: u64 = 1 << 30;
/// The event loop has been told that it may block.
const BLOCKED: u64 = 1 << 31;
/// The upper half counts, wrapping, the futures that have ever started to wait.
const ARRIVAL: u64 = 1 << 32;

#[derive(Default)]
pub(crate) struct DriverState {
    state: AtomicU64,
    task: AtomicWaker,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct WaiterCounts(u64);

impl WaiterCounts {
    pub fn has_waiters(self) -> bool {
        self.0 & WAITERS != 0
    }

    /// Whether a future has started to wait since `earlier`.
    pub fn has_new_waiter(self, earlier: Self) -> bool {
        self.0 / ARRIVAL != earlier.0 / ARRIVAL
    }
}

impl DriverState {
    /// Counts one more waiter, until the matching [`remove_waiter`](Self::remove_waiter).
    #[inline]
    pub fn add_waiter(&self) {
        if self.state.fetch_add(ARRIVAL + 1, Ordering::AcqRel) & WAKE_FOR_WAITER != 0 {
            self.state.fetch_and(!WAKE_FOR_WAITER, Ordering::AcqRel);
            wake(self.task.take());
        }
    }

    #[inline]
    pub fn remove_waiter(&self) {
        self.state.fetch_sub(1, Ordering::Relaxed);
    }

    /// Asks the driver for a turn. Returns whether the caller must wake the event loop.
    #[must_use]
    pub fn kick(&self) -> bool {
        let before = self.state.fetch_or(KICKED, Ordering::AcqRel);
        if before & KICKED == 0 {
            wake(self.task.take());
        }
        needs_waking(before)
    }

    /// Says that there are new results. Returns whether the caller must wake the event loop.
    #[must_use]
    pub fn announce_results(&self) -> bool {
        needs_waking(self.state.fetch_or(HAS_RESULTS, Ordering::Release))
    }

    pub fn counts(&self) -> WaiterCounts {
        WaiterCounts(self.state.load(Ordering::Relaxed))
    }

    /// Says that the task is awake, and will answer any kick made so far.
    pub fn begin_task_turn(&self) -> WaiterCounts {
        let flags = WAKE_FOR_WAITER | KICKED | BLOCKED;
        // A kick that this load misses stays set, and `poll_needed` finds it.
        WaiterCounts(match self.state.load(Ordering::Acquire) {
            state if state & flags == 0 => state,
            _ => self.state.fetch_and(!flags, Ordering::AcqRel),
        })
    }

    /// Pending if the task may sleep. A kick wakes it, and with `for_waiter` so does a future that
    /// starts to wait after `seen`.
    pub fn poll_needed(&self, waker: &Waker, seen: WaiterCounts, for_waiter: bool) -> Poll<()> {
        self.task.register(waker);
        let flag = if for_waiter { WAKE_FOR_WAITER } else { 0 };
        let now = self.state.fetch_or(flag, Ordering::AcqRel);
        let is_needed = now & KICKED != 0 || (for_waiter && WaiterCounts(now).has_new_waiter(seen));
        if is_needed { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Ends an event loop's turn, and returns whether it may block. It may if it `is_idle` and
    /// nobody has kicked it or announced results since its last turn ended.
    pub fn end_loop_turn(&self, is_idle: bool) -> bool {
        let may_block = |state| is_idle && state & (KICKED | HAS_RESULTS) == 0;
        let next = |state| {
            let cleared = state & !(KICKED | HAS_RESULTS | BLOCKED);
            Some(if may_block(state) { cleared | BLOCKED } else { cleared })
        };
        self.state.fetch_update(Ordering::Acquire, Ordering::Relaxed, next).is_ok_and(may_block)
    }
}

/// Whether the event loop blocks, and nobody has undertaken to wake it yet.
fn needs_waking(state: u64) -> bool {
    state & (BLOCKED | KICKED | HAS_RESULTS) == BLOCKED
}
