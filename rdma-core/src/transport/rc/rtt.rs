//! What a path's round trips say: how long to wait for an answer, and whether a queue has built up.

use std::time::{Duration, Instant};

/// The timeout until a round trip has been measured.
const INITIAL_TIMEOUT: Duration = Duration::from_millis(50);
/// A responder may delay an acknowledgement by a little less than this.
pub(super) const MAX_ACK_DELAY: Duration = Duration::from_millis(5);
/// For this long after a loss, a late acknowledgement is more likely lost than delayed.
const LOSSY_FOR: Duration = Duration::from_secs(1);
const MIN_LOSSY_SLACK: Duration = Duration::from_micros(100);
/// The path's own delay is the least round trip of one or two periods of this length, so that a
/// longer route is learnt.
const BASE_PERIOD: Duration = Duration::from_secs(10);
/// A queue counts once it adds a sixteenth to the path's own delay, within these bounds.
const MIN_QUEUE_DELAY: Duration = Duration::from_micros(500);
const MAX_QUEUE_DELAY: Duration = Duration::from_millis(8);

/// The least sample of the current period and the one before it.
#[derive(Clone, Copy)]
struct WindowedMin {
    current: Duration,
    previous: Duration,
    until: Instant,
}

impl WindowedMin {
    #[inline]
    fn update(&mut self, sample: Duration, period: impl FnOnce() -> Duration, now: Instant) {
        if now > self.until {
            *self = Self { current: sample, previous: self.current, until: now + period() };
        }
        self.current = self.current.min(sample);
    }

    fn get(&self) -> Duration {
        self.current.min(self.previous)
    }
}

#[derive(Clone, Copy)]
struct Measured {
    /// As in RFC 6298.
    smoothed: Duration,
    variation: Duration,
    base: WindowedMin,
    /// A thread that is scheduled late lengthens some round trips, but a queue lengthens all.
    recent: WindowedMin,
}

#[derive(Default)]
pub(super) struct RttEstimator {
    measured: Option<Measured>,
    /// A timeout that had to back off stays so until there is a fresh sample (Karn's algorithm).
    backed_off: Duration,
    lossy_until: Option<Instant>,
    /// The latest delivery was of a READ. Responses come in bursts, which wait for each other even on
    /// a path that has room.
    pub is_bursty: bool,
    /// How many quarters of the path's delay a packet may be overtaken by. It is 0 until a packet
    /// has been overtaken at all.
    reordering_quarters: u32,
}

impl RttEstimator {
    #[inline]
    pub fn update(&mut self, sample: Duration, now: Instant) {
        self.backed_off = Duration::ZERO;
        let Some(measured) = &mut self.measured else {
            let least = WindowedMin { current: sample, previous: sample, until: now };
            self.measured = Some(Measured {
                smoothed: sample,
                variation: sample / 2,
                base: WindowedMin { until: now + BASE_PERIOD, ..least },
                recent: least,
            });
            return;
        };
        measured.variation = (measured.variation * 3 + measured.smoothed.abs_diff(sample)) / 4;
        measured.smoothed = (measured.smoothed * 7 + sample) / 8;
        measured.base.update(sample, || BASE_PERIOD, now);
        measured.recent.update(sample, || measured.smoothed / 4, now);
    }

    /// Zero until a round trip has been measured, as is [`base`](Self::base).
    #[inline]
    pub fn smoothed(&self) -> Duration {
        self.measured.as_ref().map_or(Duration::ZERO, |measured| measured.smoothed)
    }

    /// The round trip with every queue empty, as far as is known.
    #[inline]
    pub fn base(&self) -> Duration {
        self.measured.as_ref().map_or(Duration::ZERO, |measured| measured.base.get())
    }

    /// Whether packets are waiting in a queue.
    #[inline]
    pub fn has_queue(&self) -> bool {
        self.measured.as_ref().is_some_and(|Measured { base, recent, .. }| {
            let threshold = (base.get() / 16).clamp(MIN_QUEUE_DELAY, MAX_QUEUE_DELAY);
            let burst = if self.is_bursty { base.get() / 4 } else { Duration::ZERO };
            recent.get() > base.get() + threshold + burst
        })
    }

    pub fn is_measured(&self) -> bool {
        self.measured.is_some()
    }

    pub fn is_clear(&self) -> bool {
        self.measured.is_some() && !self.has_queue()
    }

    /// How long to wait for an acknowledgement before the first probe.
    #[inline]
    pub fn timeout(&self, now: Instant) -> Duration {
        let from_samples = self.measured.as_ref().map_or(INITIAL_TIMEOUT, |measured| {
            let slack = match self.lossy_until.is_some_and(|until| now < until) {
                true => measured.smoothed.clamp(MIN_LOSSY_SLACK, MAX_ACK_DELAY),
                false => MAX_ACK_DELAY,
            };
            measured.smoothed + slack.max(measured.variation * 4)
        });
        from_samples.max(self.backed_off)
    }

    pub fn keep_backed_off(&mut self, timeout: Duration) {
        self.backed_off = timeout;
    }

    pub fn on_loss(&mut self, now: Instant) {
        self.lossy_until = Some(now + LOSSY_FOR);
    }

    /// How long to wait for a packet that a later one has overtaken (RFC 8985, 6.2).
    pub fn reordering_window(&self) -> Duration {
        (self.base() * self.reordering_quarters.max(1) / 4).min(self.smoothed())
    }

    pub fn has_seen_reordering(&self) -> bool {
        self.reordering_quarters > 0
    }

    /// A packet was overtaken. If `was_taken_for_lost`, the window did not allow for that.
    pub fn on_reordering(&mut self, was_taken_for_lost: bool) {
        let is_widened = was_taken_for_lost && self.reordering_window() < self.smoothed();
        self.reordering_quarters =
            (self.reordering_quarters + u32::from(is_widened)).clamp(1, 1024);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn a_queue_shows_only_when_every_recent_round_trip_is_long() {
        let (mut rtt, start) = (RttEstimator::default(), Instant::now());
        for at in 0..40 {
            rtt.update(MS * if at % 2 == 0 { 10 } else { 30 }, start + MS * at);
            assert!(rtt.is_clear());
        }
        (40..60).for_each(|at| rtt.update(MS * 20, start + MS * at));
        assert!(rtt.has_queue());
    }

    #[test]
    fn a_longer_route_becomes_the_base() {
        let (mut rtt, start) = (RttEstimator::default(), Instant::now());
        rtt.update(MS, start);
        (1..=22).for_each(|second| rtt.update(MS * 80, start + MS * 1000 * second));
        assert_eq!((rtt.base(), rtt.has_queue()), (MS * 80, false));
    }
}
