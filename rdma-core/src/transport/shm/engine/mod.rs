//! One end of a link: its two rings, and the channels that share them.

mod handshake;

use std::collections::VecDeque;
use std::time::Duration;

pub(crate) use handshake::Handshake;
use rustc_hash::FxHashMap;

use super::channel::{Channel, Ending, State};
use super::requester::Sent;
use super::responder::Placed;
use super::ring::{Reader, RingMemory, Violation, Writer};
use super::starved::Starved;
use crate::buffer::Span;
use crate::transport::local_settings::LocalSettings;
use crate::transport::output::Output;
use crate::transport::rc::{Fault, SendRequest};
use crate::transport::stats::Counter;
use crate::transport::tables::shrink_if_sparse;
use crate::wire::shm::{Header, RESENT, kind};
use crate::work::{Reason, Status, WorkId};

/// So many refusals may wait behind a full ring, beyond the records that channels account for.
const MAX_UNREAD_REFUSALS: usize = 4096;

/// Like the engine for packets, this reports through `output` and `handshakes`, which its caller
/// empties. It reads and writes the rings itself, so that each byte is copied only once at each end.
pub(crate) struct Engine<M> {
    reader: Reader<M>,
    writer: Writer<M>,
    channels: FxHashMap<u32, Channel>,
    most_channels: usize,
    next_id: u32,
    /// The peer's `JOIN`s that have no answer yet, each with its flags until the peer gives it up.
    requests: FxHashMap<u32, Option<u8>>,
    /// Records that open, close and restart channels. They go ahead of all others.
    control: VecDeque<Header>,
    /// The channels with something to send, in turn.
    ready: VecDeque<u32>,
    starved: Starved,
    /// How many channels have requests that have not completed.
    busy: usize,
    /// Something that is ready should not wait for the application's reply.
    is_urgent: bool,
    /// The peer has been given records or room since it was last checked for sleep.
    has_published: bool,
    /// The link carries nothing any more.
    is_halted: bool,
    /// The link's progress when it was last found settled, unless a channel has ended since.
    settled_at: Option<(u64, u64)>,
    pub output: Output,
    pub handshakes: Vec<Handshake>,
}

impl<M: RingMemory> Engine<M> {
    pub fn new(incoming: M, outgoing: M) -> Self {
        Self {
            reader: Reader::new(incoming),
            writer: Writer::new(outgoing),
            channels: FxHashMap::default(),
            most_channels: 0,
            next_id: 0,
            requests: FxHashMap::default(),
            control: VecDeque::with_capacity(4),
            ready: VecDeque::new(),
            starved: Starved::default(),
            busy: 0,
            is_urgent: false,
            has_published: false,
            is_halted: false,
            settled_at: None,
            output: Output::default(),
            handshakes: Vec::new(),
        }
    }

    /// Fails the channel, if it has not failed, and forgets it.
    pub fn remove(&mut self, id: u32) {
        self.fail(id, Fault::flush(Reason::Unstated));
        self.channels.remove(&id);
        self.settled_at = None;
        shrink_if_sparse(&mut self.channels);
    }

    /// Returns whether the requests are one short one behind others that are in flight. Such a one
    /// can wait a moment for more to go with it.
    #[inline]
    pub fn post_send(
        &mut self,
        id: u32,
        requests: impl Iterator<Item = (SendRequest, impl Iterator<Item = Span>)>,
    ) -> bool {
        let Some(channel) = self.channels.get_mut(&id) else { return false };
        if let State::Failed(fault) = channel.state {
            requests.for_each(|(request, _)| self.output.flush(request.id, fault.reason));
            return false;
        }
        let (was_busy, mut count, mut len) = (channel.requester.is_busy(), 0, 0);
        for (request, spans) in requests {
            (count, len) = (count + 1, channel.requester.post(request, spans));
        }
        self.busy += usize::from(!was_busy && count > 0);
        if channel.state == State::PeerClosed {
            self.fail(id, Fault::peer_lost(Reason::Unstated));
        } else {
            mark_ready(&mut self.ready, id, channel);
        }
        was_busy && count == 1 && len <= M::MAX_PAYLOAD / 32
    }

    #[inline]
    pub fn post_receives(
        &mut self,
        id: u32,
        receives: impl Iterator<Item = (WorkId, impl IntoIterator<Item = Span>)>,
    ) {
        let Some(channel) = self.channels.get_mut(&id) else { return };
        if let State::Failed(fault) = channel.state {
            return receives.for_each(|(id, _)| self.output.flush(id, fault.reason));
        }
        receives.for_each(|(id, spans)| channel.responder.post(id, spans));
        if channel.responder.owes_credits() {
            self.is_urgent = true;
            mark_ready(&mut self.ready, id, channel);
        }
    }

    /// An earlier fault stands.
    pub fn fail(&mut self, id: u32, fault: Fault) {
        self.end_channel(id, (None, fault));
    }

