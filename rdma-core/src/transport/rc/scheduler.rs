//! An engine's connected queue pairs: which one sends next, and their timers.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::net::SocketAddr;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::entry::Entry;
use super::fault::Fault;
use super::path::Path;
use super::queue_pair::QueuePair;
use super::reorder::MAX_HELD_BYTES;
use super::send_buffer::{Claim, SendBuffer};
use super::send_queue::SendRequest;
use super::settings::PairSettings;
use crate::buffer::Span;
use crate::transport::output::{Output, Reset};
use crate::transport::packet::{Packet, SocketBuffers};
use crate::transport::send_batch::SendBatch;
use crate::transport::stats::Counter;
use crate::transport::tables::shrink_if_sparse;
use crate::wire::extensions::Features;
use crate::wire::roce::{Header, ROCE_PORT};
use crate::work::{Posted, Reason, WorkId};

/// Requests are no longer deferred once this many packets wait, which fill a segmented send.
const MAX_DEFERRED_PACKETS: u64 = 64;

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
        if !std::mem::replace(&mut entry.listed.ready, true) {
            self.ready.push_back(entry.number());
        }
    }

    #[inline]
    fn defer(&mut self, entry: &mut Entry) {
        if !std::mem::replace(&mut entry.listed.deferred, true) {
            self.deferred.push(entry.number());
        }
    }

    /// Nearly every acknowledgement moves a deadline later. The heap is not updated for that: the
    /// old entry expires early, and is then replaced.
    #[inline]
    fn update_timer(&mut self, entry: &mut Entry) {
        if let Some(deadline) = entry.deadline()
            && entry.listed.timer.is_none_or(|timer| deadline < timer)
        {
            entry.listed.timer = Some(deadline);
            self.timers.push(Reverse((deadline, entry.number())));
        }
    }
}

pub(crate) struct Scheduler {
    /// The entries are boxed, because the table has up to twice as many places as entries.
    pairs: FxHashMap<u32, Box<Entry>>,
    paths: FxHashMap<SocketAddr, Path>,
    lists: Lists,
    pub send_buffer: SendBuffer,
    receive_buffer: usize,
    /// The memory that the queue pairs' early packets take.
    held_bytes: usize,
}

impl Scheduler {
    pub fn new(buffers: SocketBuffers) -> Self {
        let (pairs, paths, lists) = Default::default();
        let (send_buffer, receive_buffer) = (SendBuffer::new(buffers.send), buffers.receive);
        Self { pairs, paths, lists, send_buffer, receive_buffer, held_bytes: 0 }
    }

    pub fn add(&mut self, settings: PairSettings) {
        let path = self.paths.entry(settings.flow.remote);
        let path = path.or_insert_with(|| Path::new(&settings, self.receive_buffer));
        path.pairs.insert((settings.remote_number, settings.local.number));
        self.pairs.insert(settings.local.number, Box::new(Entry::new(QueuePair::new(settings))));
        // The lists get their room now, so that the steady state allocates nothing.
        let count = self.pairs.len();
        path.waiting.reserve(path.pairs.len());
        path.active.reserve(path.pairs.len());
        self.lists.ready.reserve(count);
        self.lists.deferred.reserve(count);
        self.lists.timers.reserve((64 + 2 * count).saturating_sub(self.lists.timers.len()));
    }

    /// Afterwards nothing here refers to the queue pair's memory. Its number stays in the lists, and
    /// is skipped, since searching them would make many removals slow.
    pub fn remove(&mut self, number: u32) {
        let Some(entry) = self.pairs.remove(&number) else { return };
        self.held_bytes -= entry.pair.responder.early.bytes();
        shrink_if_sparse(&mut self.pairs);
        if self.pairs.is_empty() {
            self.lists = Lists::default();
            (self.send_buffer.waiting, self.send_buffer.waiting_prompt) = Default::default();
        }
        let PairSettings { flow, remote_number, .. } = entry.pair.settings;
        let Some(path) = self.paths.get_mut(&flow.remote) else { return };
        path.in_flight -= entry.charged;
        path.pairs.remove(&(remote_number, number));
        if path.pairs.is_empty() {
            self.paths.remove(&flow.remote);
            return shrink_if_sparse(&mut self.paths);
        }
        if path.active.len() > 2 * path.pairs.len() {
            path.active.retain(|number| self.pairs.contains_key(number));
        }
        self.wake_first_waiter(flow.remote);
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
        if queue.outstanding() > 0 && queue.unsent() < MAX_DEFERRED_PACKETS {
            self.lists.defer(entry);
            return Posted::AtNextPoll;
        }
        self.lists.mark_ready(entry);
        Posted::Now
    }

