//! A requester's timer: when to probe, how long to wait for a receiver that is not ready, and when
//! to give up.

use std::time::{Duration, Instant};

use super::fault::Fault;
use super::rtt::{MAX_ACK_DELAY, RttEstimator};
use super::settings::Retries;
use crate::transport::deadline::earliest;
use crate::work::{Reason, Status};

/// However long the peer timeout, a peer that comes back is found this soon.
const MAX_TIMEOUT: Duration = Duration::from_secs(2);
/// A peer gets this many retries even if the peer timeout has passed, because it may have been
/// this process that was stopped.
const MIN_RETRIES: u32 = 6;
/// Each receiver-not-ready (RNR) NAK in a row doubles the wait that it asks for, up to one of these.
/// The first is for a limited number of retries, which should not take long to run out. The last is
/// for a peer that will announce its next receive anyway.
const MAX_COUNTED_RNR_WAIT: Duration = Duration::from_millis(10);
const MAX_RNR_WAIT: Duration = Duration::from_millis(250);
const MAX_CREDIT_WAIT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct LossRecovery {
    /// When to probe, or when the wait after an RNR NAK ends.
    deadline: Option<Instant>,
    /// When a packet that has been overtaken becomes overdue.
    pub loss_check: Option<Instant>,
    progress_at: Option<Instant>,
    /// Timeouts since the peer last answered, and the time of the first of them.
    timeouts: u32,
    first_timeout: Option<Instant>,
    is_stalled: bool,
    /// Waits for a receive since the last progress, and the least time that the peer has asked for.
    rnr_waits: u32,
    rnr_delay: Duration,
    is_in_rnr_wait: bool,
    peer_timeout: Duration,
    retries: Retries,
}

