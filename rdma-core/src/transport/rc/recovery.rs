//! Loss recovery: the round-trip estimate, the retransmission timer, and waiting for a receiver that
//! is not ready.

use std::time::{Duration, Instant};

use super::fault::Fault;
use super::settings::Retries;
use crate::work::{Reason, Status};

/// The shortest timeout is longer than a responder delays an acknowledgement.
const MIN_TIMEOUT: Duration = Duration::from_millis(5);
const INITIAL_TIMEOUT: Duration = Duration::from_millis(50);
/// However long the peer timeout, a peer that comes back is found this soon.
const MAX_TIMEOUT: Duration = Duration::from_secs(2);
/// A peer gets this many retries even if the peer timeout has passed, because it may have been
/// this process that was stopped.
const MIN_RETRIES: u32 = 6;
/// Each RNR NAK in a row doubles the wait that it asks for, up to this.
const MAX_RNR_BACKOFF: Duration = Duration::from_millis(10);

/// The smoothed round trip and its variation (RFC 6298).
#[derive(Default)]
struct RttEstimator(Option<(Duration, Duration)>);

impl RttEstimator {
    fn update(&mut self, sample: Duration) {
        self.0 = Some(self.0.map_or((sample, sample / 2), |(smoothed, variation)| {
            ((smoothed * 7 + sample) / 8, (variation * 3 + smoothed.abs_diff(sample)) / 4)
        }));
    }

    fn timeout(&self) -> Duration {
        let timeout = |(smoothed, variation): (Duration, Duration)| smoothed + variation * 4;
        self.0.map_or(INITIAL_TIMEOUT, timeout).max(MIN_TIMEOUT)
    }
}

#[derive(Default)]
pub(super) struct LossRecovery {
    rtt: RttEstimator,
    /// The one packet whose round trip is being measured, and when it was sent.
    timed_packet: Option<(u64, Instant)>,
    /// When the retransmission timer expires, or the wait after an RNR NAK ends.
    deadline: Option<Instant>,
    /// Timeouts since the peer last answered, and the time of the first of them.
    timeouts: u32,
    first_timeout: Option<Instant>,
    /// RNR NAKs since the last progress.
    rnr_naks: u32,
    is_in_rnr_wait: bool,
    /// Sending has gone back to the oldest packet since the last progress.
    has_gone_back: bool,
    peer_timeout: Duration,
    retries: Retries,
}

impl LossRecovery {
    pub fn new(peer_timeout: Duration, retries: Retries) -> Self {
        Self { peer_timeout, retries, ..Self::default() }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// After a timeout, one packet at a time is sent until the peer answers.
    pub fn is_probing(&self) -> bool {
        self.timeouts > 0
    }

    pub fn is_in_rnr_wait(&self) -> bool {
        self.is_in_rnr_wait
    }

    pub fn has_gone_back(&self) -> bool {
        self.has_gone_back
    }

    /// A packet can be timed only if it asks for an acknowledgement and is being sent for the first
    /// time (Karn's rule).
    #[inline]
    pub fn on_sent(&mut self, packet: u64, can_be_timed: bool, now: Instant) {
        if can_be_timed {
            self.timed_packet.get_or_insert((packet, now));
        }
        if self.deadline.is_none() {
            self.deadline = Some(now + self.timeout());
        }
    }

    /// Every packet before `unacked` has now been acknowledged.
    #[inline]
    pub fn on_ack(&mut self, unacked: u64, has_more_in_flight: bool, now: Instant) {
        if let Some((_, sent)) = self.timed_packet.take_if(|(packet, _)| *packet < unacked) {
            self.rtt.update(now - sent);
        }
        (self.timeouts, self.first_timeout) = (0, None);
        (self.has_gone_back, self.is_in_rnr_wait, self.rnr_naks) = (false, false, 0);
        self.deadline = has_more_in_flight.then(|| now + self.timeout());
    }

    /// Everything in flight is about to be sent again.
    pub fn on_go_back(&mut self) {
        (self.has_gone_back, self.timed_packet, self.deadline) = (true, None, None);
    }

    /// Starts to wait for at least `delay`. Fails if the retries are used up.
    pub fn on_rnr_nak(&mut self, delay: Duration, now: Instant) -> Result<(), Fault> {
        if self.retries.on_rnr.is_some_and(|retries| self.rnr_naks >= retries.into()) {
            return Err(Fault::of_send(Status::RNR_RETRY_EXCEEDED));
        }
        (self.timeouts, self.first_timeout) = (0, None);
        let backed_off = (delay * (1 << self.rnr_naks.min(10))).min(MAX_RNR_BACKOFF);
        self.rnr_naks += 1;
        (self.is_in_rnr_wait, self.deadline) = (true, Some(now + delay.max(backed_off)));
        Ok(())
    }

    pub fn end_rnr_wait(&mut self) {
        (self.is_in_rnr_wait, self.deadline) = (false, None);
    }

    /// The retransmission timer has expired. Fails if it is time to give up on the peer.
    pub fn on_timeout(&mut self, now: Instant) -> Result<(), Fault> {
        self.timeouts += 1;
        let silent_for = now - *self.first_timeout.get_or_insert(now);
        let may_retry = match self.retries.on_timeout {
            Some(retries) => self.timeouts <= retries.into(),
            None => self.timeouts <= MIN_RETRIES || silent_for < self.peer_timeout,
        };
        if may_retry { Ok(()) } else { Err(Fault::peer_lost(Reason::Unstated)) }
    }

    fn timeout(&self) -> Duration {
        if let Some(retries) = self.retries.on_timeout {
            return self.peer_timeout / (u32::from(retries) + 1);
        }
        // Many tries must fit in the peer timeout, or heavy loss would be taken for a dead peer.
        let longest = MAX_TIMEOUT.min(self.peer_timeout / 16);
        (self.rtt.timeout() * (1 << self.timeouts.min(16))).min(longest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn recovery() -> LossRecovery {
        LossRecovery::new(Duration::from_secs(3600), Retries::default())
    }

    #[test]
    fn a_long_peer_timeout_does_not_make_the_tries_rare() {
        let (mut recovery, now) = (recovery(), Instant::now());
        assert!((0..20).all(|_| recovery.on_timeout(now).is_ok()));
        assert_eq!(recovery.timeout(), MAX_TIMEOUT);
    }

    #[test]
    fn only_a_packet_that_was_sent_once_gives_a_round_trip() {
        let (mut recovery, now, rtt) = (recovery(), Instant::now(), Duration::from_millis(10));
        recovery.on_sent(0, true, now);
        recovery.on_go_back();
        recovery.on_ack(1, false, now + rtt);
        assert_eq!((recovery.timeout(), recovery.deadline()), (INITIAL_TIMEOUT, None));
        recovery.on_sent(1, true, now);
        recovery.on_ack(2, true, now + rtt);
        assert_eq!(recovery.deadline(), Some(now + rtt + 3 * rtt));
    }
}
