//! The receiving half of a channel: checks the peer's requests, and carries them out on local memory.

use std::collections::VecDeque;

use super::requester::Sent;
use super::ring::{Payload, RingMemory, Writer};
use super::settings::PairSettings;
use crate::buffer::{Access, MAX_LEN, Span};
use crate::options::QueuePairOptions;
use crate::transport::rc::Fault;
use crate::transport::receive_queue::ReceiveQueue;
use crate::transport::regions::RemoteRange;
use crate::wire::shm::{Header, RESENT, kind};
use crate::work::{RawCompletion, Reason, Report, Status, WorkId};

/// A request that ends the channel: the status that the peer gets for it, and this end's fault.
pub(super) struct Refusal(pub Status, pub Fault);

const INVALID: Refusal = Refusal(Status::REMOTE_INVALID_REQUEST, Fault::flush(Reason::Unstated));
const NO_ACCESS: Refusal =
    Refusal(Status::REMOTE_ACCESS_ERROR, Fault::flush(Reason::AccessRefused));
const TOO_LONG: Refusal =
    Refusal(Status::REMOTE_INVALID_REQUEST, Fault::of_receive(Status::LOCAL_LENGTH_ERROR));

/// What a record achieved.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Placed {
    /// More of the message follows, or the record was dropped.
    Nothing,
    /// A receive has completed. Its acknowledgement can wait for a reply.
    Received,
    /// A one-sided operation has been executed. The application will not hear of it.
    Executed,
    /// There is no shared receive, so requests are dropped until they are sent again.
    Starved,
}

enum Response {
    Read(RemoteRange),
    Atomic(u64),
}

/// A message whose first record has arrived and whose last has not.
#[derive(Clone, Copy)]
struct Unfinished {
    kind: u8,
    flags: u8,
    remaining: u32,
    len: u32,
}

pub(super) struct Responder {
    pub receives: ReceiveQueue,
    unfinished: Option<Unfinished>,
    responses: VecDeque<Response>,
    /// How many requests have been executed, and how many receives posted. Both wrap.
    executed: u16,
    posted: u16,
    /// The same two, as the peer last heard them.
    reported: (u16, u16),
    is_peer_blocked: bool,
    pub is_dropping: bool,
}

impl Responder {
    pub fn new(depth: usize, max_segments: usize, reads: usize) -> Self {
        Self {
            receives: ReceiveQueue::new(depth, max_segments),
            unfinished: None,
            responses: VecDeque::with_capacity(reads),
            executed: 0,
            posted: 0,
            reported: (0, 0),
            is_peer_blocked: false,
            is_dropping: false,
        }
    }

    #[inline]
    pub fn post(&mut self, id: WorkId, spans: impl IntoIterator<Item = Span>) {
        self.receives.push(id, spans);
        self.posted = self.posted.wrapping_add(1);
    }

    pub fn on_peer_blocked(&mut self) {
        self.is_peer_blocked = true;
    }

    /// A header with this end's counts, and no kind yet.
    #[inline]
    pub fn header(&self, channel: u32) -> Header {
        Header { channel, executed: self.executed, receives: self.posted, ..Header::default() }
    }

    /// Notes that a record has carried the counts.
    #[inline]
    pub fn on_reported(&mut self) {
        self.is_peer_blocked &= self.reported.1 == self.posted;
        self.reported = (self.executed, self.posted);
    }

    /// New credits alone are worth a record only if the peer waits for them.
    #[inline]
    pub fn owes_credits(&self) -> bool {
        self.is_peer_blocked && self.reported.1 != self.posted
    }

    #[inline]
    pub fn owes_ack(&self) -> bool {
        self.reported.0 != self.executed || self.owes_credits()
    }

    #[inline]
    pub fn has_responses(&self) -> bool {
        !self.responses.is_empty()
    }

    #[inline]
    pub fn on_request<M: RingMemory>(
        &mut self,
        settings: &PairSettings,
        header: &Header,
        payload: Payload<'_, M>,
        done: &mut Vec<RawCompletion>,
    ) -> Result<Placed, Refusal> {
        self.is_dropping &= header.flags & RESENT == 0;
        if self.is_dropping {
            return Ok(Placed::Nothing);
        }
        let placed = match header.kind {
            kind::SEND | kind::WRITE => self.place(settings, header, payload, done)?,
            _ => self.queue_response(settings, header, payload).map(|()| Placed::Executed)?,
        };
        let has_finished = matches!(placed, Placed::Received | Placed::Executed);
        self.executed = self.executed.wrapping_add(has_finished.into());
        Ok(placed)
    }

