//! Lets a future poll the device in place of sleeping, while it is the only one that waits.
//!
//! Sleeping, and being woken by a driver that spins, takes two task switches, which is longer than
//! a round trip through shared memory. But a future that polls keeps other tasks from running, and
//! its own siblings from being posted. So the driver allows it only after a run of waits that each
//! had the queue to themselves, and only for a short window at a time.
//!
//! Everything here is a hint. A race costs a little time, and never a wake-up.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// After this long, the next future sleeps, so that the runtime's other tasks and its I/O get a turn.
const WINDOW: Duration = Duration::from_micros(50);
/// The longest that one future polls.
const LONGEST_WAIT: Duration = Duration::from_micros(20);
/// How many lone waits in a row earn a window. The number doubles each time that polling does not
/// pay, and halves each time that it does.
const LONE_WAITS: std::ops::RangeInclusive<u32> = 16..=8192;

// The states of a window. Any greater value is the end of one that is in use, in nanoseconds.
const CLOSED: u64 = 0;
const EXPIRED: u64 = 1;
const MISSED: u64 = 2;
const OPEN: u64 = 3;

/// The part that the futures share.
pub(super) struct BusyPoll {
    window: AtomicU64,
    /// Counts, wrapping, the futures that have gone to sleep, and the tasks that drains have woken.
    sleeps: AtomicU32,
    wakes: AtomicU32,
    longest_wait: u64,
    epoch: Instant,
}

impl BusyPoll {
    /// `spin` is the longest that the queue's waiting policy spins.
    pub fn new(spin: Duration) -> Self {
        let (window, sleeps, wakes) = Default::default();
        let longest_wait = spin.min(LONGEST_WAIT).as_nanos() as u64;
        Self { window, sleeps, wakes, longest_wait, epoch: Instant::now() }
    }

    #[inline(always)]
    pub fn is_allowed(&self) -> bool {
        self.window.load(Relaxed) >= OPEN
    }

    #[inline(always)]
    pub fn on_sleep(&self) {
        self.sleeps.store(self.sleeps.load(Relaxed).wrapping_add(1), Relaxed);
    }

    #[inline(always)]
    pub fn on_wake(&self) {
        self.wakes.store(self.wakes.load(Relaxed).wrapping_add(1), Relaxed);
    }

    /// Calls `poll` until it returns true, for as long as that is allowed.
    #[inline(always)]
    pub fn run(&self, poll: impl FnMut() -> bool) {
        self.run_by(|| self.epoch.elapsed().as_nanos() as u64, poll);
    }

    #[inline(always)]
    fn run_by(&self, now: impl Fn() -> u64, mut poll: impl FnMut() -> bool) {
        /// Reading the clock costs about as much as a poll that finds nothing.
        const POLLS_PER_CLOCK: u32 = 4;
        let (start, wakes) = (now(), self.wakes.load(Relaxed));
        match self.window.load(Relaxed) {
            ..OPEN => return,
            OPEN => self.window.store(start + WINDOW.as_nanos() as u64, Relaxed),
            end if start >= end => return self.window.store(EXPIRED, Relaxed),
            _ => {}
        }
        for polls in 1_u32.. {
            let is_done = poll();
            let is_late = || polls % POLLS_PER_CLOCK == 0 && now() - start >= self.longest_wait;
            if self.wakes.load(Relaxed) != wakes || (!is_done && is_late()) {
                return self.window.store(MISSED, Relaxed);
            } else if is_done {
                return;
            }
        }
    }
}

/// The driver's part, which decides when to open a window.
pub(super) struct BusyPollPolicy {
    sleeps: u32,
    lone_waits: u32,
    needed: u32,
}

impl BusyPollPolicy {
    pub fn new() -> Self {
        Self { sleeps: 0, lone_waits: 0, needed: *LONE_WAITS.start() }
    }

    /// Call this whenever something has been delivered. `was_quick` means that the driver would
    /// spin, and has not had to sleep for it.
    #[inline]
    pub fn on_progress(&mut self, shared: &BusyPoll, was_quick: bool) {
        let sleeps = shared.sleeps.load(Relaxed);
        let sleepers = sleeps.wrapping_sub(std::mem::replace(&mut self.sleeps, sleeps));
        if sleepers == 0 {
            return;
        }
        let (window, is_lone) = (shared.window.load(Relaxed), was_quick && sleepers == 1);
        if window == MISSED || (window != CLOSED && !is_lone) {
            (self.lone_waits, self.needed) = (0, (2 * self.needed).min(*LONE_WAITS.end()));
        } else if window == EXPIRED {
            self.needed = (self.needed / 2).max(*LONE_WAITS.start());
        } else {
            self.lone_waits = if is_lone { self.needed.min(self.lone_waits + 1) } else { 0 };
        }
        shared.window.store(if self.lone_waits >= self.needed { OPEN } else { CLOSED }, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// A queue on which each poll takes a microsecond.
    struct Queue(BusyPoll, BusyPollPolicy, Cell<u64>);

    impl Queue {
        fn new() -> Self {
            Self(BusyPoll::new(Duration::MAX), BusyPollPolicy::new(), Cell::new(0))
        }

        /// `futures` wait at once, and each needs `polls`. Returns how many polls they made.
        fn wait(&mut self, futures: u32, polls: u64, wakes_another: bool) -> u64 {
            let (Self(shared, policy, clock), mut total) = (self, 0);
            for _ in 0..futures {
                let mut made = 0;
                let poll = || {
                    clock.set(clock.get() + 1000);
                    wakes_another.then(|| shared.on_wake());
                    made += 1;
                    made == polls
                };
                shared.run_by(|| clock.get(), poll);
                (made < polls).then(|| shared.on_sleep());
                total += made;
            }
            policy.on_progress(shared, true);
            total
        }

        fn polls_in(&mut self, waits: u32, futures: u32, polls: u64, wakes_another: bool) -> u64 {
            (0..waits).map(|_| self.wait(futures, polls, wakes_another)).sum()
        }
    }

    #[test]
    fn a_lone_future_polls_but_sleeps_once_in_each_window() {
        let mut queue = Queue::new();
        assert_eq!(queue.polls_in(16, 1, 2, false), 0);
        assert_eq!(queue.polls_in(26 * 10, 1, 2, false), 25 * 10 * 2);
    }

    #[test]
    fn futures_that_wait_together_never_poll() {
        let mut queue = Queue::new();
        for _ in 0..100 {
            assert_eq!(queue.polls_in(4, 1, 2, false) + queue.wait(8, 2, false), 0);
        }
    }

    #[test]
    fn polling_backs_off_while_it_does_not_pay_and_returns_when_it_does() {
        for (polls, wakes_another) in [(1000, false), (2, true)] {
            let mut queue = Queue::new();
            assert!(queue.polls_in(20_000, 1, polls, wakes_another) <= 10 * 20);
            assert!(queue.polls_in(20_000, 1, 2, false) >= 20_000);
        }
    }
}
