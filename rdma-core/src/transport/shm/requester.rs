//! The sending half of a channel: cuts requests into records, and completes them as the peer
//! reports them executed.

use std::collections::VecDeque;

use super::ring::{Payload, RingMemory, Writer};
use crate::buffer::Span;
use crate::transport::rc::{Fault, SendRequest};
use crate::transport::scatter_gather::{SgList, SgQueue};
use crate::wire::shm::{Header, IMMEDIATE, RESENT, kind};
use crate::work::{RawCompletion, Reason, RequestKind, Status};

const BAD_RESPONSE: Fault = Fault::of_send(Status::BAD_RESPONSE);

struct Wqe {
    request: SendRequest,
    data: SgList,
}

impl Wqe {
    #[inline]
    fn needs_receive(&self) -> bool {
        self.request.kind == RequestKind::Send || self.request.immediate.is_some()
    }
}

/// What came of an attempt to send one record.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sent {
    Record,
    /// There is nothing to send until something is posted or the peer answers.
    Nothing,
    NoRoom,
}

/// The peer's receives, as far as this end may count on them. The counts wrap.
#[derive(Clone, Copy, Default)]
struct Credits {
    posted: u16,
    used: u16,
    /// The peer has been asked for more since `posted` last changed.
    has_asked: bool,
}

/// ```text
/// | executed, but behind a READ | sent | partly sent, or not at all |
/// 0                        executed    sent                  wqes.len()
/// ```
pub(super) struct Requester {
    wqes: VecDeque<Wqe>,
    buffers: SgQueue,
    executed: usize,
    sent: usize,
    /// How much has been sent of the request at `sent`, and received of the oldest one's response.
    offset: usize,
    fetched: usize,
    /// The peer's last count of executed requests.
    peer_executed: u16,
    /// How many READs and atomic operations have been sent and not answered, and how many may be.
    reads: u8,
    read_depth: u8,
    /// `None` if the peer shares its receives.
    credits: Option<Credits>,
    /// The flag that the next record must carry because it answers a `RESEND`, or zero.
    resent: u8,
}

impl Requester {
    pub fn new(depth: usize, max_segments: usize, read_depth: u8) -> Self {
        Self {
            wqes: VecDeque::with_capacity(depth),
            buffers: SgQueue::new(depth, max_segments),
            executed: 0,
            sent: 0,
            offset: 0,
            fetched: 0,
            peer_executed: 0,
            reads: 0,
            read_depth,
            credits: Some(Credits::default()),
            resent: 0,
        }
    }

    pub fn do_without_credits(&mut self) {
        self.credits = None;
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.wqes.is_empty()
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.sent < self.wqes.len()
    }

    /// Returns the request's length.
    #[inline]
    pub fn post(&mut self, request: SendRequest, spans: impl Iterator<Item = Span>) -> usize {
        let data = self.buffers.push(spans);
        self.wqes.push_back(Wqe { request, data });
        data.len
    }

    /// Sends the next record, if it may go. `header` has the channel and the responder's counts.
    /// `on_blocked` is called when the peer's receives have run out.
    #[inline]
    pub fn transmit<M: RingMemory>(
        &mut self,
        mut header: Header,
        writer: &mut Writer<M>,
        on_blocked: impl FnOnce(),
    ) -> Sent {
        let Some(wqe @ Wqe { request, data }) = self.wqes.get(self.sent) else {
            return Sent::Nothing;
        };
        let (fetches, is_first) = (request.kind.fetches(), self.offset == 0);
        if (fetches && self.reads >= self.read_depth) || (request.fenced && self.reads > 0) {
            return Sent::Nothing;
        }
        let remaining = data.len - self.offset;
        let len = match request.kind {
            RequestKind::Read => 0,
            RequestKind::FetchAdd | RequestKind::CompareSwap => size_of_val(&request.operands),
            _ => remaining.min(M::MAX_PAYLOAD),
        };
        if !writer.has_room(len) {
            return Sent::NoRoom;
        }
        if let Some(credits) = self.credits.as_mut().filter(|_| is_first && wqe.needs_receive()) {
            if credits.used == credits.posted {
                if std::mem::replace(&mut credits.has_asked, true) {
                    return Sent::Nothing;
                }
                on_blocked();
                writer.push(Header { kind: kind::BLOCKED, ..header });
                return Sent::Record;
            }
            credits.used = credits.used.wrapping_add(1);
        }
        header.kind = match request.kind {
            RequestKind::Write => kind::WRITE,
            RequestKind::Read => kind::READ,
            RequestKind::FetchAdd => kind::FETCH_ADD,
            RequestKind::CompareSwap => kind::COMPARE_SWAP,
            _ => kind::SEND,
        };
        header.flags =
            std::mem::take(&mut self.resent) | request.immediate.map_or(0, |_| IMMEDIATE);
        (header.len, header.remaining) = (len as u16, remaining as u32);
        (header.immediate, header.key) = (request.immediate.unwrap_or(0), request.remote_key);
        header.address = request.remote_address.wrapping_add(self.offset as u64);
        if request.kind.is_atomic() {
            writer.payload().set_operands(request.operands);
        } else if !fetches {
            writer.payload().copy_from(self.buffers.parts(*data, self.offset, len));
        }
        writer.push(header);
        self.reads += u8::from(fetches);
        self.offset = if fetches || len == remaining { 0 } else { self.offset + len };
        self.sent += usize::from(self.offset == 0);
        Sent::Record
    }

