//! The congestion controller, which limits the packets in flight on a path.
//!
//! It is TCP Reno's additive increase and multiplicative decrease while a queue shows in the round
//! trip, and so shares a bottleneck as TCP does. Without a queue the path has room, and as in YeAH-TCP
//! the window grows fast, and a loss is put down to chance. A buffer may be too small to show, so
//! losses above a few percent count as congestion regardless.

use std::time::{Duration, Instant};

use super::rtt::RttEstimator;

const INITIAL_WINDOW: f64 = 32.0;
const MIN_WINDOW: f64 = 2.0;
/// No more packets than this lie between a queue pair's oldest unacknowledged one and its newest.
pub(super) const MAX_WINDOW: u64 = 32_768;
/// What a loss to congestion leaves of the window.
const REDUCTION: f64 = 0.75;
/// Without a queue, losses are congestion once they exceed this share of the delivered packets by
/// this many, and this share of the window again.
const TOLERATED_LOSS: f64 = 0.025;
const TOLERATED_EXCESS: f64 = 5.0;
/// Where a crowd keeps a queue full, a newcomer takes that queue for the path's own delay. Each has
/// a small window then, so the excess is also limited to this share of the window, and all are
/// treated alike.
const TOLERATED_EXCESS_SHARE: f64 = 1.0 / 16.0;
/// After congestion that no queue announced, growth stays slow for this many round trips.
const CAUTIOUS_ROUNDS: u32 = 16;
/// Slow start pauses while a queue shows, and ends after this many round trips with one.
const QUEUED_ROUNDS_IN_SLOW_START: u32 = 3;

pub(super) struct Controller {
    window: f64,
    /// How many packets the window grows by in a round trip, after slow start.
    step: f64,
    /// The round trips with a queue that slow start may still see. It has ended at 0.
    slow_start_rounds: u32,
    cautious_rounds: u32,
    /// The losses beyond the tolerated share (a one-sided CUSUM).
    excess_loss: f64,
    /// Packets that were sent before this did not have the benefit of the last reduction.
    reduced_at: Option<Instant>,
    round_start: Option<Instant>,
    delivered_in_round: u64,
    /// Whether the window held a sender back in this round trip, and in the one before.
    was_limiting: [bool; 2],
    /// How many packets fit in the socket buffer at the path's end.
    buffer: f64,
    /// How many packets the path has been seen to deliver within its own delay.
    bandwidth_delay: f64,
    /// A path within this host holds nothing but that buffer, so its window starts there.
    is_local: bool,
}

impl Controller {
    pub fn new(buffer: u64, is_local: bool) -> Self {
        let buffer = (buffer as f64).max(MIN_WINDOW);
        Self {
            window: if is_local { buffer } else { INITIAL_WINDOW.min(buffer) },
            step: 1.0,
            slow_start_rounds: QUEUED_ROUNDS_IN_SLOW_START,
            cautious_rounds: 0,
            excess_loss: 0.0,
            reduced_at: None,
            round_start: None,
            delivered_in_round: 0,
            was_limiting: [false; 2],
            buffer,
            bandwidth_delay: 0.0,
            is_local,
        }
    }

    #[inline]
    pub fn window(&self) -> u64 {
        self.window as u64
    }

    /// The packets a second that spread the window over a little less than a round trip.
    pub fn pacing_rate(&self, round_trip: Duration) -> f64 {
        let gain = if self.slow_start_rounds > 0 { 2.0 } else { 1.25 };
        gain * self.window / round_trip.as_secs_f64()
    }

    /// A sender had more than it was allowed to send. Only a window that is used may grow.
    #[inline]
    pub fn on_limiting(&mut self) {
        self.was_limiting[0] = true;
    }

    #[inline]
    pub fn on_delivered(&mut self, packets: u64, rtt: &RttEstimator, now: Instant) {
        self.excess_loss = (self.excess_loss - TOLERATED_LOSS * packets as f64).max(0.0);
        if self.is_local && self.window >= self.buffer {
            return;
        }
        let elapsed = now - *self.round_start.get_or_insert(now);
        if elapsed > rtt.smoothed() {
            self.end_round(elapsed, rtt);
            self.round_start = Some(now);
        }
        self.delivered_in_round += packets;
        if self.was_limiting == [false; 2] {
            return;
        }
        // More than the path and the peer's buffer hold would only wait in a queue, or overflow it.
        let is_doubling = self.slow_start_rounds > 0 && !rtt.has_queue();
        let gain = if self.slow_start_rounds > 0 { 4.0 } else { 2.0 };
        let limit = (self.buffer + gain * self.bandwidth_delay).min(MAX_WINDOW as f64);
        let growth = if is_doubling { 1.0 } else { self.step / self.window };
        self.window = (self.window + growth * packets as f64).min(limit.max(self.window));
    }

