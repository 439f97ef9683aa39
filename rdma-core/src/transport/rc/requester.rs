//! The sending half of a reliable connection. It passes each event to the send queue, the
//! scoreboard, the timer and the path's congestion controller, none of which knows the others.
//!
//! A peer that acknowledges selectively is sent only what was lost. With any other, the requester
//! goes back to the oldest unacknowledged packet, as the standard has it.

use std::time::Instant;

use super::congestion::MAX_WINDOW;
use super::fault::Fault;
use super::path::Path;
use super::recovery::LossRecovery;
use super::scoreboard::{Attempt, Delivery, Scoreboard};
use super::send_queue::SendQueue;
use super::settings::PairSettings;
use crate::transport::output::Output;
use crate::transport::send_batch::SendBatch;
use crate::transport::stats::Counter;
use crate::wire::extensions::SackBlock;
use crate::wire::roce::{Nak, Syndrome, rnr_delay};
use crate::work::{Reason, Status};

/// A long message asks for an acknowledgement after this many packets, to keep the window moving.
const ACK_INTERVAL: u64 = 16;
/// Within one host, more packets in flight than this would only leave the cache before their turn.
const MAX_LOCAL_WINDOW: u64 = 256;

/// Why [`Requester::transmit`] stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stop {
    /// Nothing more can be sent until a request is posted, the peer answers or a timer expires.
    Idle,
    QuotaUsed,
    BatchFull,
}

/// One packet that the timer has called for, which no window holds back.
#[derive(Clone, Copy)]
enum Probe {
    /// The last packet that is missing. Its answer shows what else is.
    Tail,
    /// The oldest packet, after going back.
    Oldest,
    /// An empty duplicate, whose acknowledgement has the peer's credits.
    Credits,
}

pub(super) struct Requester {
    pub queue: SendQueue,
    pub recovery: LossRecovery,
    scoreboard: Scoreboard,
    probe: Option<Probe>,
    /// Only one packet is sent until there is progress, since the peer would probably drop more.
    is_tentative: bool,
    has_asked_for_credits: bool,
}

impl Requester {
    pub fn new(settings: &PairSettings) -> Self {
        Self {
            queue: SendQueue::new(settings),
            recovery: LossRecovery::new(settings.local.peer_timeout, settings.retries),
            scoreboard: Scoreboard::new(
                settings.local.reserved(settings.local.send_depth.min(MAX_LOCAL_WINDOW as usize)),
            ),
            probe: None,
            is_tentative: false,
            has_asked_for_credits: false,
        }
    }

    /// The packets that take up the path's window. A stalled queue pair's do not, so that one whose
    /// peer is gone does not hold up the others.
    #[inline]
    pub fn in_flight(&self) -> u64 {
        if self.recovery.is_stalled() { 0 } else { self.scoreboard.in_flight() }
    }

    /// Sends the probe if one is due.
    #[inline]
    pub fn send_probe(
        &mut self,
        settings: &PairSettings,
        path: &Path,
        batch: &mut SendBatch,
        now: Instant,
    ) {
        match self.probe.take() {
            None => {}
            Some(Probe::Credits) => self.queue.send_empty_duplicate(settings, batch),
            Some(Probe::Oldest) => _ = self.transmit(settings, path, &mut 1, batch, now),
            Some(Probe::Tail) if self.queue.outstanding() > 0 => {
                let number = self.scoreboard.probe();
                let sent = self.queue.resend(number..number + 1, settings, batch);
                self.scoreboard.on_resent(sent, Attempt::Repeat, now);
                self.recovery.on_sent(&path.rtt, now);
            }
            Some(Probe::Tail) => {}
        }
    }

    /// Sends lost packets and then new ones, while `quota` lasts and the peer's credits allow. A READ
    /// costs the packets of its response, and may cost more than is left.
    #[inline]
    pub fn transmit(
        &mut self,
        settings: &PairSettings,
        path: &Path,
        quota: &mut i64,
        batch: &mut SendBatch,
        now: Instant,
    ) -> Stop {
        let Self { queue, recovery, scoreboard, .. } = self;
        while let Some(lost) = scoreboard.next_lost().filter(|_| !recovery.is_stalled()) {
            if let Some(stop) = must_stop(*quota, batch) {
                return stop;
            }
            let sent = queue.resend(lost, settings, batch);
            *quota -= (sent.end - sent.start) as i64;
            settings.local.stats.count(Counter::Retransmission);
            scoreboard.on_resent(sent, Attempt::Repair, now);
        }
        let most_outstanding = match self.is_tentative || recovery.is_stalled() {
            true => 1,
            false if path.is_local => MAX_LOCAL_WINDOW,
            false => MAX_WINDOW,
        };
        while !recovery.is_in_rnr_wait()
            && queue.outstanding() < most_outstanding
            && let Some(packet) = queue.peek(settings, path.read_chunk())
        {
            // With nothing in flight no answer is coming to unblock the packet, so it goes anyway.
            if packet.is_blocked && queue.outstanding() > 0 {
                break;
            } else if let Some(stop) = must_stop(*quota, batch) {
                return stop;
            }
            *quota -= packet.count as i64;
            let number = queue.next_to_send;
            let must_wait_after = *quota <= 0 || queue.outstanding() + 1 == most_outstanding;
            let ends_interval = (number + packet.count).is_multiple_of(ACK_INTERVAL);
            let ack_request = packet.is_last || packet.is_read || must_wait_after || ends_interval;
            let attempt =
                if number < queue.highest_sent { Attempt::Repeat } else { Attempt::First };
            scoreboard.push(packet.count, packet.is_read, attempt, now);
            recovery.on_sent(&path.rtt, now);
            queue.send(packet, ack_request, settings, batch);
        }
        Stop::Idle
    }

