//! Whether the driver spins or sleeps when there is nothing to deliver.

use std::time::{Duration, Instant};

/// How a completion channel waits. Spinning yields to the runtime's other tasks at least every
/// 70 µs, and stops when no task is waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Wait {
    /// Sleep at once: the least CPU.
    Sleep,
    /// Spin for at most this long, then sleep. While spinning does not pay, most waits skip it.
    Adaptive(Duration),
    /// Never sleep while a task waits: the least latency, for a whole core.
    Spin,
}

/// Adaptive, for 100 µs.
impl Default for Wait {
    fn default() -> Self {
        Self::Adaptive(Duration::from_micros(100))
    }
}

impl Wait {
    pub(super) fn longest_spin(self) -> Duration {
        match self {
            Self::Sleep => Duration::ZERO,
            Self::Adaptive(limit) => limit,
            Self::Spin => Duration::MAX,
        }
    }
}

/// The most waits in a row that skip spinning.
const MAX_BACKOFF: u32 = 255;

/// Yielding to the runtime costs far more than polling the queue. After this many yields with no
/// completion, the driver polls for `SPIN_SLICE` between yields. The first yields come at once,
/// because the completion may depend on another task of this thread.
const IMMEDIATE_YIELDS: u32 = 2;
const SPIN_SLICE: Duration = Duration::from_micros(3);

enum Phase {
    NotStarted,
    Spinning { since: Instant },
    Finished,
}

pub(super) struct Spinner {
    wait: Wait,
    phase: Phase,
    /// How many waits skip spinning after the next spin that finds nothing. It doubles each time.
    backoff: u32,
    skips_left: u32,
    /// The yields since the last completion, or since the last task began to wait.
    yields: u32,
}

impl Spinner {
    pub fn new(wait: Wait) -> Self {
        Self { wait, phase: Phase::NotStarted, backoff: 0, skips_left: 0, yields: 0 }
    }

    pub fn on_progress(&mut self) {
        if matches!(self.phase, Phase::Spinning { .. }) {
            self.backoff = 0;
        }
        (self.phase, self.yields) = (Phase::NotStarted, 0);
    }

    pub fn on_new_waiter(&mut self) {
        self.yields = 0;
        if matches!(self.phase, Phase::Finished) {
            self.phase = Phase::NotStarted;
        }
    }

    /// Whether a new wait would start by spinning.
    pub fn would_spin(&self) -> bool {
        self.wait != Wait::Sleep && self.skips_left == 0
    }

    /// Whether waits start by spinning, and this one has not gone on to sleep.
    pub fn is_quick(&self) -> bool {
        self.would_spin() && !matches!(self.phase, Phase::Finished)
    }

    /// How long to go on polling before the next yield.
    pub fn next_slice(&mut self) -> Option<Duration> {
        self.yields = self.yields.saturating_add(1);
        (self.yields > IMMEDIATE_YIELDS).then_some(SPIN_SLICE)
    }

    pub fn keep_spinning(&mut self, now: impl FnOnce() -> Instant) -> bool {
        let Wait::Adaptive(limit) = self.wait else { return self.wait == Wait::Spin };
        self.phase = match self.phase {
            Phase::NotStarted if self.skips_left == 0 => Phase::Spinning { since: now() },
            Phase::NotStarted => {
                self.skips_left -= 1;
                Phase::Finished
            }
            Phase::Spinning { since } if now() - since < limit => return true,
            Phase::Spinning { .. } => {
                self.skips_left = self.backoff;
                self.backoff = (self.backoff * 2 + 1).min(MAX_BACKOFF);
                Phase::Finished
            }
            Phase::Finished => Phase::Finished,
        };
        matches!(self.phase, Phase::Spinning { .. })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One wait whose completion takes `delay`. Returns whether it spun at all.
    fn wait_once(spinner: &mut Spinner, delay: Duration) -> bool {
        let start = Instant::now();
        let spun = spinner.keep_spinning(|| start);
        spinner.keep_spinning(|| start + delay);
        spinner.on_progress();
        spun
    }

    #[test]
    fn spinning_backs_off_while_it_does_not_pay_and_returns_when_it_does() {
        let mut spinner = Spinner::new(Wait::default());
        let mut spins = |count, micros| {
            (0..count).filter(|_| wait_once(&mut spinner, Duration::from_micros(micros))).count()
        };
        assert_eq!(spins(100, 10), 100);
        assert!(spins(1000, 500) <= 12);
        assert!(spins(1000, 10) >= 1000 - MAX_BACKOFF as usize);
    }

    #[test]
    fn the_fixed_policies_never_change() {
        for (wait, spins) in [(Wait::Sleep, false), (Wait::Spin, true)] {
            let mut spinner = Spinner::new(wait);
            assert!((0..10).all(|_| wait_once(&mut spinner, Duration::from_secs(1)) == spins));
        }
    }
}