    #[inline]
    pub fn post_receives<I: IntoIterator<Item = Span>>(
        &mut self,
        number: u32,
        receives: impl IntoIterator<Item = (WorkId, I)>,
        output: &mut Output,
    ) {
        let Some(entry) = self.pairs.get_mut(&number) else { return };
        receives.into_iter().for_each(|(id, spans)| entry.pair.post_receive(id, spans, output));
        if entry.pair.responder.has_delayed_ack() {
            self.lists.defer(entry);
        }
    }

    /// Puts a queue pair in the error state. A delayed acknowledgement is sent with the next batch.
    pub fn fail(&mut self, number: u32, fault: Fault, output: &mut Output) {
        let Some(entry) = self.pairs.get_mut(&number) else { return };
        self.held_bytes -= entry.pair.responder.early.bytes();
        entry.pair.fail(fault, output);
        self.lists.mark_ready(entry);
    }

    /// Fails the queue pairs that have requests for `remote`.
    pub fn fail_towards(&mut self, remote: SocketAddr, fault: Fault, output: &mut Output) {
        let Some(path) = self.paths.get_mut(&remote) else { return };
        for number in std::mem::take(&mut path.active) {
            let Some(entry) = self.pairs.get_mut(&number) else { continue };
            entry.listed.active = false;
            if entry.pair.requester.queue.is_busy() && entry.pair.settings.flow.remote == remote {
                self.fail(number, fault, output);
            }
        }
    }

    /// The path to `remote` has turned out not to carry full packets. A connection's MTU cannot
    /// change, so towards an embedded peer its packets are fragmented from now on. A standard peer
    /// takes no fragments.
    pub fn on_packet_too_large(&mut self, remote: SocketAddr, output: &mut Output) {
        if remote.port() == ROCE_PORT {
            return self.fail_towards(remote, Fault::peer_lost(Reason::PacketTooLarge), output);
        }
        for (_, number) in self.paths.get(&remote).into_iter().flat_map(|path| &path.pairs) {
            if let Some(entry) = self.pairs.get_mut(number) {
                entry.pair.settings.flow.may_fragment = true;
            }
        }
    }

    /// Fails the queue pair that a reset is about. Only someone who saw one of its unacknowledged
    /// packets can know the two random numbers that the reset has to repeat.
    pub fn on_reset(&mut self, reset: Reset, output: &mut Output) {
        if let Some(number) = self.target_of(reset) {
            self.fail(number, Fault::peer_lost(Reason::PeerReset), output);
        }
    }

    /// The queue pair that this reset would fail.
    pub fn target_of(&self, Reset { remote, remote_number, psn }: Reset) -> Option<u32> {
        let path = self.paths.get(&remote)?;
        let mut named = path.pairs.range((remote_number, 0)..=(remote_number, u32::MAX));
        let is_meant = |(_, number): &&(u32, u32)| {
            let QueuePair { settings, requester, .. } = &self.pairs[number].pair;
            settings.peer.features.contains(Features::RESET)
                && requester.queue.is_busy()
                && requester.queue.number_after(psn, settings).is_some()
        };
        named.find(is_meant).map(|&(_, number)| number)
    }

