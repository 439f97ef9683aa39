//! What has become of each packet from the oldest unacknowledged one on, and which are lost.
//!
//! Loss is detected by time, as in RACK (RFC 8985): a packet is lost if one that was sent after it
//! has been delivered, and it is overdue by more than the path reorders. For a READ or an atomic
//! request, a packet here stands for a packet of the response.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::rtt::RttEstimator;

/// Until a path has been seen to reorder, a packet that this many have overtaken is lost at once.
const PACKET_THRESHOLD: u64 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    InFlight,
    Lost,
    /// The peer holds the READ request behind a gap, and so has not answered it yet.
    Held,
    Delivered,
}

/// Why a packet was last sent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Attempt {
    First,
    /// It had been found lost.
    Repair,
    /// It may well have arrived before, as with a probe.
    Repeat,
}

#[derive(Clone, Copy)]
struct Sent {
    at: Instant,
    /// Its place among all transmissions, which times cannot tell within a batch.
    order: u64,
    state: State,
    attempt: Attempt,
    is_read: bool,
    /// False for the later packets of a response, whose round trip includes those before them.
    is_timed: bool,
    /// It has been sent again by itself, and so after packets with higher numbers.
    is_out_of_turn: bool,
}

/// What one packet from the peer has told.
#[derive(Default)]
pub(super) struct Delivery {
    pub packets: u64,
    /// A packet was overtaken.
    pub is_reordered: bool,
    /// How many of the packets had been taken for lost, and were not.
    pub spurious: u64,
    latest: Option<Sent>,
    /// A packet that was sent twice gives no round trip, and nor do those that waited for it.
    is_ambiguous: bool,
}

impl Delivery {
    pub fn is_progress(&self) -> bool {
        self.packets > 0 || self.latest.is_some()
    }

    /// Whether the latest packet was of a response. `None` if there is none.
    pub fn is_response(&self) -> Option<bool> {
        self.latest.map(|latest| latest.is_read)
    }

    pub fn round_trip(&self, now: Instant) -> Option<Duration> {
        self.latest
            .filter(|latest| latest.is_timed && !self.is_ambiguous)
            .map(|latest| now - latest.at)
    }
}

#[derive(Default)]
pub(super) struct Losses {
    /// How many packets the network has dropped. A READ request is one, however long its response.
    pub packets: u64,
    /// When the last of them was sent. `None` if nothing is lost.
    pub last_sent: Option<Instant>,
    /// When the next overtaken packet will be overdue.
    pub check_again: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Scoreboard {
    /// The number of `packets[0]`.
    first: u64,
    packets: VecDeque<Sent>,
    in_flight: u64,
    next_order: u64,
    /// The peer has executed the requests before this number.
    executed: u64,
    /// Packets are first sent in the order of their numbers. Those before this one are settled, or
    /// are in `resent` with their new order.
    unsettled: u64,
    resent: VecDeque<(u64, u64)>,
    lost: VecDeque<u64>,
    /// The most recently sent packet that has been delivered, and its round trip.
    newest: Option<(Sent, Duration)>,
}

impl Scoreboard {
    pub fn new(capacity: usize) -> Self {
        // Probes are part of the steady state, since a busy peer is enough to cause them.
        let resent = VecDeque::with_capacity(capacity.min(16));
        Self { packets: VecDeque::with_capacity(capacity), resent, ..Self::default() }
    }

    #[inline]
    pub fn in_flight(&self) -> u64 {
        self.in_flight
    }

    #[inline]
    fn end(&self) -> u64 {
        self.first + self.packets.len() as u64
    }

    #[inline]
    fn get(&self, number: u64) -> Option<&Sent> {
        self.packets.get(number.checked_sub(self.first)? as usize)
    }

    fn has_state(&self, number: u64, state: State) -> bool {
        self.get(number).is_some_and(|packet| packet.state == state)
    }

    #[inline]
    pub fn is_awaited(&self, number: u64) -> bool {
        self.get(number).is_some_and(|packet| packet.state != State::Delivered)
    }

    /// When the oldest packet was last sent.
    pub fn oldest_sent(&self) -> Option<Instant> {
        self.packets.front().map(|packet| packet.at)
    }

