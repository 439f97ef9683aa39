//! How much a requester sends before it hears back, and how long it waits.

use std::time::{Duration, Instant};

use crate::options::QueuePairOptions;

/// The packets that may be unacknowledged: halved on loss, and regrown as TCP does.
pub(crate) struct Window {
    size: u64,
    threshold: u64,
    acknowledged: u64,
}

impl Window {
    const MIN: u64 = 4;
    const MAX: u64 = 256;

    pub fn new() -> Self {
        Self { size: 32, threshold: Self::MAX, acknowledged: 0 }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn grow(&mut self, packets: u64) {
        if self.size < self.threshold {
            self.size = (self.size + packets).min(self.threshold);
            return;
        }
        self.acknowledged += packets;
        if self.acknowledged >= self.size {
            self.acknowledged = 0;
            self.size = (self.size + 1).min(Self::MAX);
        }
    }

    pub fn shrink(&mut self) {
        self.size = (self.size / 2).max(Self::MIN);
        self.threshold = self.size;
    }
}

/// The retransmission timeout (RFC 6298), and when to stop trying.
pub(crate) struct Timeout {
    /// The smoothed round trip and its variation.
    estimate: Option<(Duration, Duration)>,
    expiries: u32,
    first_expiry: Option<Instant>,
    patience: Duration,
    /// The user's retry count. The tries then divide the patience evenly, as on an adapter.
    retries: Option<u8>,
}

impl Timeout {
    /// Above the time for which a responder holds an acknowledgement back.
    const MIN: Duration = Duration::from_millis(5);
    const INITIAL: Duration = Duration::from_millis(50);
    /// However patient the user, a peer that comes back is found this soon.
    const MAX: Duration = Duration::from_secs(2);

    pub fn new(patience: Duration, retries: Option<u8>) -> Self {
        Self { estimate: None, expiries: 0, first_expiry: None, patience, retries }
    }

    pub fn measure(&mut self, round_trip: Duration) {
        self.estimate =
            Some(self.estimate.map_or((round_trip, round_trip / 2), |(mean, spread)| {
                ((mean * 7 + round_trip) / 8, (spread * 3 + mean.abs_diff(round_trip)) / 4)
            }));
    }

    pub fn duration(&self) -> Duration {
        if let Some(retries) = self.retries {
            return self.patience / (u32::from(retries) + 1);
        }
        let base = self.estimate.map_or(Self::INITIAL, |(mean, spread)| mean + spread * 4);
        // Many tries fit in the patience, so that heavy loss is not taken for a dead peer.
        (base.max(Self::MIN) * (1 << self.expiries.min(16))).min(Self::MAX.min(self.patience / 16))
    }

    /// Whether the last thing to happen was a timeout.
    pub fn has_expired(&self) -> bool {
        self.expiries > 0
    }

    pub fn heard_from_peer(&mut self) {
        (self.expiries, self.first_expiry) = (0, None);
    }

    /// Returns whether to try again. Tries count as well as time: this process may have been
    /// the one that was stopped.
    pub fn expire(&mut self, now: Instant) -> bool {
        self.expiries += 1;
        if let Some(retries) = self.retries {
            return self.expiries <= retries.into();
        }
        let silent_for = now - *self.first_expiry.get_or_insert(now);
        self.expiries <= QueuePairOptions::RETRIES.into() || silent_for < self.patience
    }
}

#[test]
fn great_patience_does_not_make_the_tries_rare() {
    let (mut timeout, now) = (Timeout::new(Duration::from_secs(3600), None), Instant::now());
    assert!((0..20).all(|_| timeout.expire(now)));
    assert_eq!(timeout.duration(), Timeout::MAX);
}
