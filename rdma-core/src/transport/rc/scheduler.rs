//! All the queue pairs of one port: whose turn it is, their timers, and their shares of each
//! peer's socket buffer.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::queue_pair::{Fault, Pair, PairSettings};
use super::requester::{SendWork, Stop};
use super::responder::Owed;
use crate::buffer::Span;
use crate::transport::{Arrival, Outbox, Setback, Sink, trim};
use crate::wire::roce::Header;
use crate::work::{Posted, WorkId};

/// What a socket gets on Linux's defaults when it asks for more: twice 208 KiB.
const DEFAULT_BUFFER: usize = 2 * 212_992;
/// Posts are held back for company until this many packets wait: a full segmented send.
const COALESCE_PACKETS: u64 = 64;

/// The packets that one READ request asks for, by how many the socket holds. The first and the last
/// are longer than the rest, which at the most fill four segmented sends.
const READ_PIECES: RangeInclusive<u64> = 16..=63;

/// What the kernel charges a socket for one full packet: it rounds up to a power of two.
fn packet_cost(settings: &PairSettings) -> u64 {
    2 * settings.mtu as u64 + 768
}

/// A peer's socket, which all queue pairs towards it fill together.
struct Peer {
    budget: u64,
    used: u64,
    /// Queue pairs that wait for budget, served in turn.
    line: VecDeque<u32>,
    pairs: usize,
}

struct Member<S> {
    pair: Pair<S>,
    /// Its part of the peer's `used`.
    charged: u64,
    /// Its earliest entry in the timer heap.
    alarm: Option<Instant>,
    is_ready: bool,
    is_held: bool,
    is_in_line: bool,
}

/// Which queue pairs need attention, and when.
#[derive(Default)]
struct Schedule {
    ready: VecDeque<u32>,
    /// Those with something that waits for the next poll.
    held: Vec<u32>,
    timers: BinaryHeap<Reverse<(Instant, u32)>>,
}

impl Schedule {
    #[inline]
    fn ready<S>(&mut self, number: u32, member: &mut Member<S>) {
        if !std::mem::replace(&mut member.is_ready, true) {
            self.ready.push_back(number);
        }
    }

    #[inline]
    fn hold<S>(&mut self, number: u32, member: &mut Member<S>) {
        if !std::mem::replace(&mut member.is_held, true) {
            self.held.push(number);
        }
    }

    /// A deadline that moves later leaves its entry, which is renewed when it comes up.
    #[inline]
    fn time<S>(&mut self, number: u32, member: &mut Member<S>) {
        if let Some(deadline) = member.pair.requester.deadline
            && member.alarm.is_none_or(|alarm| deadline < alarm)
        {
            member.alarm = Some(deadline);
            self.timers.push(Reverse((deadline, number)));
        }
    }
}

pub(crate) struct Transport<S> {
    members: FxHashMap<u32, Member<S>>,
    peers: FxHashMap<SocketAddr, Peer>,
    schedule: Schedule,
    local_buffer: usize,
}

impl<S: Sink> Transport<S> {
    pub(crate) fn new(local_buffer: usize) -> Self {
        let (members, peers) = Default::default();
        Self { members, peers, schedule: Schedule::default(), local_buffer }
    }

    pub fn add(&mut self, settings: PairSettings, sink: S) {
        let (number, remote) = (settings.number, settings.flow.remote);
        // On this host the peer got what this socket did. READ responses fill this one.
        let buffer = if remote.ip().is_loopback() { self.local_buffer } else { DEFAULT_BUFFER };
        let budget = buffer.min(self.local_buffer) as u64 * 3 / 4;
        let new_peer = Peer { budget, used: 0, line: VecDeque::new(), pairs: 0 };
        let peer = self.peers.entry(remote).or_insert(new_peer);
        peer.pairs += 1;
        peer.line.reserve(peer.pairs - peer.line.len());
        let read_piece = budget / packet_cost(&settings) / 8;
        let read_piece = read_piece.clamp(*READ_PIECES.start(), *READ_PIECES.end());
        let pair = Pair::new(settings, read_piece, sink);
        let member = Member {
            pair,
            charged: 0,
            alarm: None,
            is_ready: false,
            is_held: false,
            is_in_line: false,
        };
        self.members.insert(number, member);
        let count = self.members.len();
        self.schedule.ready.reserve(count);
        self.schedule.held.reserve(count);
        self.schedule.timers.reserve((64 + 2 * count).saturating_sub(self.schedule.timers.len()));
    }