    #[inline]
    fn place<M: RingMemory>(
        &mut self,
        settings: &PairSettings,
        header: &Header,
        payload: Payload<'_, M>,
        done: &mut Vec<RawCompletion>,
    ) -> Result<Placed, Refusal> {
        let &Header { kind, remaining, .. } = header;
        let (flags, is_write) = (header.flags & !RESENT, kind == kind::WRITE);
        // A record must go on exactly where the last one ended. Otherwise a message could have a
        // gap, through which its buffer's earlier contents would show.
        let len = match self.unfinished {
            None if remaining as usize <= MAX_LEN => remaining,
            Some(it) if (it.kind, it.flags, it.remaining) == (kind, flags, remaining) => it.len,
            _ => return Err(INVALID),
        };
        let after = remaining.checked_sub(header.len.into()).ok_or(INVALID)?;
        let needs_receive = !is_write || header.immediate().is_some();
        if needs_receive && self.receives.is_empty() {
            // A queue pair with receives of its own has given credits, which the peer has exceeded.
            settings
                .local
                .shared_receives
                .as_ref()
                .ok_or(INVALID)?
                .move_oldest_to(&mut self.receives);
            if self.receives.is_empty() {
                self.is_dropping = true;
                return Ok(Placed::Starved);
            }
        }
        if is_write {
            // All of the rest is checked, so that a WRITE which runs out of bounds changes nothing.
            let rest = RemoteRange { key: header.key, address: header.address, len: remaining };
            let copy = |memory: Span| payload.copy_to(memory.get(0, header.len.into()));
            settings.local.keys.with_range(rest, Access::WRITE, copy).ok_or(NO_ACCESS)?;
        } else {
            let (offset, end) = ((len - remaining) as usize, len as usize);
            let parts = self.receives.parts_of_oldest(offset, header.len.into(), end);
            payload.copy_to(parts.ok_or(TOO_LONG)?);
        }
        self.unfinished = (after > 0).then_some(Unfinished { kind, flags, remaining: after, len });
        if after > 0 {
            return Ok(Placed::Nothing);
        }
        let Some(id) = needs_receive.then(|| self.receives.pop()).flatten() else {
            return Ok(Placed::Executed);
        };
        let report = Report::received(settings.local.number, len, header.immediate(), is_write);
        done.push(RawCompletion::new(id, report));
        Ok(Placed::Received)
    }

    fn queue_response<M: RingMemory>(
        &mut self,
        settings: &PairSettings,
        header: &Header,
        payload: Payload<'_, M>,
    ) -> Result<(), Refusal> {
        let range = RemoteRange { key: header.key, address: header.address, len: header.remaining };
        if self.unfinished.is_some() || self.responses.len() >= QueuePairOptions::MAX_READS.into() {
            return Err(INVALID);
        }
        let response = if header.kind == kind::READ && range.len as usize <= MAX_LEN {
            settings
                .local
                .keys
                .with_range(range, Access::READ, |_| ())
                .map(|()| Response::Read(range))
        } else if header.kind != kind::READ && header.len == 16 && range.address.is_multiple_of(8) {
            let [first, second] = payload.operands();
            let update = |old: u64| match header.kind {
                kind::FETCH_ADD => old.wrapping_add(first),
                _ if old == first => second,
                _ => old,
            };
            settings.local.keys.update_word(range.key, range.address, update).map(Response::Atomic)
        } else {
            return Err(INVALID);
        };
        self.responses.push_back(response.ok_or(NO_ACCESS)?);
        Ok(())
    }

    /// Sends the next record of a response. A READ's key is checked again for each, so that nothing
    /// is read once it has been revoked.
    pub fn transmit<M: RingMemory>(
        &mut self,
        settings: &PairSettings,
        header: Header,
        writer: &mut Writer<M>,
    ) -> Result<Sent, Refusal> {
        let len = match self.responses.front() {
            None => return Ok(Sent::Nothing),
            Some(Response::Read(rest)) => (rest.len as usize).min(M::MAX_PAYLOAD),
            Some(Response::Atomic(_)) => 0,
        };
        if !writer.has_room(len) {
            return Ok(Sent::NoRoom);
        }
        match &mut self.responses[0] {
            &mut Response::Atomic(address) => {
                writer.push(Header { kind: kind::ATOMIC_RESPONSE, address, ..header });
            }
            Response::Read(rest) => {
                let (part, copy) = (rest.split_off_front(len as u32), writer.payload());
                let copy = |memory| copy.copy_from([memory]);
                settings.local.keys.with_range(part, Access::READ, copy).ok_or(NO_ACCESS)?;
                writer.push(Header { kind: kind::READ_RESPONSE, len: len as u16, ..header });
                if rest.len > 0 {
                    return Ok(Sent::Record);
                }
            }
        }
        self.responses.pop_front();
        Ok(Sent::Record)
    }

    pub fn flush(&mut self, status: Status, reason: Reason, done: &mut Vec<RawCompletion>) {
        done.extend(self.receives.flush(status, reason));
        self.responses.clear();
    }
}
