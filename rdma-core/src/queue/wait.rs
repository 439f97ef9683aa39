//! Whether the driver spins or sleeps when there is nothing to deliver.

use std::time::{Duration, Instant};

/// How a completion channel waits. Spinning always yields to the runtime's other tasks, and stops
/// when no task is waiting.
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

/// The most waits in a row that skip spinning.
const MAX_PENALTY: u32 = 255;

/// A yield costs many polls, so a wait that has yielded this often in vain polls in stints. The
/// first yields come at once, since what is awaited may be up to another task of this thread.
const HASTY_YIELDS: u32 = 2;
const STINT: Duration = Duration::from_micros(3);

enum Phase {
    Fresh,
    Spinning { since: Instant },
    Spent,
}

pub(super) struct Spinner {
    wait: Wait,
    phase: Phase,
    /// Doubles with each spin in a row that came to nothing.
    penalty: u32,
    skips_left: u32,
    /// Since the last completion, or the last task that began to wait.
    yields: u32,
}

impl Spinner {
    pub fn new(wait: Wait) -> Self {
        Self { wait, phase: Phase::Fresh, penalty: 0, skips_left: 0, yields: 0 }
    }

    /// A completion arrived.
    pub fn progressed(&mut self) {
        if matches!(self.phase, Phase::Spinning { .. }) {
            self.penalty = 0;
        }
        (self.phase, self.yields) = (Phase::Fresh, 0);
    }

    /// A task began to wait.
    pub fn called(&mut self) {
        self.yields = 0;
        if matches!(self.phase, Phase::Spent) {
            self.phase = Phase::Fresh;
        }
    }

    /// Whether a new wait would start by spinning.
    pub fn is_keen(&self) -> bool {
        self.wait != Wait::Sleep && self.skips_left == 0
    }

    /// How long to go on polling before the next yield.
    pub fn stint(&mut self) -> Option<Duration> {
        self.yields = self.yields.saturating_add(1);
        (self.yields > HASTY_YIELDS).then_some(STINT)
    }

    pub fn keep_spinning(&mut self, now: impl FnOnce() -> Instant) -> bool {
        let Wait::Adaptive(limit) = self.wait else { return self.wait == Wait::Spin };
        self.phase = match self.phase {
            Phase::Fresh if self.skips_left == 0 => Phase::Spinning { since: now() },
            Phase::Fresh => {
                self.skips_left -= 1;
                Phase::Spent
            }
            Phase::Spinning { since } if now() - since < limit => return true,
            Phase::Spinning { .. } => {
                self.skips_left = self.penalty;
                self.penalty = (self.penalty * 2 + 1).min(MAX_PENALTY);
                Phase::Spent
            }
            Phase::Spent => Phase::Spent,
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
        spinner.progressed();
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
        assert!(spins(1000, 10) >= 1000 - MAX_PENALTY as usize);
    }

    #[test]
    fn the_fixed_policies_never_change() {
        for (wait, spins) in [(Wait::Sleep, false), (Wait::Spin, true)] {
            let mut spinner = Spinner::new(wait);
            assert!((0..10).all(|_| wait_once(&mut spinner, Duration::from_secs(1)) == spins));
        }
    }
}