    /// Afterwards nothing here refers to the queue pair's memory.
    pub fn remove(&mut self, number: u32) {
        let Some(member) = self.members.remove(&number) else { return };
        trim(&mut self.members);
        if self.members.is_empty() {
            self.schedule = Schedule::default();
        }
        let remote = member.pair.settings.flow.remote;
        let Some(peer) = self.peers.get_mut(&remote) else { return };
        peer.used -= member.charged;
        peer.pairs -= 1;
        peer.line.retain(|&waiting| waiting != number);
        if peer.pairs == 0 {
            self.peers.remove(&remote);
            trim(&mut self.peers);
        } else if let Some(&next) = peer.line.front() {
            self.wake(next);
        }
    }

    #[inline]
    pub fn post_send<I: IntoIterator<Item = Span>>(
        &mut self,
        number: u32,
        requests: impl Iterator<Item = (SendWork, I)>,
    ) -> Posted {
        let Some(member) = self.members.get_mut(&number) else { return Posted::Now };
        requests.for_each(|(work, spans)| member.pair.post_send(work, spans));
        let requester = &member.pair.requester;
        if requester.in_flight() > 0 && requester.unsent() < COALESCE_PACKETS {
            self.schedule.hold(number, member);
            return Posted::AtNextPoll;
        }
        self.schedule.ready(number, member);
        Posted::Now
    }

    #[inline]
    pub fn post_receive(&mut self, number: u32, id: WorkId, spans: impl IntoIterator<Item = Span>) {
        let Some(member) = self.members.get_mut(&number) else { return };
        member.pair.post_receive(id, spans);
        if member.pair.responder.owed == Owed::Later {
            self.schedule.hold(number, member);
        }
    }

    /// Any owed acknowledgement goes out with the next transmission.
    pub fn fail(&mut self, number: u32, fault: Fault) {
        let Some(member) = self.members.get_mut(&number) else { return };
        member.pair.fail(fault);
        self.schedule.ready(number, member);
    }

    /// Fails the queue pairs that wait for an answer from `remote`.
    pub(crate) fn fail_towards(&mut self, remote: SocketAddr, fault: Fault) {
        for (&number, member) in &mut self.members {
            let requester = &member.pair.requester;
            if member.pair.settings.flow.remote == remote && requester.in_flight() > 0 {
                member.pair.fail(fault);
                self.schedule.ready(number, member);
            }
        }
    }

    #[inline]
    pub(crate) fn receive(
        &mut self,
        arrival: Arrival<'_>,
        header: &Header,
        payload: &[u8],
        now: Instant,
    ) -> Result<(), Setback> {
        let number = header.destination;
        let member = self.members.get_mut(&number).ok_or(Setback::Stray)?;
        if member.pair.is_peer(arrival.flow.remote) {
            member.pair.receive(header, payload, arrival.stamp, now);
            self.schedule.ready(number, member);
        } else {
            member.pair.settings.setbacks.count(Setback::Stray);
        }
        Ok(())
    }

    #[inline]
    pub fn has_ready(&self) -> bool {
        !self.schedule.ready.is_empty()
    }

    /// Whether [`release`](Self::release) has anything to do.
    #[inline]
    pub fn is_holding(&self) -> bool {
        !self.schedule.held.is_empty()
    }

    /// Lets out the posts and acknowledgements that were waiting for company.
    #[inline]
    pub fn release(&mut self) {
        while let Some(number) = self.schedule.held.pop() {
            let Some(member) = self.members.get_mut(&number) else { continue };
            member.is_held = false;
            if member.pair.responder.owed == Owed::Later {
                member.pair.responder.owed = Owed::Now;
            }
            self.schedule.ready(number, member);
        }
    }