    /// Takes an ACK or a NAK. `blocks` are those of a selective acknowledgement.
    #[inline]
    pub fn on_acknowledge(
        &mut self,
        settings: &PairSettings,
        path: &mut Path,
        (psn, syndrome, blocks): (u32, Syndrome, &[u8]),
        output: &mut Output,
        now: Instant,
    ) -> Result<(), Fault> {
        let Some(end) = self.queue.number_after(psn, settings) else { return Ok(()) };
        path.on_answer();
        let Syndrome::Ack { credits } = syndrome else {
            // A NAK refuses its own packet. One for a packet that has since been acknowledged is
            // stale.
            if end == self.queue.unacked {
                return Ok(());
            }
            return self.on_nak(settings, path, (end - 1, syndrome), output, now);
        };
        let (mut news, base) = (Delivery::default(), path.rtt.base());
        self.scoreboard.on_executed(end, base, &mut news, now);
        for (first, count) in SackBlock::parse_all(blocks) {
            if let Some(after) = self.queue.number_after(first, settings).filter(|&n| n > end) {
                self.scoreboard.on_held(
                    after - 1..after - 1 + u64::from(count),
                    base,
                    &mut news,
                    now,
                );
            }
        }
        self.on_delivery(settings, path, (end, news), output, now);
        if end != self.queue.unacked {
            return Ok(());
        }
        self.has_asked_for_credits = false;
        if self.queue.add_credits(credits) && self.recovery.is_in_rnr_wait() {
            self.recovery.end_rnr_wait();
            (self.is_tentative, self.probe) = (false, None);
        }
        // The peer waits for a packet that it said it held, so it has dropped what it held.
        if self.scoreboard.was_oldest_held() {
            self.retransmit_all(settings);
        }
        Ok(())
    }

    /// The peer has executed the packets before `refused`, and not that one.
    #[cold]
    fn on_nak(
        &mut self,
        settings: &PairSettings,
        path: &mut Path,
        (refused, syndrome): (u64, Syndrome),
        output: &mut Output,
        now: Instant,
    ) -> Result<(), Fault> {
        let mut news = Delivery::default();
        self.scoreboard.on_executed(refused, path.rtt.base(), &mut news, now);
        self.on_delivery(settings, path, (refused, news), output, now);
        let status = match syndrome {
            Syndrome::Nak(Nak::INVALID_REQUEST) => Status::REMOTE_INVALID_REQUEST,
            Syndrome::Nak(Nak::ACCESS) => Status::REMOTE_ACCESS_ERROR,
            Syndrome::Nak(nak) if nak != Nak::SEQUENCE => Status::REMOTE_OPERATION_ERROR,
            // The requester has gone back already.
            _ if self.queue.next_to_send <= refused => return Ok(()),
            Syndrome::NotReady { timer } if refused == self.queue.unacked => {
                settings.local.stats.count(Counter::RnrWait);
                self.go_back();
                self.queue.clear_credits();
                self.has_asked_for_credits = false;
                return self.recovery.on_rnr_nak(rnr_delay(timer), now);
            }
            // The response to an earlier READ is missing too.
            Syndrome::NotReady { .. } => {
                self.retransmit_all(settings);
                return Ok(());
            }
            _ => {
                self.go_back_after_loss(settings, path, now);
                return Ok(());
            }
        };
        Err(Fault::of_send(status))
    }

    /// Takes a packet of a READ's response, or the value that an atomic operation found. Each goes
    /// straight to its place, in whatever order they come.
    #[inline]
    pub fn on_response(
        &mut self,
        settings: &PairSettings,
        path: &mut Path,
        (psn, payload, is_atomic): (u32, &[u8], bool),
        output: &mut Output,
        now: Instant,
    ) -> Result<(), Fault> {
        let end = self.queue.number_after(psn, settings).filter(|&end| end > self.queue.unacked);
        let Some(end) = end.filter(|end| self.scoreboard.is_awaited(end - 1)) else {
            return Ok(());
        };
        path.on_answer();
        let placed = self.queue.place_response(end - 1, payload, is_atomic, settings.mtu);
        let (mut news, base) = (Delivery::default(), path.rtt.base());
        if placed.is_ok() {
            self.scoreboard.on_response(end - 1, base, &mut news, now);
        }
        let executed = if placed.is_ok() { end } else { end - 1 };
        self.scoreboard.on_executed(executed, base, &mut news, now);
        self.on_delivery(settings, path, (executed, news), output, now);
        placed
    }