    #[inline]
    pub fn receive(
        &mut self,
        packet: &Packet<'_>,
        output: &mut Output,
        now: Instant,
    ) -> Result<(), Counter> {
        let entry = self.pairs.get_mut(&packet.header.destination).ok_or(Counter::Stray)?;
        if !entry.pair.is_peer(packet.arrival.flow.remote) {
            entry.pair.settings.local.stats.count(Counter::Stray);
            return Ok(());
        }
        if packet.ack.is_some() && !entry.pair.settings.carries_acks() {
            return Err(Counter::Corrupt);
        }
        let room = MAX_HELD_BYTES - self.held_bytes;
        self.held_bytes -= entry.pair.responder.early.bytes();
        let mut answer = |entry: &mut Entry, answer: (&Header, &[u8]), output: &mut Output| {
            let path = self.paths.get_mut(&entry.pair.settings.flow.remote);
            path.is_some_and(|path| entry.on_answer(answer, path, output, now))
        };
        let needs_turn = if packet.header.operation.is_request() {
            entry.pair.on_request(packet, room, output);
            packet.ack.is_some_and(|ack| answer(entry, (&ack.header(), &[]), output))
        } else {
            answer(entry, (&packet.header, packet.payload), output)
        };
        self.held_bytes += entry.pair.responder.early.bytes();
        // In a ping-pong nothing is left to send now, and a turn that only found that out would
        // delay the message's delivery.
        if needs_turn || entry.pair.responder.is_urgent() {
            self.lists.mark_ready(entry);
        } else if entry.pair.responder.has_delayed_ack() {
            self.lists.defer(entry);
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
            entry.listed.deferred = false;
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
        while !batch.is_full() {
            if let Some(number) = self.lists.ready.pop_front() {
                self.serve(number, Claim::Bulk, batch, output, now);
            } else if let Some((number, line)) = self.send_buffer.next_turn() {
                let Some(entry) = self.pairs.get_mut(&number) else { continue };
                match line {
                    Claim::Prompt => entry.listed.awaiting_prompt_room = false,
                    _ => entry.listed.awaiting_room = false,
                }
                self.serve(number, Claim::Turn, batch, output, now);
            } else {
                break;
            }
        }
    }

    fn expire_first_timer(&mut self, output: &mut Output, now: Instant) {
        let Some(Reverse((time, number))) = self.lists.timers.pop() else { return };
        let entry = self.pairs.get_mut(&number).filter(|entry| entry.listed.timer == Some(time));
        let Some(entry) = entry else { return };
        entry.listed.timer = None;
        if entry.deadline().is_none_or(|deadline| deadline > now) {
            return self.lists.update_timer(entry);
        }
        // Its turn sets the timer again.
        self.lists.mark_ready(entry);
        let QueuePair { requester, settings, .. } = &mut entry.pair;
        let Some(path) = self.paths.get_mut(&settings.flow.remote) else { return };
        let was_silent = path.is_silent();
        let result = requester.on_timer(settings, path, now);
        if path.is_silent() && !was_silent {
            for waiter in &path.waiting {
                if let Some(entry) = self.pairs.get_mut(waiter) {
                    self.lists.mark_ready(entry);
                }
            }
        }
        if let Err(fault) = result {
            self.fail(number, fault, output);
        }
    }

    fn wake_first_waiter(&mut self, remote: SocketAddr) {
        let Some(path) = self.paths.get_mut(&remote) else { return };
        while let Some(first) = path.waiting.front() {
            // A removed queue pair's number may be another's by now.
            let is_waiter = |entry: &&mut Box<Entry>| {
                entry.listed.waiting && entry.pair.settings.flow.remote == remote
            };
            if let Some(entry) = self.pairs.get_mut(first).filter(is_waiter) {
                return self.lists.mark_ready(entry);
            }
            path.waiting.pop_front();
        }
    }

    /// Gives one queue pair its turn to send.
    #[inline]
    fn serve(
        &mut self,
        number: u32,
        claim: Claim,
        batch: &mut SendBatch,
        output: &mut Output,
        now: Instant,
    ) {
        let Some(entry) = self.pairs.get_mut(&number) else { return };
        let remote = entry.pair.settings.flow.remote;
        let Some(path) = self.paths.get_mut(&remote) else { return };
        entry.listed.ready = false;
        let (in_flight_before, first_before) = (path.in_flight, path.waiting.front().copied());
        self.held_bytes -= entry.pair.responder.early.bytes();
        let has_more = entry.transmit(path, (&mut self.send_buffer, claim), batch, output, now);
        self.held_bytes += entry.pair.responder.early.bytes();
        if entry.pair.responder.has_delayed_ack() {
            self.lists.defer(entry);
        }
        if has_more {
            self.lists.mark_ready(entry);
        }
        self.lists.update_timer(entry);

        // The first waiter gets a turn if room was freed, or if it has only now become the first.
        if let Some(&first) = path.waiting.front()
            && first != number
            && (path.in_flight < in_flight_before || Some(first) != first_before)
        {
            self.wake_first_waiter(remote);
        }
    }
}