    #[cold]
    fn end_channel(&mut self, id: u32, (refusal, fault): Ending) {
        let Some(channel) = self.channels.get_mut(&id) else { return };
        match channel.state {
            State::Failed(_) => return,
            State::PeerClosed => {}
            _ if self.is_halted => {}
            State::Joining | State::Open => {
                let (header, status) =
                    (channel.responder.header(id), refusal.map_or(0, Status::code));
                self.control.push_back(Header {
                    kind: kind::CLOSE,
                    immediate: status.into(),
                    ..header
                });
            }
        }
        self.busy -= usize::from(channel.requester.is_busy());
        channel.fail(fault, &mut self.output);
        let LocalSettings { number, stats, shared_receives, .. } = &channel.settings.local;
        refusal.inspect(|_| stats.count(Counter::Refused));
        shared_receives.as_ref().inspect(|receives| self.starved.remove(id, receives));
        if refusal.is_some() || shared_receives.is_some() {
            self.output.failed.push(*number);
        }
    }

    /// Takes the records that have arrived. It stops after a whole ring of them, which is at least
    /// all that were there when it began.
    #[inline]
    pub fn receive(&mut self) -> Result<(), Violation> {
        let end = self.reader.consumed() + M::CAPACITY as u64;
        while self.reader.consumed() < end
            && !self.is_halted
            && let Some((header, payload)) = self.reader.peek()?
        {
            let id = header.channel;
            match self.channels.get_mut(&id) {
                Some(channel) if channel.state == State::Open && is_for_open_channel(&header) => {
                    let was_busy = channel.requester.is_busy();
                    let placed = channel.on_record(&header, payload, &mut self.output);
                    self.busy -= usize::from(was_busy && !channel.requester.is_busy());
                    let is_urgent = placed == Ok(Placed::Executed) || channel.has_urgent_records();
                    if is_urgent || placed == Ok(Placed::Received) {
                        self.is_urgent |= is_urgent;
                        mark_ready(&mut self.ready, id, channel);
                    }
                    if let Some(receives) = &channel.settings.local.shared_receives {
                        if header.flags & RESENT != 0 || channel.state != State::Open {
                            self.starved.remove(id, receives);
                        }
                        if placed == Ok(Placed::Starved) {
                            self.starved.add(id, receives);
                        }
                    }
                    if let Err(ending) = placed {
                        self.answer_before_refusing(id);
                        self.end_channel(id, ending);
                    }
                }
                _ => self.on_control(&header)?,
            }
            self.has_published |= self.reader.pop(&header);
        }
        // A channel has at most a greeting, a `RESEND` and a `CLOSE` waiting.
        match self.control.len() > MAX_UNREAD_REFUSALS + 3 * self.most_channels {
            true => Err(Violation("it asks without reading the answers")),
            false => Ok(()),
        }
    }

    /// The READs before a refused request are not at fault, so they get their responses, as far as
    /// the ring has room.
    #[cold]
    fn answer_before_refusing(&mut self, id: u32) {
        let Some(channel) = self.channels.get_mut(&id) else { return };
        if channel.state == State::Open && self.control.is_empty() {
            let (responder, writer) = (&mut channel.responder, &mut self.writer);
            while matches!(
                responder.transmit(&channel.settings, responder.header(id), writer),
                Ok(Sent::Record)
            ) {}
        }
    }

    /// Sends all that the ring has room for.
    #[inline]
    pub fn transmit(&mut self) -> Result<(), Violation> {
        self.is_urgent = false;
        if self.is_halted {
            self.control.clear();
            self.ready.clear();
            return Ok(());
        }
        let start = self.writer.written();
        // The room is looked up at most once, so a fast reader cannot keep this thread here.
        if !self.fill_ring() {
            self.writer.refresh()?;
            self.fill_ring();
        }
        self.has_published |= self.writer.publish() || self.writer.written() != start;
        Ok(())
    }

    /// Returns false if room ran out.
    #[inline]
    fn fill_ring(&mut self) -> bool {
        loop {
            while let Some(header) = self.control.pop_front_if(|_| self.writer.has_room(0)) {
                self.writer.push(header);
            }
            let Some(&id) = self.ready.front().filter(|_| self.control.is_empty()) else {
                return self.control.is_empty();
            };
            let Some(channel) = self.channels.get_mut(&id).filter(|it| it.state == State::Open)
            else {
                self.ready.pop_front();
                continue;
            };
            match channel.transmit(id, &mut self.writer) {
                Ok(Sent::Record) => self.ready.rotate_left(1),
                Ok(Sent::NoRoom) => return false,
                Ok(Sent::Nothing) => (channel.is_ready, _) = (false, self.ready.pop_front()),
                Err(ending) => self.end_channel(id, ending),
            }
        }
    }

