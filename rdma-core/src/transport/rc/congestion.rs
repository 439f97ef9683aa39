//! The congestion controller, which limits the packets in flight.

const INITIAL_WINDOW: u64 = 32;
const MIN_WINDOW: u64 = 4;
const MAX_WINDOW: u64 = 256;

/// TCP Reno's slow start, additive increase and halving (RFC 5681), counted in packets.
pub(super) struct Reno {
    window: u64,
    slow_start_threshold: u64,
    /// Packets acknowledged since the window last grew in congestion avoidance.
    acknowledged: u64,
    /// Packets before this one were in flight when the window last shrank, so their loss does not
    /// shrink it again.
    recovery_end: u64,
}

impl Reno {
    pub fn new() -> Self {
        let (window, slow_start_threshold) = (INITIAL_WINDOW, MAX_WINDOW);
        Self { window, slow_start_threshold, acknowledged: 0, recovery_end: 0 }
    }

    pub fn window(&self) -> u64 {
        self.window
    }

    pub fn on_ack(&mut self, packets: u64) {
        if self.window < self.slow_start_threshold {
            self.window = (self.window + packets).min(self.slow_start_threshold);
            return;
        }
        self.acknowledged += packets;
        if self.acknowledged >= self.window {
            self.acknowledged = 0;
            self.window = (self.window + 1).min(MAX_WINDOW);
        }
    }

    /// Packet `lost` is missing, and all packets before `highest_sent` have been sent.
    pub fn on_loss(&mut self, lost: u64, highest_sent: u64) {
        if lost >= self.recovery_end {
            self.recovery_end = highest_sent;
            self.window = (self.window / 2).max(MIN_WINDOW);
            self.slow_start_threshold = self.window;
        }
    }
}

#[test]
fn the_window_halves_once_a_round_and_then_grows_by_one_a_round() {
    let mut reno = Reno::new();
    reno.on_ack(32);
    assert_eq!(reno.window(), 64);
    reno.on_loss(40, 96);
    reno.on_loss(95, 120);
    assert_eq!(reno.window(), 32);
    reno.on_ack(31);
    assert_eq!(reno.window(), 32);
    reno.on_ack(1);
    assert_eq!(reno.window(), 33);
    (1..10).for_each(|round| reno.on_loss(100 * round, 100 * round + 50));
    assert_eq!(reno.window(), MIN_WINDOW);
}