impl LossRecovery {
    pub fn new(peer_timeout: Duration, retries: Retries) -> Self {
        Self { peer_timeout, retries, ..Self::default() }
    }

    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        earliest(self.deadline, self.loss_check)
    }

    pub fn has_expired(&self, now: Instant) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= now)
    }

    /// A probe has gone unanswered too. Only probes are sent until the peer answers.
    #[inline]
    pub fn is_stalled(&self) -> bool {
        self.is_stalled
    }

    #[inline]
    pub fn is_in_rnr_wait(&self) -> bool {
        self.is_in_rnr_wait
    }

    /// Starts the timer unless it is running.
    #[inline]
    pub fn on_sent(&mut self, rtt: &RttEstimator, now: Instant) {
        if self.deadline.is_none() {
            self.deadline = Some(now + self.timeout(rtt, now));
        }
    }

    /// Packets have been delivered. `sample` is their round trip, unless they were sent twice.
    #[inline]
    pub fn on_progress(
        &mut self,
        sample: Option<Duration>,
        has_more: bool,
        rtt: &mut RttEstimator,
        now: Instant,
    ) {
        match sample {
            Some(sample) => rtt.update(sample, now),
            None if self.timeouts > 0 => {
                rtt.keep_backed_off(rtt.timeout(now).min(self.longest_timeout()) * 2);
            }
            None => {}
        }
        // The packets of a response arrive many at a time, and need to set the timer only once.
        let is_set = self.progress_at.replace(now) == Some(now)
            && self.timeouts == 0
            && !self.is_in_rnr_wait;
        self.on_answer();
        (self.is_in_rnr_wait, self.rnr_waits) = (false, 0);
        self.deadline = self.deadline.filter(|_| has_more && is_set);
        if has_more {
            self.on_sent(rtt, now);
        }
    }

    fn on_answer(&mut self) {
        (self.timeouts, self.first_timeout, self.is_stalled) = (0, None, false);
    }

    /// Nothing is in flight any more.
    pub fn stop(&mut self) {
        (self.deadline, self.loss_check) = (None, None);
    }

    /// Starts to wait for at least `delay`. Fails if the retries are used up.
    pub fn on_rnr_nak(&mut self, delay: Duration, now: Instant) -> Result<(), Fault> {
        let longest = match self.retries.on_rnr {
            Some(retries) if self.rnr_waits >= retries.into() => {
                return Err(Fault::of_send(Status::RNR_RETRY_EXCEEDED));
            }
            Some(_) => MAX_COUNTED_RNR_WAIT,
            None => MAX_RNR_WAIT,
        };
        self.on_answer();
        self.rnr_delay = delay;
        self.wait_for_receive(longest, now);
        Ok(())
    }

    /// Waits on after an RNR NAK, while the peer is asked for its credits. The wait leaves time for
    /// the answer.
    pub fn wait_for_credits(&mut self, rtt: &RttEstimator, now: Instant) {
        self.wait_for_receive(MAX_CREDIT_WAIT, now);
        self.deadline = self.deadline.max(Some(now + rtt.timeout(now)));
    }

    fn wait_for_receive(&mut self, longest: Duration, now: Instant) {
        let backed_off = (self.rnr_delay * (1 << self.rnr_waits.min(16))).min(longest);
        self.rnr_waits = self.rnr_waits.saturating_add(1);
        (self.is_in_rnr_wait, self.deadline) = (true, Some(now + self.rnr_delay.max(backed_off)));
    }

    pub fn end_rnr_wait(&mut self) {
        (self.is_in_rnr_wait, self.deadline) = (false, None);
    }

    /// The timer has expired, and stays stopped until the next packet. Fails if it is time to give
    /// up on the peer.
    pub fn on_timeout(&mut self, now: Instant) -> Result<(), Fault> {
        (self.timeouts, self.deadline) = (self.timeouts + 1, None);
        let silent_for = now - *self.first_timeout.get_or_insert(now);
        self.is_stalled = self.retries.on_timeout.is_some() || silent_for >= MAX_ACK_DELAY;
        let may_retry = match self.retries.on_timeout {
            Some(retries) => self.timeouts <= retries.into(),
            None => self.timeouts <= MIN_RETRIES || silent_for < self.peer_timeout,
        };
        if may_retry { Ok(()) } else { Err(Fault::peer_lost(Reason::Unstated)) }
    }

    #[inline]
    fn timeout(&self, rtt: &RttEstimator, now: Instant) -> Duration {
        match self.retries.on_timeout {
            Some(retries) => self.peer_timeout / (u32::from(retries) + 1),
            None if self.timeouts == 0 => rtt.timeout(now),
            None => {
                let backed_off = rtt.timeout(now) * (1 << self.timeouts.min(16));
                backed_off.min(self.longest_timeout().max(rtt.smoothed()))
            }
        }
    }

    /// Many tries must fit in the peer timeout, or heavy loss would be taken for a dead peer.
    fn longest_timeout(&self) -> Duration {
        MAX_TIMEOUT.min(self.peer_timeout / 16)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn recovery() -> (LossRecovery, RttEstimator, Instant) {
        let recovery = LossRecovery::new(Duration::from_secs(3600), Retries::default());
        (recovery, RttEstimator::default(), Instant::now())
    }

    #[test]
    fn a_long_peer_timeout_does_not_make_the_tries_rare() {
        let (mut recovery, rtt, now) = recovery();
        assert!((0..20).all(|_| recovery.on_timeout(now).is_ok()));
        assert_eq!(recovery.timeout(&rtt, now), MAX_TIMEOUT);
    }

    #[test]
    fn a_timeout_stays_backed_off_until_a_round_trip_is_measured() {
        let (mut recovery, mut rtt, now) = recovery();
        let initial = recovery.timeout(&rtt, now);
        recovery.on_timeout(now).unwrap();
        recovery.on_progress(None, false, &mut rtt, now);
        assert_eq!(recovery.timeout(&rtt, now), 2 * initial);
        recovery.on_progress(Some(Duration::from_millis(10)), false, &mut rtt, now);
        assert_eq!(recovery.timeout(&rtt, now), Duration::from_millis(30));
    }
}