    /// Records the `count` packets that follow those on the board.
    #[inline]
    pub fn push(&mut self, count: u64, is_read: bool, attempt: Attempt, at: Instant) {
        for order in self.next_order..self.next_order + count {
            let (state, is_timed, is_out_of_turn) =
                (State::InFlight, order == self.next_order, false);
            self.packets.push_back(Sent {
                at,
                order,
                state,
                attempt,
                is_read,
                is_timed,
                is_out_of_turn,
            });
        }
        self.next_order += count;
        self.in_flight += count;
    }

    /// Records that packets on the board have been sent again.
    pub fn on_resent(&mut self, numbers: Range<u64>, attempt: Attempt, at: Instant) {
        for number in numbers {
            let packet = &mut self.packets[(number - self.first) as usize];
            if packet.state != State::Delivered {
                self.in_flight += u64::from(packet.state != State::InFlight);
                let (order, state) = (self.next_order, State::InFlight);
                *packet = Sent { at, order, state, attempt, is_out_of_turn: true, ..*packet };
                self.resent.push_back((number, order));
                self.next_order += 1;
            }
        }
    }

    /// Forgets every packet, because all from `first` on will be sent again.
    pub fn restart(&mut self, first: u64) {
        (self.first, self.executed, self.unsettled) = (first, first, first);
        (self.in_flight, self.newest) = (0, None);
        self.packets.clear();
        self.resent.clear();
        self.lost.clear();
    }

    /// The peer has executed every request before `end`. That delivers all but READs.
    #[inline]
    pub fn on_executed(&mut self, end: u64, base: Duration, news: &mut Delivery, now: Instant) {
        let end = end.min(self.end());
        for number in self.executed..end {
            let packet = &self.packets[(number - self.first) as usize];
            if !packet.is_read {
                self.settle(number, State::Delivered, base, news, now);
            } else if packet.state == State::Held {
                self.on_resent(number..number + 1, Attempt::Repeat, now);
            }
        }
        self.executed = self.executed.max(end);
    }

    /// The peer holds these packets beyond a gap.
    pub fn on_held(&mut self, held: Range<u64>, base: Duration, news: &mut Delivery, now: Instant) {
        for number in held.start.max(self.executed)..held.end.min(self.end()) {
            let is_read = self.packets[(number - self.first) as usize].is_read;
            let state = if is_read { State::Held } else { State::Delivered };
            self.settle(number, state, base, news, now);
        }
    }

    /// A packet of a response has arrived, which [`is_awaited`](Self::is_awaited).
    #[inline]
    pub fn on_response(&mut self, number: u64, base: Duration, news: &mut Delivery, now: Instant) {
        // The request is no longer held, so the rest of its response is on its way, or lost.
        if self.has_state(number, State::Held) {
            let held = (number + 1..).take_while(|&next| self.has_state(next, State::Held)).count();
            self.on_resent(number + 1..number + 1 + held as u64, Attempt::Repeat, now);
        }
        self.settle(number, State::Delivered, base, news, now);
    }

    /// `base` is the path's least round trip.
    #[inline]
    fn settle(
        &mut self,
        number: u64,
        to: State,
        base: Duration,
        news: &mut Delivery,
        now: Instant,
    ) {
        let packet = &mut self.packets[(number - self.first) as usize];
        let before = packet.state;
        if before == State::Delivered {
            return;
        }
        packet.state = to;
        news.packets += u64::from(to == State::Delivered);
        match before {
            State::InFlight => self.in_flight -= 1,
            State::Lost => news.spurious += 1,
            State::Held | State::Delivered => return,
        }
        if packet.attempt != Attempt::First {
            news.is_ambiguous = true;
            // An answer that comes this soon is to an earlier transmission. That does not hold for a
            // READ request, which is shorter and so quicker than the packets that were timed.
            if to == State::Delivered && now - packet.at < base {
                news.spurious += u64::from(packet.attempt == Attempt::Repair);
                return;
            }
        } else if self.newest.is_some_and(|(newest, _)| {
            newest.attempt == Attempt::First && newest.order > packet.order
        }) {
            news.is_reordered = true;
            return;
        }
        if news.latest.is_none_or(|latest| packet.order > latest.order) {
            news.latest = Some(*packet);
        }
    }

