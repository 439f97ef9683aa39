//! Spreads a window over its round trip, so that a long path's packets do not leave in one burst.

use std::time::{Duration, Instant};

/// The longest burst, as the time that it would take at the pacing rate. A timer can be late by
/// this much without costing throughput, and a shorter round trip needs no pacing.
pub(super) const MAX_BURST: Duration = Duration::from_millis(2);
/// However slow the path, a message of this many packets leaves at once after a pause.
const MIN_BURST_PACKETS: f64 = 32.0;
/// A sender that has to wait collects this much time's packets, which then share a system call.
const QUANTUM: Duration = Duration::from_micros(500);

/// A token bucket, counted in packets. A READ request can overdraw it.
#[derive(Default)]
pub(super) struct Pacer {
    tokens: f64,
    refilled_at: Option<Instant>,
    /// The sender was last told to wait.
    is_holding_back: bool,
}

impl Pacer {
    /// Returns how many packets may leave now at `rate` a second, or else when to ask again.
    pub fn allowance(&mut self, rate: f64, is_idle: bool, now: Instant) -> Result<u64, Instant> {
        let quantum = (rate * QUANTUM.as_secs_f64()).max(1.0);
        // Time in which the window was full earns no burst, which a small buffer would drop.
        let capacity = match (is_idle, self.is_holding_back) {
            (true, _) => (rate * MAX_BURST.as_secs_f64()).max(MIN_BURST_PACKETS),
            (false, true) => (rate * MAX_BURST.as_secs_f64()).max(2.0 * quantum),
            (false, false) => self.tokens.max(quantum + 1.0),
        };
        let earned = self.refilled_at.map_or(capacity, |then| rate * (now - then).as_secs_f64());
        self.tokens = (self.tokens + earned).min(capacity);
        self.refilled_at = self.refilled_at.max(Some(now));
        self.is_holding_back = self.tokens < quantum;
        if !self.is_holding_back {
            return Ok(self.tokens as u64);
        }
        let wait = Duration::from_secs_f64((quantum - self.tokens) / rate);
        Err(now + wait + Duration::from_micros(1))
    }

    pub fn on_sent(&mut self, packets: u64) {
        self.tokens -= packets as f64;
    }
}

#[test]
fn a_burst_is_followed_by_the_steady_rate() {
    let (mut pacer, start) = (Pacer::default(), Instant::now());
    let (mut now, mut bursts) = (start, Vec::new());
    while now - start < Duration::from_millis(100) {
        match pacer.allowance(100_000.0, bursts.is_empty(), now) {
            Ok(packets) => pacer.on_sent(*bursts.push_mut(packets)),
            Err(later) => now = later,
        }
    }
    assert_eq!(bursts[..3], [200, 50, 50]);
    assert!((10_100..=10_200).contains(&bursts.iter().sum::<u64>()));
}