    /// Acts on what the peer has received. It has executed every packet before `executed`.
    #[inline]
    fn on_delivery(
        &mut self,
        settings: &PairSettings,
        path: &mut Path,
        (executed, news): (u64, Delivery),
        output: &mut Output,
        now: Instant,
    ) {
        let (before, done) = (self.queue.unacked, self.scoreboard.advance(&news, now));
        if done > before {
            self.queue.acknowledge(done, output);
        }
        // After going back, the peer may turn out to have more than has been sent again.
        if executed > done && self.queue.outstanding() == 0 {
            self.queue.acknowledge(self.queue.ackable(executed), output);
            self.scoreboard.restart(self.queue.unacked);
        }
        if news.is_reordered || news.spurious > 0 {
            path.rtt.on_reordering(news.spurious > 0);
            path.controller.on_spurious_loss(news.spurious);
        }
        if news.is_progress() || self.queue.unacked > before {
            path.rtt.is_bursty = news.is_response().unwrap_or(path.rtt.is_bursty);
            let has_more = self.queue.outstanding() > 0;
            self.recovery.on_progress(news.round_trip(now), has_more, &mut path.rtt, now);
            path.controller.on_delivered(news.packets, &path.rtt, now);
            (self.is_tentative, self.probe) = (false, None);
        }
        self.detect_losses(settings, path, now);
    }

    #[inline]
    fn detect_losses(&mut self, settings: &PairSettings, path: &mut Path, now: Instant) {
        let losses = self.scoreboard.detect_losses(&path.rtt, now);
        self.recovery.loss_check = losses.check_again;
        let Some(sent) = losses.last_sent else { return };
        if settings.is_selective() {
            path.rtt.on_loss(now);
            path.controller.on_loss(losses.packets, sent, &path.rtt, now);
        } else {
            self.go_back_after_loss(settings, path, now);
        }
    }

    /// The deadline of loss recovery has passed.
    pub fn on_timer(
        &mut self,
        settings: &PairSettings,
        path: &mut Path,
        now: Instant,
    ) -> Result<(), Fault> {
        self.detect_losses(settings, path, now);
        if !self.recovery.has_expired(now) {
            return Ok(());
        }
        if self.recovery.is_in_rnr_wait() {
            self.on_rnr_timer(settings, path, now);
            return Ok(());
        }
        path.on_timeout(now);
        self.recovery.on_timeout(now)?;
        // A standard responder reports a gap only once, and starts over at a duplicate READ. But
        // until a round trip has been measured, silence may only mean that the path is long.
        let is_lost = self.recovery.is_stalled() && (path.rtt.is_measured() || path.is_silent());
        let may_probe_tail = settings.retries.on_timeout.is_none()
            && (settings.is_selective() || !(is_lost || self.queue.has_reads_outstanding()));
        if may_probe_tail {
            settings.local.stats.count(Counter::Retransmission);
            self.probe = Some(Probe::Tail);
            return Ok(());
        }
        // A single timeout usually means that the peer's process was not scheduled.
        match is_lost && !self.is_tentative {
            true => self.go_back_after_loss(settings, path, now),
            false => self.retransmit_all(settings),
        }
        (self.is_tentative, self.probe) = (true, Some(Probe::Oldest));
        Ok(())
    }

    /// A peer that gives credits announces its next receive, so it is only asked now and then in
    /// case that was lost. If it does not answer, the request itself finds out why.
    fn on_rnr_timer(&mut self, settings: &PairSettings, path: &Path, now: Instant) {
        let may_ask = settings.is_selective()
            && settings.retries.on_rnr.is_none()
            && self.queue.may_get_credits();
        if may_ask && !std::mem::replace(&mut self.has_asked_for_credits, true) {
            self.recovery.wait_for_credits(&path.rtt, now);
            self.probe = Some(Probe::Credits);
        } else {
            self.recovery.end_rnr_wait();
            self.is_tentative = true;
        }
    }

    /// Fails every request, the oldest with `status`.
    pub fn flush(&mut self, status: Status, reason: Reason, output: &mut Output) {
        self.queue.flush(status, reason, output);
        self.go_back();
    }

    /// Going back wastes a window, so here every loss counts as congestion.
    fn go_back_after_loss(&mut self, settings: &PairSettings, path: &mut Path, now: Instant) {
        path.rtt.on_loss(now);
        if let Some(sent) = self.scoreboard.oldest_sent() {
            path.controller.on_congestion(sent, &path.rtt, now);
        }
        self.retransmit_all(settings);
    }

    fn retransmit_all(&mut self, settings: &PairSettings) {
        settings.local.stats.count(Counter::Retransmission);
        self.go_back();
    }

    fn go_back(&mut self) {
        self.queue.go_back();
        self.scoreboard.restart(self.queue.unacked);
        self.recovery.stop();
        self.probe = None;
    }
}

#[inline]
fn must_stop(quota: i64, batch: &SendBatch) -> Option<Stop> {
    if quota <= 0 { Some(Stop::QuotaUsed) } else { batch.is_full().then_some(Stop::BatchFull) }
}