    /// Takes note of what was delivered, and removes the packets that are done with from the front.
    /// Returns the number of the first that remains.
    #[inline]
    pub fn advance(&mut self, news: &Delivery, now: Instant) -> u64 {
        if let Some(latest) = news.latest
            && self.newest.is_none_or(|(newest, _)| latest.order > newest.order)
        {
            self.newest = Some((latest, now - latest.at));
        }
        while self.first < self.executed && self.has_state(self.first, State::Delivered) {
            self.packets.pop_front();
            self.first += 1;
        }
        self.first
    }

    /// Whether the peer once held the oldest packet.
    pub fn was_oldest_held(&self) -> bool {
        self.has_state(self.first, State::Delivered) || self.has_state(self.first, State::Held)
    }

    #[inline]
    pub fn detect_losses(&mut self, rtt: &RttEstimator, now: Instant) -> Losses {
        let mut losses = Losses::default();
        self.unsettled = self.unsettled.max(self.first);
        while let Some(packet) = self.get(self.unsettled) {
            if packet.state == State::InFlight
                && !packet.is_out_of_turn
                && !self.judge(self.unsettled, rtt, &mut losses, now)
            {
                break;
            }
            self.unsettled += 1;
        }
        while let Some(&(number, order)) = self.resent.front() {
            let is_current =
                |packet: &Sent| (packet.state, packet.order) == (State::InFlight, order);
            if self.get(number).is_some_and(is_current)
                && !self.judge(number, rtt, &mut losses, now)
            {
                break;
            }
            self.resent.pop_front();
        }
        losses
    }

    /// Marks a packet in flight as lost if it is, and returns whether it is.
    #[inline]
    fn judge(
        &mut self,
        number: u64,
        rtt: &RttEstimator,
        losses: &mut Losses,
        now: Instant,
    ) -> bool {
        let packet = &mut self.packets[(number - self.first) as usize];
        let Some((newest, round_trip)) = self.newest.filter(|(it, _)| it.order > packet.order)
        else {
            return false;
        };
        // The answer to a packet that was sent twice may have been to the first transmission.
        let is_sure = newest.attempt == Attempt::First;
        let round_trip = if is_sure { round_trip } else { round_trip.max(rtt.smoothed()) };
        let overdue_at = packet.at + round_trip + rtt.reordering_window();
        let is_far_behind = newest.order - packet.order >= PACKET_THRESHOLD;
        if now < overdue_at && !(is_sure && is_far_behind && !rtt.has_seen_reordering()) {
            losses.check_again =
                Some(losses.check_again.map_or(overdue_at, |at| at.min(overdue_at)));
            return false;
        }
        packet.state = State::Lost;
        self.in_flight -= 1;
        let is_same_request = packet.is_read
            && number >= self.executed
            && self.lost.back().is_some_and(|&last| last + 1 == number);
        losses.packets += u64::from(!is_same_request);
        losses.last_sent = losses.last_sent.max(Some(packet.at));
        self.lost.push_back(number);
        true
    }

    /// The next run of consecutive packets to repair. Only a READ's are taken together.
    #[inline]
    pub fn next_lost(&mut self) -> Option<Range<u64>> {
        while let Some(&start) = self.lost.front() {
            if self.has_state(start, State::Lost) {
                let is_lost_read = |packet: &Sent| packet.is_read && packet.state == State::Lost;
                let run = self.packets.range((start - self.first) as usize..).take(256);
                let count = run.take_while(|packet| is_lost_read(packet)).count().max(1);
                return Some(start..start + count as u64);
            }
            self.lost.pop_front();
        }
        None
    }

    /// The packet to probe with. It is the last that is missing, whose delivery will show which of
    /// the others are lost.
    pub fn probe(&self) -> u64 {
        let is_missing = |packet: &Sent| matches!(packet.state, State::InFlight | State::Lost);
        let missing = self.packets.iter().rposition(is_missing);
        self.first + missing.unwrap_or(0) as u64
    }
}
