//! A queue pair as the scheduler keeps it, and its turn to send.

use std::time::Instant;

use super::path::Path;
use super::queue_pair::QueuePair;
use super::requester::Stop;
use super::send_buffer::{Claim, SendBuffer};
use crate::transport::deadline::earliest;
use crate::transport::output::Output;
use crate::transport::send_batch::SendBatch;
use crate::wire::roce::Header;

/// Which of the scheduler's lists a queue pair is in.
#[derive(Default)]
pub(super) struct Listed {
    pub ready: bool,
    pub deferred: bool,
    /// These two are its path's.
    pub waiting: bool,
    pub active: bool,
    /// These two are the send buffer's.
    pub awaiting_room: bool,
    pub awaiting_prompt_room: bool,
    /// The time of its earliest entry among the timers.
    pub timer: Option<Instant>,
}

pub(super) struct Entry {
    pub pair: QueuePair,
    pub listed: Listed,
    /// How much of [`Path::in_flight`] is this queue pair's.
    pub charged: u64,
    /// When the pacer will let it go on. Only the first of a path's waiters has this.
    pub resume_at: Option<Instant>,
}

impl Entry {
    pub fn new(pair: QueuePair) -> Self {
        Self { pair, listed: Listed::default(), charged: 0, resume_at: None }
    }

    #[inline]
    pub fn number(&self) -> u32 {
        self.pair.settings.local.number
    }

    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        earliest(self.pair.requester.recovery.deadline(), self.resume_at)
    }

    #[inline]
    pub fn update_charge(&mut self, path: &mut Path) {
        let charge = self.pair.requester.in_flight();
        path.in_flight = path.in_flight - std::mem::replace(&mut self.charged, charge) + charge;
    }

    /// Sends what the path and the send buffer allow, and joins the line for whichever runs out.
    /// `claim` is [`Claim::Turn`] after waiting for the send buffer. Returns whether only the size
    /// of the batch has held something back.
    #[inline]
    pub fn transmit(
        &mut self,
        path: &mut Path,
        (buffer, claim): (&mut SendBuffer, Claim),
        batch: &mut SendBatch,
        output: &mut Output,
        now: Instant,
    ) -> bool {
        let (cost, before) = (self.pair.settings.packet_cost(), batch.packets);
        // Packets for this host leave the send buffer during the system call.
        let (claim, room) = match path.is_local {
            true => (Claim::Prompt, usize::MAX),
            false if self.is_sparse() || path.rtt.is_clear() => {
                (Claim::Prompt, buffer.allowance(Claim::Prompt, cost))
            }
            false => (claim, buffer.allowance(claim, cost)),
        };
        // Requests leave half of the room to responses, so that neither starves the other.
        let share = if self.pair.responder.has_responses() { room.div_ceil(2) } else { room };
        let (mut has_more, mut lacks_room) = self.send_requests(path, share, batch, now);

        // The acknowledgement follows the requests, because only the last packet of a segmented
        // send may be shorter than the others.
        let (pair, sent) = (&mut self.pair, batch.packets - before);
        if sent > 0 || pair.responder.is_urgent() {
            match pair.responder.transmit(&pair.settings, room.saturating_sub(sent), batch) {
                Ok(true) if batch.is_full() => has_more = true,
                Ok(more) => lacks_room |= more,
                Err(fault) => pair.fail(fault, output),
            }
        }
        self.update_charge(path);
        if !path.is_local {
            buffer.charge((batch.packets - before) * cost);
        }
        if lacks_room {
            let (is_listed, line) = match claim {
                Claim::Prompt => {
                    (&mut self.listed.awaiting_prompt_room, &mut buffer.waiting_prompt)
                }
                _ => (&mut self.listed.awaiting_room, &mut buffer.waiting),
            };
            if !std::mem::replace(is_listed, true) {
                line.push_back(self.pair.settings.local.number);
            }
        }
        has_more
    }

    /// Takes an acknowledgement or a response. Returns whether a turn to send could now do anything
    /// for this queue pair, or for those that wait for the path.
    pub fn on_answer(
        &mut self,
        answer: (&Header, &[u8]),
        path: &mut Path,
        output: &mut Output,
        now: Instant,
    ) -> bool {
        self.pair.on_answer(answer, path, output, now);
        let needs_turn = self.pair.requester.queue.is_busy() || !path.waiting.is_empty();
        // A turn updates the charge itself, and so sees whether that frees room for a waiter.
        if !needs_turn {
            self.update_charge(path);
        }
        needs_turn
    }

    /// Whether there is only a short message or response to send.
    fn is_sparse(&self) -> bool {
        let QueuePair { requester, responder, settings, .. } = &self.pair;
        let requests = requester.queue.unsent() + requester.queue.outstanding();
        requests + u64::from(responder.response_packets(settings.mtu)) <= 1
    }

    /// Sends at most `room` packets, unless other queue pairs wait for the path before this one.
    /// Returns whether the batch held more back, and whether `room` did.
    #[inline]
    fn send_requests(
        &mut self,
        path: &mut Path,
        room: usize,
        batch: &mut SendBatch,
        now: Instant,
    ) -> (bool, bool) {
        self.resume_at = None;
        if !self.pair.requester.queue.is_busy() && !self.listed.waiting {
            return (false, false);
        }
        let number = self.number();
        if !std::mem::replace(&mut self.listed.active, true) {
            path.active.push(number);
        }
        self.pair.requester.send_probe(&self.pair.settings, path, batch, now);
        self.update_charge(path);
        let QueuePair { requester, settings, .. } = &mut self.pair;
        let is_first = path.waiting.front().is_none_or(|&first| first == number);
        let (mut allowed, resume_at) = if is_first { path.allowance(now) } else { (0, None) };
        if path.is_silent() && requester.queue.outstanding() == 0 {
            allowed = allowed.max(1);
        }
        let is_room_less = (room as u64) < allowed;
        let granted = allowed.min(room as u64) as i64;
        let mut quota = granted;
        let stop = requester.transmit(settings, path, &mut quota, batch, now);
        path.on_sent((granted - quota) as u64);

        // The first waiter keeps its place until it has sent something, or no longer needs to.
        if is_first && self.listed.waiting && (stop == Stop::Idle || quota < granted) {
            path.waiting.pop_front();
            self.listed.waiting = false;
        }
        if stop == Stop::QuotaUsed && !is_room_less {
            path.controller.on_limiting();
            if !std::mem::replace(&mut self.listed.waiting, true) {
                path.waiting.push_back(number);
            }
            // If it is still the first, nothing but its own timer may come to wake it.
            if path.waiting.front() == Some(&number) && granted > 0 {
                self.update_charge(path);
                let (allowed, resume_at) = path.allowance(now);
                self.resume_at = resume_at;
                return (allowed > 0, false);
            }
            self.resume_at = resume_at;
        }
        (stop == Stop::BatchFull, stop == Stop::QuotaUsed && is_room_less)
    }
}