    #[inline]
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.schedule.timers.peek().map(|Reverse((deadline, _))| *deadline)
    }

    /// Returns whether there is more to send.
    #[inline]
    pub(crate) fn transmit(&mut self, outbox: &mut Outbox, now: Instant) -> bool {
        while self.deadline().is_some_and(|deadline| deadline <= now) {
            self.expire_first(now);
        }
        while !outbox.is_full() {
            let Some(number) = self.schedule.ready.pop_front() else { return false };
            self.serve(number, outbox, now);
        }
        !self.schedule.ready.is_empty()
    }

    fn expire_first(&mut self, now: Instant) {
        let Some(Reverse((alarm, number))) = self.schedule.timers.pop() else { return };
        let Some(member) =
            self.members.get_mut(&number).filter(|member| member.alarm == Some(alarm))
        else {
            return;
        };
        member.alarm = None;
        if member.pair.requester.deadline.is_some_and(|deadline| deadline <= now) {
            let result = member.pair.requester.expire(now);
            member.pair.check(result);
            self.schedule.ready(number, member);
        }
        self.schedule.time(number, member);
    }

    fn wake(&mut self, number: u32) {
        if let Some(member) = self.members.get_mut(&number) {
            self.schedule.ready(number, member);
        }
    }

    /// Gives one queue pair its turn.
    #[inline]
    fn serve(&mut self, number: u32, outbox: &mut Outbox, now: Instant) {
        let Some(member) = self.members.get_mut(&number) else { return };
        let Some(peer) = self.peers.get_mut(&member.pair.settings.flow.remote) else { return };
        member.is_ready = false;
        let (used_before, first_before, sent_before) =
            (peer.used, peer.line.front().copied(), outbox.bytes.len());
        let stop = peer.let_send(number, member, outbox, now);
        let sent_requests = outbox.bytes.len() > sent_before;

        // After the requests, so that a short acknowledgement can end their batch.
        let pair = &mut member.pair;
        let mut more = stop == Stop::OutboxFull;
        if sent_requests || pair.responder.is_urgent() {
            let result = pair.responder.transmit(&pair.settings, outbox);
            more |= pair.check(result);
        }
        if member.pair.responder.owed == Owed::Later {
            self.schedule.hold(number, member);
        }
        if more {
            self.schedule.ready(number, member);
        }
        self.schedule.time(number, member);

        peer.recharge(member);
        let first = peer.line.front().copied();
        if let Some(first) = first.filter(|_| peer.used < used_before || first != first_before)
            && first != number
        {
            self.wake(first);
        }
    }
}

impl Peer {
    /// Probes are not charged: queue pairs whose peers are gone must not hold up the others.
    #[inline]
    fn recharge<S>(&mut self, member: &mut Member<S>) {
        let requester = &member.pair.requester;
        let packets = if requester.is_probing() { 0 } else { requester.in_flight() };
        let charge = packets * packet_cost(&member.pair.settings);
        self.used = self.used - std::mem::replace(&mut member.charged, charge) + charge;
    }

    #[inline]
    fn let_send<S>(
        &mut self,
        number: u32,
        member: &mut Member<S>,
        outbox: &mut Outbox,
        now: Instant,
    ) -> Stop {
        self.recharge(member);
        let is_first = self.line.front().is_none_or(|&first| first == number);
        let room = self.budget.saturating_sub(self.used) / packet_cost(&member.pair.settings);
        let read_piece = member.pair.requester.read_piece;
        let allowance = match (member.pair.requester.is_probing(), is_first) {
            (true, _) => read_piece,
            (false, true) if self.used == 0 => room.max(read_piece),
            (false, true) => room,
            (false, false) => 0,
        };
        let Pair { requester, settings, .. } = &mut member.pair;
        let unsent = requester.unsent();
        let stop = requester.transmit(settings, allowance, outbox, now);
        // The first in line keeps its place until it has had a turn.
        if is_first && member.is_in_line && (stop == Stop::Idle || requester.unsent() < unsent) {
            self.line.pop_front();
            member.is_in_line = false;
        }
        if stop == Stop::Allowance && !std::mem::replace(&mut member.is_in_line, true) {
            self.line.push_back(number);
        }
        stop
    }
}
