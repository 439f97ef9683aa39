//! An engine's connected queue pairs: which one sends next, their timers, and their shares of each
//! peer's socket buffer.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::fault::Fault;
use super::queue_pair::QueuePair;
use super::requester::Stop;
use super::send_queue::SendRequest;
use super::settings::PairSettings;
use crate::buffer::Span;
use crate::transport::output::Output;
use crate::transport::packet::Packet;
use crate::transport::send_batch::SendBatch;
use crate::transport::stats::Counter;
use crate::transport::tables::shrink_if_sparse;
use crate::work::{Posted, WorkId};

/// The receive buffer that Linux gives by default to a socket that asks for more: twice 208 KiB.
const DEFAULT_BUFFER: usize = 2 * 212_992;
/// Requests are no longer deferred once this many packets wait, which fill a segmented send.
const MAX_DEFERRED_PACKETS: u64 = 64;
/// The bounds of the number of packets that one READ request asks for. A response's first and last
/// packets are longer than the rest, so the most is what fits in four segmented sends.
const READ_CHUNKS: RangeInclusive<u64> = 16..=63;

/// How much of a socket's buffer one full packet takes. The kernel rounds up to a power of two.
fn packet_cost(settings: &PairSettings) -> u64 {
    2 * settings.mtu as u64 + 768
}

/// The receive buffer of a peer's socket, which all queue pairs towards that socket share.
struct PeerBuffer {
    capacity: u64,
    used: u64,
    /// The queue pairs that are waiting for room, which are served in turn.
    waiting: VecDeque<u32>,
    pairs: usize,
}

/// A queue pair, and its place in the scheduler's lists.
struct Entry {
    pair: QueuePair,
    /// How much of [`PeerBuffer::used`] is this queue pair's.
    charged: u64,
    /// The time of the queue pair's earliest entry in [`Lists::timers`].
    timer: Option<Instant>,
    is_ready: bool,
    is_deferred: bool,
    is_waiting: bool,
}

/// The numbers of the queue pairs that need attention.
#[derive(Default)]
struct Lists {
    /// These may have something to send now.
    ready: VecDeque<u32>,
    /// These have requests or an acknowledgement that wait, in order to share a system call.
    deferred: Vec<u32>,
    timers: BinaryHeap<Reverse<(Instant, u32)>>,
}

impl Lists {
    #[inline]
    fn mark_ready(&mut self, entry: &mut Entry) {
        if !std::mem::replace(&mut entry.is_ready, true) {
            self.ready.push_back(entry.pair.settings.number);
        }
    }

    #[inline]
    fn defer(&mut self, entry: &mut Entry) {
        if !std::mem::replace(&mut entry.is_deferred, true) {
            self.deferred.push(entry.pair.settings.number);
        }
    }

    /// Nearly every acknowledgement moves a deadline later. The heap is not updated for that: the
    /// old entry expires early, and is then replaced.
    #[inline]
    fn update_timer(&mut self, entry: &mut Entry) {
        if let Some(deadline) = entry.pair.requester.recovery.deadline()
            && entry.timer.is_none_or(|timer| deadline < timer)
        {
            entry.timer = Some(deadline);
            self.timers.push(Reverse((deadline, entry.pair.settings.number)));
        }
    }
}

#[derive(Default)]
pub(crate) struct Scheduler {
    /// The entries are boxed, because the table has up to twice as many places as entries.
    pairs: FxHashMap<u32, Box<Entry>>,
    peers: FxHashMap<SocketAddr, PeerBuffer>,
    lists: Lists,
    receive_buffer: usize,
}

impl Scheduler {
    pub fn new(receive_buffer: usize) -> Self {
        Self { receive_buffer, ..Self::default() }
    }

    pub fn add(&mut self, settings: PairSettings) {
        let (number, remote) = (settings.number, settings.flow.remote);
        // A peer on this host got the same buffer as this end did. The local buffer is a limit too,
        // because READ responses fill it.
        let buffer = if remote.ip().is_loopback() { self.receive_buffer } else { DEFAULT_BUFFER };
        let capacity = buffer.min(self.receive_buffer) as u64 * 3 / 4;
        let new_peer = PeerBuffer { capacity, used: 0, waiting: VecDeque::new(), pairs: 0 };
        let peer = self.peers.entry(remote).or_insert(new_peer);
        peer.pairs += 1;
        let read_chunk = capacity / packet_cost(&settings) / 8;
        let read_chunk = read_chunk.clamp(*READ_CHUNKS.start(), *READ_CHUNKS.end());
        let pair = QueuePair::new(settings, read_chunk);
        let (charged, timer, is_ready, is_deferred, is_waiting) = Default::default();
        let entry = Entry { pair, charged, timer, is_ready, is_deferred, is_waiting };
        self.pairs.insert(number, Box::new(entry));
        // The lists get their room now, so that the steady state allocates nothing.
        let count = self.pairs.len();
        peer.waiting.reserve(peer.pairs - peer.waiting.len());
        self.lists.ready.reserve(count);
        self.lists.deferred.reserve(count);
        self.lists.timers.reserve((64 + 2 * count).saturating_sub(self.lists.timers.len()));
    }