    /// Whether anything waits to be sent.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        !self.ready.is_empty() || !self.control.is_empty()
    }

    /// Whether more than acknowledgements of messages has become ready since the last transmit.
    #[inline]
    pub fn is_urgent(&self) -> bool {
        self.is_urgent || !self.control.is_empty()
    }

    /// Whether the caller must now wake the peer.
    #[inline]
    pub fn take_sleeper(&mut self) -> bool {
        std::mem::take(&mut self.has_published) && {
            let is_asleep = self.writer.take_sleeper();
            self.writer.prepare();
            is_asleep
        }
    }

    /// Where the next record will appear in the incoming ring.
    #[inline]
    pub fn watched_offset(&self) -> usize {
        self.reader.watched_offset()
    }

    /// How many bytes have been received, and how many sent.
    #[inline]
    pub fn progress(&self) -> (u64, u64) {
        (self.reader.consumed(), self.writer.written())
    }

    /// Whether any channel waits for a shared receive.
    #[inline]
    pub fn is_starved(&self) -> bool {
        !self.starved.is_empty()
    }

    /// Asks starved channels to send again, as far as there are receives for them.
    pub fn resume_starved(&mut self) {
        self.starved.resume(|id| {
            let may_take = |it: &&Channel| {
                it.state == State::Open
                    && it.settings.local.shared_receives.as_ref().is_some_and(|it| !it.is_paused())
            };
            let header = self.channels.get(&id).filter(may_take).map(|it| it.responder.header(id));
            self.control.extend(header.map(|header| Header { kind: kind::RESEND, ..header }));
            header.is_some()
        });
    }

    /// The channel may take shared receives again.
    pub fn on_unpaused(&mut self, id: u32) {
        let dropping = self.channels.get(&id).filter(|it| it.responder.is_dropping);
        if let Some(receives) = dropping.and_then(|it| it.settings.local.shared_receives.as_ref()) {
            self.starved.add(id, receives);
        }
    }

    /// Whether any request has yet to complete.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.busy > 0
    }

    pub fn has_channels(&self) -> bool {
        !self.channels.is_empty()
    }

    /// Tells the peer exactly how much has been read. Returns whether it has read everything too, and
    /// this end waits for nothing.
    pub fn settle(&mut self) -> Result<bool, Violation> {
        self.reader.publish();
        self.control.shrink_to(MAX_UNREAD_REFUSALS / 64);
        shrink_if_sparse(&mut self.requests);
        self.settled_at = Some(self.progress());
        Ok(self.writer.refresh()? && !self.is_waiting())
    }

    /// Whether anything has happened since [`settle`](Self::settle) returned true.
    pub fn has_been_used(&self) -> bool {
        self.settled_at != Some(self.progress()) || self.is_waiting()
    }

    fn is_waiting(&self) -> bool {
        self.has_unsent() || self.is_busy() || self.is_starved()
    }

    /// Nothing has come from the peer for this long, although requests are waiting. This asks for a
    /// sign of life, and fails the channels whose timeout has passed.
    pub fn on_silence(&mut self, silence: Duration) {
        if self.control.is_empty() {
            self.control.push_back(Header::new(kind::PING, 0));
        }
        let has_expired =
            |it: &Channel| it.requester.is_busy() && it.settings.local.peer_timeout <= silence;
        let expired = self.channels.iter().filter_map(|(&id, it)| has_expired(it).then_some(id));
        for id in Vec::from_iter(expired) {
            self.fail(id, Fault::peer_lost(Reason::Unstated));
        }
    }

    /// Stops receiving and sending. The channels fail when the link is [ended](Self::end).
    pub fn halt(&mut self) {
        self.is_halted = true;
    }

    /// Ends the link. Returns the numbers of the queue pairs that have lost their peer by it.
    pub fn end(&mut self, reason: Reason) -> Vec<u32> {
        self.halt();
        self.requests.clear();
        let mut lost = Vec::new();
        for (&id, channel) in &mut self.channels {
            let number = channel.settings.local.number;
            if channel.state == State::Joining {
                channel.state = State::PeerClosed;
                self.handshakes.push(Handshake::Answered {
                    channel: id,
                    number,
                    is_accepted: false,
                });
            } else if channel.state == State::Open {
                lost.push((id, number));
            }
        }
        lost.iter().for_each(|&(id, _)| self.fail(id, Fault::peer_lost(reason)));
        lost.into_iter().map(|(_, number)| number).collect()
    }
}

#[inline]
fn is_for_open_channel(header: &Header) -> bool {
    (kind::CLOSE..=kind::RESEND).contains(&header.kind)
}

#[inline]
fn mark_ready(ready: &mut VecDeque<u32>, id: u32, channel: &mut Channel) {
    if !std::mem::replace(&mut channel.is_ready, true) {
        ready.push_back(id);
    }
}