    /// Takes the two counts that every record carries.
    #[inline]
    pub fn on_counts(
        &mut self,
        header: &Header,
        done: &mut Vec<RawCompletion>,
    ) -> Result<(), Fault> {
        if let Some(credits) = self.credits.as_mut().filter(|it| it.posted != header.receives) {
            (credits.posted, credits.has_asked) = (header.receives, false);
        }
        let newly = usize::from(header.executed.wrapping_sub(self.peer_executed));
        if newly > self.sent - self.executed {
            return Err(BAD_RESPONSE);
        }
        (self.peer_executed, self.executed) = (header.executed, self.executed + newly);
        self.complete_executed(done);
        Ok(())
    }

    /// Responses come in order, and after the count that covers their request. So each is for the
    /// oldest request.
    pub fn on_response<M: RingMemory>(
        &mut self,
        header: &Header,
        payload: Payload<'_, M>,
        done: &mut Vec<RawCompletion>,
    ) -> Result<(), Fault> {
        let Wqe { request, data } =
            self.wqes.front().filter(|_| self.executed > 0).ok_or(BAD_RESPONSE)?;
        let len = usize::from(header.len);
        match header.kind {
            kind::ATOMIC_RESPONSE if request.kind.is_atomic() && data.len == 8 => {
                self.buffers.scatter(*data, 0, &header.address.to_ne_bytes());
                self.fetched = 8;
            }
            kind::READ_RESPONSE
                if request.kind == RequestKind::Read && self.fetched + len <= data.len =>
            {
                payload.copy_to(self.buffers.parts(*data, self.fetched, len));
                self.fetched += len;
            }
            _ => return Err(BAD_RESPONSE),
        }
        if self.fetched == data.len {
            (self.fetched, self.reads) = (0, self.reads - 1);
            self.complete_oldest(done);
            self.complete_executed(done);
        }
        Ok(())
    }

    /// Goes back to the first request that the peer has not executed.
    pub fn on_resend(&mut self) {
        (self.sent, self.offset, self.resent) = (self.executed, 0, RESENT);
        let reads = self.wqes.range(..self.sent).filter(|wqe| wqe.request.kind.fetches());
        self.reads = reads.count() as u8;
    }

    #[inline]
    fn complete_executed(&mut self, done: &mut Vec<RawCompletion>) {
        while self.executed > 0 && !self.wqes[0].request.kind.fetches() {
            self.complete_oldest(done);
        }
    }

    #[inline]
    fn complete_oldest(&mut self, done: &mut Vec<RawCompletion>) {
        let Some(Wqe { request, data }) = self.wqes.pop_front() else { return };
        self.buffers.pop(data);
        (self.executed, self.sent) = (self.executed - 1, self.sent - 1);
        if request.signalled {
            done.push(RawCompletion::of(request.id, Status::SUCCESS));
        }
    }

    /// Completes every request. The oldest gets `status`, and the others are flushed.
    pub fn flush(&mut self, mut status: Status, reason: Reason, done: &mut Vec<RawCompletion>) {
        for Wqe { request, data } in self.wqes.drain(..) {
            self.buffers.pop(data);
            let status = std::mem::replace(&mut status, Status::FLUSHED);
            done.push(RawCompletion { reason, ..RawCompletion::of(request.id, status) });
        }
        (self.executed, self.sent) = (0, 0);
    }
}