    /// Afterwards nothing here refers to the queue pair's memory.
    pub fn remove(&mut self, number: u32) {
        let Some(entry) = self.pairs.remove(&number) else { return };
        shrink_if_sparse(&mut self.pairs);
        if self.pairs.is_empty() {
            self.lists = Lists::default();
        }
        let remote = entry.pair.settings.flow.remote;
        let Some(peer) = self.peers.get_mut(&remote) else { return };
        peer.used -= entry.charged;
        peer.pairs -= 1;
        peer.waiting.retain(|&waiting| waiting != number);
        if peer.pairs == 0 {
            self.peers.remove(&remote);
            shrink_if_sparse(&mut self.peers);
        } else if let Some(&next) = peer.waiting.front() {
            self.wake(next);
        }
    }

    /// As in Nagle's algorithm, requests that are posted behind packets in flight are deferred, here
    /// until [`flush_deferred`](Self::flush_deferred).
    #[inline]
    pub fn post_send<I: IntoIterator<Item = Span>>(
        &mut self,
        number: u32,
        requests: impl Iterator<Item = (SendRequest, I)>,
        output: &mut Output,
    ) -> Posted {
        let Some(entry) = self.pairs.get_mut(&number) else { return Posted::Now };
        requests.for_each(|(request, spans)| entry.pair.post_send(request, spans, output));
        let queue = &entry.pair.requester.queue;
        if queue.in_flight() > 0 && queue.unsent() < MAX_DEFERRED_PACKETS {
            self.lists.defer(entry);
            return Posted::AtNextPoll;
        }
        self.lists.mark_ready(entry);
        Posted::Now
    }

    #[inline]
    pub fn post_receive(
        &mut self,
        number: u32,
        id: WorkId,
        spans: impl IntoIterator<Item = Span>,
        output: &mut Output,
    ) {
        let Some(entry) = self.pairs.get_mut(&number) else { return };
        entry.pair.post_receive(id, spans, output);
        if entry.pair.responder.has_delayed_ack() {
            self.lists.defer(entry);
        }
    }

    /// Puts a queue pair in the error state. A delayed acknowledgement is sent with the next batch.
    pub fn fail(&mut self, number: u32, fault: Fault, output: &mut Output) {
        let Some(entry) = self.pairs.get_mut(&number) else { return };
        entry.pair.fail(fault, output);
        self.lists.mark_ready(entry);
    }

    /// Fails the queue pairs that are waiting for an answer from `remote`.
    pub fn fail_towards(&mut self, remote: SocketAddr, fault: Fault, output: &mut Output) {
        for entry in self.pairs.values_mut() {
            let pair = &mut entry.pair;
            if pair.settings.flow.remote == remote && pair.requester.queue.in_flight() > 0 {
                pair.fail(fault, output);
                self.lists.mark_ready(entry);
            }
        }
    }

    #[inline]
    pub fn receive(
        &mut self,
        packet: &Packet<'_>,
        output: &mut Output,
        now: Instant,
    ) -> Result<(), Counter> {
        let entry = self.pairs.get_mut(&packet.header.destination).ok_or(Counter::Stray)?;
        if entry.pair.is_peer(packet.arrival.flow.remote) {
            entry.pair.receive(packet, output, now);
            self.lists.mark_ready(entry);
        } else {
            entry.pair.settings.stats.count(Counter::Stray);
        }
        Ok(())
    }

    #[inline]
    pub fn has_ready(&self) -> bool {
        !self.lists.ready.is_empty()
    }

    #[inline]
    pub fn has_deferred(&self) -> bool {
        !self.lists.deferred.is_empty()
    }