    fn end_round(&mut self, elapsed: Duration, rtt: &RttEstimator) {
        let delivered = std::mem::take(&mut self.delivered_in_round) as f64;
        let was_limiting = self.was_limiting[0];
        self.was_limiting = [false, was_limiting];
        if !was_limiting {
            return;
        }
        if !self.is_local {
            let sample = delivered * rtt.base().div_duration_f64(elapsed);
            self.bandwidth_delay = sample.max(0.95 * self.bandwidth_delay);
        }
        self.cautious_rounds = self.cautious_rounds.saturating_sub(1);
        if rtt.has_queue() {
            self.step = 1.0;
            self.slow_start_rounds = self.slow_start_rounds.saturating_sub(1);
        } else if self.cautious_rounds == 0 {
            self.step = (2.0 * self.step).clamp(self.window / 128.0, self.window / 8.0).max(1.0);
        }
    }

    /// Some packets are lost, the last of which was sent at `sent`.
    pub fn on_loss(&mut self, packets: u64, sent: Instant, rtt: &RttEstimator, now: Instant) {
        if self.reduced_at.is_some_and(|reduced_at| sent <= reduced_at) {
            return;
        }
        self.excess_loss += packets as f64;
        let tolerated = (TOLERATED_EXCESS + self.window * TOLERATED_LOSS)
            .min(self.window * TOLERATED_EXCESS_SHARE);
        if rtt.has_queue() || self.excess_loss > tolerated {
            self.reduce(REDUCTION, rtt, now);
        }
    }

    /// Packets that were reported lost have arrived after all.
    pub fn on_spurious_loss(&mut self, packets: u64) {
        self.excess_loss = (self.excess_loss - packets as f64).max(0.0);
    }

    /// A packet that was sent at `sent` has met congestion of unknown extent, which halves the window.
    pub fn on_congestion(&mut self, sent: Instant, rtt: &RttEstimator, now: Instant) {
        if self.reduced_at.is_some_and(|reduced_at| sent <= reduced_at) {
            return;
        }
        self.reduce(0.5, rtt, now);
    }

    fn reduce(&mut self, factor: f64, rtt: &RttEstimator, now: Instant) {
        self.window = (self.window * factor).max(MIN_WINDOW);
        self.cautious_rounds = if rtt.has_queue() { 2 } else { CAUTIOUS_ROUNDS };
        (self.step, self.slow_start_rounds, self.excess_loss) = (1.0, 0, 0.0);
        self.reduced_at = Some(now);
    }

    /// The path has been silent for so long that it may be another by now.
    pub fn restart(&mut self) {
        let window = self.window.min(INITIAL_WINDOW);
        *self = Self { window, ..Self::new(self.buffer as u64, self.is_local) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    /// A controller with a window of 100, on a path of 10 ms whose round trip is now `round_trip`.
    fn on_path(round_trip: Duration) -> (Controller, RttEstimator, Instant) {
        let (mut rtt, start) = (RttEstimator::default(), Instant::now());
        rtt.update(10 * MS, start);
        (1..4).for_each(|round| rtt.update(round_trip, start + round_trip * round));
        (Controller { window: 100.0, ..Controller::new(1000, false) }, rtt, start + 100 * MS)
    }

    #[test]
    fn a_loss_behind_a_queue_shrinks_the_window_once_a_round() {
        let (mut controller, rtt, now) = on_path(20 * MS);
        controller.on_loss(1, now - 20 * MS, &rtt, now);
        controller.on_loss(9, now - MS, &rtt, now + 19 * MS);
        assert_eq!(controller.window(), 75);
        controller.on_loss(1, now + MS, &rtt, now + 21 * MS);
        assert_eq!(controller.window(), 56);
    }

    #[test]
    fn without_a_queue_only_heavy_loss_shrinks_the_window() {
        for (delivered_per_loss, window) in [(50, 100), (20, 75)] {
            let (mut controller, rtt, now) = on_path(10 * MS);
            for _ in 0..100 {
                controller.on_delivered(delivered_per_loss, &rtt, now);
                controller.on_loss(1, now, &rtt, now);
            }
            assert_eq!(controller.window(), window);
        }
    }
}
