//! The sending half of a reliable connection. It passes each event to the send queue, loss
//! recovery and the congestion controller, none of which knows the others.

use std::time::Instant;

use super::congestion::Reno;
use super::fault::Fault;
use super::recovery::LossRecovery;
use super::send_queue::SendQueue;
use super::settings::PairSettings;
use crate::transport::output::Output;
use crate::transport::send_batch::SendBatch;
use crate::transport::stats::Counter;
use crate::wire::roce::{Nak, Syndrome, rnr_delay};
use crate::work::{Reason, Status};

/// A long message asks for an acknowledgement after this many packets, to keep the window moving.
const ACK_INTERVAL: u64 = 16;

/// Why [`Requester::transmit`] stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stop {
    /// Nothing more can be sent until a request is posted, the peer answers or a timer expires.
    Idle,
    QuotaUsed,
    BatchFull,
}

pub(super) struct Requester {
    pub queue: SendQueue,
    pub recovery: LossRecovery,
    congestion: Reno,
}

impl Requester {
    pub fn new(settings: &PairSettings, read_chunk: u64) -> Self {
        Self {
            queue: SendQueue::new(settings, read_chunk),
            recovery: LossRecovery::new(settings.peer_timeout, settings.retries),
            congestion: Reno::new(),
        }
    }

    /// Sends as much as the window and the peer's credits allow, and at most `quota` packets.
    pub fn transmit(
        &mut self,
        settings: &PairSettings,
        mut quota: u64,
        batch: &mut SendBatch,
        now: Instant,
    ) -> Stop {
        let Self { queue, recovery, congestion } = self;
        let window = if recovery.is_probing() { 1 } else { congestion.window() };
        while !recovery.is_in_rnr_wait()
            && let Some(packet) = queue.peek(settings)
        {
            // A second READ may exceed the window. Without it, only a timeout could show that the
            // first, or the end of its response, was lost.
            let is_second_read =
                packet.is_read && queue.reads_in_flight() == 1 && !recovery.is_probing();
            let in_flight_after = queue.in_flight() + packet.count;
            let exceeds_window = in_flight_after > window && !is_second_read;
            // With nothing in flight no answer is coming to unblock the packet, so it goes anyway.
            if queue.in_flight() > 0 && (exceeds_window || packet.is_blocked) {
                break;
            } else if packet.count > quota {
                return Stop::QuotaUsed;
            } else if batch.is_full() {
                return Stop::BatchFull;
            }
            quota -= packet.count;

            let number = queue.next_to_send;
            let must_wait_after = in_flight_after >= window || quota == 0;
            let ends_interval = (number + packet.count).is_multiple_of(ACK_INTERVAL);
            let ack_request = packet.is_last || packet.is_read || must_wait_after || ends_interval;
            recovery.on_sent(number, ack_request && number >= queue.highest_sent, now);
            queue.send(packet, ack_request, settings, batch);
        }
        Stop::Idle
    }

    /// Takes an ACK or a NAK.
    pub fn on_acknowledge(
        &mut self,
        settings: &PairSettings,
        (psn, syndrome): (u32, Syndrome),
        output: &mut Output,
        now: Instant,
    ) -> Result<(), Fault> {
        let Some(end) = self.queue.number_after(psn, settings) else { return Ok(()) };
        if let Syndrome::Ack { credits } = syndrome {
            let has_receive =
                self.acknowledge(end, settings, output, now) && self.queue.add_credits(credits);
            if has_receive && self.recovery.is_in_rnr_wait() {
                self.recovery.end_rnr_wait();
            }
            return Ok(());
        }
        // A NAK refuses its own packet, and acknowledges those before it. One for a packet that has
        // since been acknowledged is stale.
        if end == self.queue.unacked {
            return Ok(());
        }
        let is_news =
            self.acknowledge(end - 1, settings, output, now) && !self.recovery.is_in_rnr_wait();
        let status = match syndrome {
            Syndrome::NotReady { timer } if is_news => {
                settings.stats.count(Counter::RnrWait);
                self.go_back();
                self.queue.clear_credits();
                return self.recovery.on_rnr_nak(rnr_delay(timer), now);
            }
            Syndrome::Nak(Nak::SEQUENCE) if is_news => {
                self.on_loss(settings);
                return Ok(());
            }
            Syndrome::Nak(Nak::SEQUENCE) | Syndrome::NotReady { .. } | Syndrome::Ack { .. } => {
                return Ok(());
            }
            Syndrome::Nak(Nak::INVALID_REQUEST) => Status::REMOTE_INVALID_REQUEST,
            Syndrome::Nak(Nak::ACCESS) => Status::REMOTE_ACCESS_ERROR,
            Syndrome::Nak(_) => Status::REMOTE_OPERATION_ERROR,
        };
        Err(Fault::of_send(status))
    }

    /// Takes a packet of a READ's response, or the value that an atomic operation found.
    pub fn on_response(
        &mut self,
        settings: &PairSettings,
        (psn, payload, is_atomic): (u32, &[u8], bool),
        output: &mut Output,
        now: Instant,
    ) -> Result<(), Fault> {
        if let Some(end) = self.queue.number_after(psn, settings)
            && end > self.queue.unacked
            && self.acknowledge(end - 1, settings, output, now)
        {
            self.queue.place_response(payload, is_atomic, settings.mtu)?;
            self.advance(end, output, now);
        }
        Ok(())
    }

    /// The deadline of loss recovery has passed.
    pub fn on_timer(&mut self, settings: &PairSettings, now: Instant) -> Result<(), Fault> {
        if self.recovery.is_in_rnr_wait() {
            self.recovery.end_rnr_wait();
            return Ok(());
        }
        // A single timeout usually means that the peer's process was not scheduled, so only
        // repeated ones count as congestion.
        if self.recovery.is_probing() {
            self.on_loss(settings);
        } else {
            self.retransmit(settings);
        }
        self.recovery.on_timeout(now)
    }

    /// Fails every request, the oldest with `status`.
    pub fn flush(&mut self, status: Status, reason: Reason, output: &mut Output) {
        self.queue.flush(status, reason, output);
        self.recovery.on_go_back();
    }

    /// The peer has executed everything before `end`. Returns false if that includes a READ whose
    /// response has not arrived, and so was lost.
    #[inline]
    fn acknowledge(
        &mut self,
        end: u64,
        settings: &PairSettings,
        output: &mut Output,
        now: Instant,
    ) -> bool {
        if end == self.queue.unacked {
            return true;
        }
        let reached = self.queue.ackable(end);
        if reached > self.queue.unacked {
            self.advance(reached, output, now);
        }
        // The rest of a response with a gap keeps arriving, and must not cause a retry each.
        if reached < end && !self.recovery.has_gone_back() {
            self.on_loss(settings);
        }
        reached == end
    }

    fn advance(&mut self, end: u64, output: &mut Output, now: Instant) {
        self.congestion.on_ack(end - self.queue.unacked);
        self.queue.acknowledge(end, output);
        self.recovery.on_ack(end, self.queue.in_flight() > 0, now);
    }

    fn on_loss(&mut self, settings: &PairSettings) {
        self.congestion.on_loss(self.queue.unacked, self.queue.highest_sent);
        self.retransmit(settings);
    }

    fn retransmit(&mut self, settings: &PairSettings) {
        settings.stats.count(Counter::Retransmission);
        self.go_back();
    }

    fn go_back(&mut self) {
        self.queue.go_back();
        self.recovery.on_go_back();
    }
}