    /// Lets the deferred requests and the delayed acknowledgements go with the next batch.
    #[inline]
    pub fn flush_deferred(&mut self) {
        while let Some(number) = self.lists.deferred.pop() {
            let Some(entry) = self.pairs.get_mut(&number) else { continue };
            entry.is_deferred = false;
            entry.pair.responder.stop_delaying_ack();
            self.lists.mark_ready(entry);
        }
    }

    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.lists.timers.peek().map(|Reverse((deadline, _))| *deadline)
    }

    #[inline]
    pub fn transmit(&mut self, batch: &mut SendBatch, output: &mut Output, now: Instant) {
        while self.deadline().is_some_and(|deadline| deadline <= now) {
            self.expire_first_timer(output, now);
        }
        while let Some(number) = self.lists.ready.pop_front_if(|_| !batch.is_full()) {
            self.serve(number, batch, output, now);
        }
    }

    fn expire_first_timer(&mut self, output: &mut Output, now: Instant) {
        let Some(Reverse((time, number))) = self.lists.timers.pop() else { return };
        let entry = self.pairs.get_mut(&number).filter(|entry| entry.timer == Some(time));
        let Some(entry) = entry else { return };
        entry.timer = None;
        let pair = &mut entry.pair;
        if pair.requester.recovery.deadline().is_some_and(|deadline| deadline <= now) {
            if let Err(fault) = pair.requester.on_timer(&pair.settings, now) {
                pair.fail(fault, output);
            }
            self.lists.mark_ready(entry);
        }
        self.lists.update_timer(entry);
    }

    fn wake(&mut self, number: u32) {
        if let Some(entry) = self.pairs.get_mut(&number) {
            self.lists.mark_ready(entry);
        }
    }

    /// Gives one queue pair its turn to send.
    #[inline]
    fn serve(&mut self, number: u32, batch: &mut SendBatch, output: &mut Output, now: Instant) {
        let Some(entry) = self.pairs.get_mut(&number) else { return };
        let Some(peer) = self.peers.get_mut(&entry.pair.settings.flow.remote) else { return };
        entry.is_ready = false;
        let (used_before, first_before, len_before) =
            (peer.used, peer.waiting.front().copied(), batch.bytes.len());
        let mut has_more = peer.send_requests(entry, batch, now) == Stop::BatchFull;

        // The acknowledgement follows the requests, because only the last packet of a segmented
        // send may be shorter than the others.
        let pair = &mut entry.pair;
        if batch.bytes.len() > len_before || pair.responder.is_urgent() {
            match pair.responder.transmit(&pair.settings, batch) {
                Ok(more) => has_more |= more,
                Err(fault) => pair.fail(fault, output),
            }
        }
        if entry.pair.responder.has_delayed_ack() {
            self.lists.defer(entry);
        }
        if has_more {
            self.lists.mark_ready(entry);
        }
        self.lists.update_timer(entry);

        // The first waiter gets a turn if room was freed, or if it has only now become the first.
        peer.update_charge(entry);
        if let Some(&first) = peer.waiting.front()
            && first != number
            && (peer.used < used_before || Some(first) != first_before)
        {
            self.wake(first);
        }
    }
}

impl PeerBuffer {
    /// Probes are not charged, so that queue pairs whose peers are gone do not hold up the others.
    #[inline]
    fn update_charge(&mut self, entry: &mut Entry) {
        let requester = &entry.pair.requester;
        let packets = if requester.recovery.is_probing() { 0 } else { requester.queue.in_flight() };
        let charge = packets * packet_cost(&entry.pair.settings);
        self.used = self.used - std::mem::replace(&mut entry.charged, charge) + charge;
    }

    /// Lets a queue pair send as many requests as there is room for, unless others wait before it.
    #[inline]
    fn send_requests(&mut self, entry: &mut Entry, batch: &mut SendBatch, now: Instant) -> Stop {
        self.update_charge(entry);
        let QueuePair { requester, settings, .. } = &mut entry.pair;
        let is_first = self.waiting.front().is_none_or(|&first| first == settings.number);
        let room = self.capacity.saturating_sub(self.used) / packet_cost(settings);
        let quota = match (requester.recovery.is_probing(), is_first) {
            (true, _) => requester.queue.read_chunk,
            (false, true) if self.used == 0 => room.max(requester.queue.read_chunk),
            (false, true) => room,
            (false, false) => 0,
        };
        let unsent = requester.queue.unsent();
        let stop = requester.transmit(settings, quota, batch, now);
        // The first waiter keeps its place until it has sent something, or no longer needs to.
        let has_had_turn = stop == Stop::Idle || requester.queue.unsent() < unsent;
        if is_first && entry.is_waiting && has_had_turn {
            self.waiting.pop_front();
            entry.is_waiting = false;
        }
        if stop == Stop::QuotaUsed && !std::mem::replace(&mut entry.is_waiting, true) {
            self.waiting.push_back(settings.number);
        }
        stop
    }
}
