//! The send queue: cuts requests into packets, and completes them as they are acknowledged. It
//! knows nothing of time, loss or congestion.
//!
//! Packets are numbered from 0 and never wrap; only the wire has 24-bit sequence numbers. A READ
//! takes one number for each packet of its response.
//!
//! ```text
//!  acknowledged | outstanding  | to be sent again | never sent |
//!            unacked     next_to_send        highest_sent   posted_end
//! ```

use std::collections::VecDeque;
use std::ops::Range;

use super::fault::Fault;
use super::settings::PairSettings;
use super::write_bounds::WriteBounds;
use crate::buffer::Span;
use crate::transport::output::Output;
use crate::transport::scatter_gather::{SgList, SgQueue};
use crate::transport::send_batch::SendBatch;
use crate::wire::extensions::Features;
use crate::wire::roce::{AtomicEth, Header, MASK_24, Operation, Position, Reth, psn_distance};
use crate::work::{RawCompletion, Reason, RequestKind, Status, WorkId};

/// A work request for the send queue, without its buffers.
#[derive(Clone, Copy)]
pub(crate) struct SendRequest {
    pub id: WorkId,
    pub signalled: bool,
    /// The request starts only once every earlier READ and atomic operation has been answered.
    pub fenced: bool,
    pub kind: RequestKind,
    pub remote_address: u64,
    pub remote_key: u32,
    pub immediate: Option<u32>,
    /// For an atomic operation, the value that is added or expected, and the one to swap in.
    pub operands: [u64; 2],
}

/// A work queue entry: a request that has been posted and has not completed.
struct Wqe {
    request: SendRequest,
    data: SgList,
    /// The number of the first packet, and the number after the last.
    first: u64,
    end: u64,
    /// The send sequence number: how many earlier requests use one of the peer's receives.
    ssn: u64,
    /// Whether this WRITE is sent as one WRITE for each packet. See [`WriteBounds`].
    is_split: bool,
}

impl Wqe {
    fn needs_receive(&self) -> bool {
        self.request.kind == RequestKind::Send || self.request.immediate.is_some()
    }

    /// The offset and the length of the bytes that the packets `from..to` carry.
    fn bytes(&self, from: u64, to: u64, mtu: usize) -> (usize, usize) {
        let offset = |packet| ((packet - self.first) as usize * mtu).min(self.data.len);
        (offset(from), offset(to) - offset(from))
    }

    fn reth(&self, offset: usize, len: usize) -> Reth {
        Reth {
            address: self.request.remote_address.wrapping_add(offset as u64).into(),
            key: self.request.remote_key.into(),
            len: (len as u32).into(),
        }
    }

    /// The opcode and the extended headers of the packet for `len` bytes at `offset`.
    #[inline]
    fn operation(&self, position: Position, offset: usize, len: usize) -> Operation {
        let (request, Position { first, last }) = (&self.request, position);
        let immediate = request.immediate.filter(|_| last);
        match request.kind {
            RequestKind::Read => Operation::Read(self.reth(offset, len)),
            RequestKind::FetchAdd | RequestKind::CompareSwap => {
                let (swaps, [first, second]) =
                    (request.kind == RequestKind::CompareSwap, request.operands);
                let (swap_or_add, compare) = if swaps { (second, first) } else { (first, 0) };
                let operands = AtomicEth {
                    address: request.remote_address.into(),
                    key: request.remote_key.into(),
                    swap_or_add: swap_or_add.into(),
                    compare: compare.into(),
                };
                Operation::Atomic { swaps, operands }
            }
            RequestKind::Write if self.is_split => {
                Operation::Write { target: Some(self.reth(offset, len)), last: true, immediate }
            }
            RequestKind::Write => {
                let target = first.then(|| self.reth(0, self.data.len));
                Operation::Write { target, last, immediate }
            }
            _ => Operation::Send { position, immediate },
        }
    }
}

/// The packet that the queue would send next.
#[derive(Clone, Copy)]
pub(super) struct NextPacket {
    /// How many packet numbers it takes: 1, or for a READ those of the response.
    pub count: u64,
    /// Whether it is a READ or an atomic request, which gets a response.
    pub is_read: bool,
    /// Whether it is the last of its work request.
    pub is_last: bool,
    /// Whether it should wait for the peer's credits, the read depth or a fence.
    pub is_blocked: bool,
}

pub(super) struct SendQueue {
    wqes: VecDeque<Wqe>,
    buffers: SgQueue,
    /// The index of the entry that `next_to_send` is in.
    cursor: usize,
    pub unacked: u64,
    pub next_to_send: u64,
    /// One more than the highest packet number that has ever been sent.
    pub highest_sent: u64,
    posted_end: u64,
    /// For each READ or atomic request that has been sent and not answered in full, the number
    /// after its response's last packet.
    reads: VecDeque<u64>,
    write_bounds: WriteBounds,
    next_ssn: u64,
    /// The peer's credits promise a receive to each request with an SSN below this (9.7.7.2).
    /// `None` if the peer gives no credits.
    ssn_limit: Option<u64>,
    /// False once the peer has acknowledged without credits.
    may_get_credits: bool,
}

impl SendQueue {
    pub fn new(settings: &PairSettings) -> Self {
        Self {
            wqes: VecDeque::with_capacity(settings.local.reserved(settings.local.send_depth)),
            buffers: SgQueue::new(
                settings.local.reserved(settings.local.send_depth),
                settings.local.max_segments,
            ),
            cursor: 0,
            unacked: 0,
            next_to_send: 0,
            highest_sent: 0,
            posted_end: 0,
            reads: VecDeque::with_capacity(settings.local.reserved(settings.read_depth.into())),
            write_bounds: WriteBounds::default(),
            next_ssn: 0,
            ssn_limit: None,
            may_get_credits: true,
        }
    }

    #[inline]
    pub fn post(&mut self, request: SendRequest, spans: impl Iterator<Item = Span>, mtu: usize) {
        let (data, first) = (self.buffers.push(spans), self.posted_end);
        self.posted_end += data.len.div_ceil(mtu).max(1) as u64;
        let is_split = data.len > mtu
            && (request.kind, request.immediate) == (RequestKind::Write, None)
            && self.write_bounds.cover(request.remote_key, request.remote_address, data.len);
        let wqe = Wqe { request, data, first, end: self.posted_end, ssn: self.next_ssn, is_split };
        self.next_ssn += u64::from(wqe.needs_receive());
        self.wqes.push_back(wqe);
    }

    #[inline]
    pub fn outstanding(&self) -> u64 {
        self.next_to_send - self.unacked
    }

    pub fn unsent(&self) -> u64 {
        self.posted_end - self.next_to_send
    }

    /// Whether any request has yet to complete.
    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.wqes.is_empty()
    }

    pub fn has_reads_outstanding(&self) -> bool {
        self.reads_before(self.next_to_send) > 0
    }

    /// How many of the unanswered READ and atomic requests end before packet `number`.
    #[inline]
    fn reads_before(&self, number: u64) -> usize {
        self.reads.partition_point(|&end| end <= number)
    }

    /// A READ is requested in chunks of `read_chunk` packets, since nothing else paces the response.
    #[inline]
    pub fn peek(&self, settings: &PairSettings, read_chunk: u64) -> Option<NextPacket> {
        let (wqe, start) = (self.wqes.get(self.cursor)?, self.next_to_send);
        let is_read = wqe.request.kind.fetches();
        let reads = if is_read || wqe.request.fenced { self.reads_before(start) } else { 0 };
        // A chunk that is requested again ends where it did before, so the peer sees a duplicate.
        let end = match is_read {
            true => self.reads.get(reads).copied().unwrap_or(wqe.end.min(start + read_chunk)),
            false => start + 1,
        };
        let lacks_credit = wqe.needs_receive() && self.ssn_limit.is_some_and(|end| wqe.ssn >= end);
        let is_fenced = wqe.request.fenced && reads > 0;
        let is_blocked = (start == wqe.first && (lacks_credit || is_fenced))
            || (is_read && reads >= settings.read_depth.into());
        Some(NextPacket { count: end - start, is_read, is_last: end == wqe.end, is_blocked })
    }

    /// Adds the packet that [`peek`](Self::peek) has just returned to `batch`.
    #[inline]
    pub fn send(
        &mut self,
        packet: NextPacket,
        ack_request: bool,
        settings: &PairSettings,
        batch: &mut SendBatch,
    ) {
        let end = self.next_to_send + packet.count;
        self.emit(&self.wqes[self.cursor], self.next_to_send..end, ack_request, settings, batch);
        if packet.is_read && end > self.highest_sent {
            self.reads.push_back(end);
        }
        self.cursor += usize::from(packet.is_last);
        (self.next_to_send, self.highest_sent) = (end, self.highest_sent.max(end));
    }

    /// Sends one packet again, for as many of the outstanding `numbers` as it can cover, and returns
    /// those.
    pub fn resend(
        &self,
        numbers: Range<u64>,
        settings: &PairSettings,
        batch: &mut SendBatch,
    ) -> Range<u64> {
        let (wqe, start) = (self.wqe_of(numbers.start), numbers.start);
        let chunk_end = self.reads.get(self.reads_before(start));
        let chunk_end = chunk_end.filter(|_| wqe.request.kind.fetches());
        let numbers = start..chunk_end.map_or(start + 1, |&end| end.min(numbers.end));
        self.emit(wqe, numbers.clone(), true, settings, batch);
        numbers
    }

    /// Sends an empty WRITE that the peer takes for a duplicate, and so only acknowledges.
    pub fn send_empty_duplicate(&self, settings: &PairSettings, batch: &mut SendBatch) {
        let target = Some(Reth { address: 0.into(), key: 0.into(), len: 0.into() });
        let operation = Operation::Write { target, last: true, immediate: None };
        let header = header(self.unacked.wrapping_sub(1), operation, true, settings);
        batch.push(&settings.flow, &header, 0, None);
    }

    /// The entry of a packet that has been posted and not acknowledged.
    #[inline]
    fn wqe_of(&self, number: u64) -> &Wqe {
        let oldest = self.wqes.front().filter(|wqe| number < wqe.end);
        oldest.unwrap_or_else(|| &self.wqes[self.wqes.partition_point(|wqe| wqe.end <= number)])
    }

    #[inline]
    fn emit(
        &self,
        wqe: &Wqe,
        Range { start, end }: Range<u64>,
        ack_request: bool,
        settings: &PairSettings,
        batch: &mut SendBatch,
    ) {
        let (offset, len) = wqe.bytes(start, end, settings.mtu);
        let position = Position { first: start == wqe.first, last: end == wqe.end };
        let header = header(start, wqe.operation(position, offset, len), ack_request, settings);
        let len = if wqe.request.kind.fetches() { 0 } else { len };
        batch.push(&settings.flow, &header, len, self.buffers.parts(wqe.data, offset, len));
    }

    /// Returns the number after that of the packet with this sequence number. `None` unless the
    /// packet is the last acknowledged one, or a later one that has been sent.
    pub fn number_after(&self, psn: u32, settings: &PairSettings) -> Option<u64> {
        let ahead = psn_distance(settings.send_psn.wrapping_add(self.unacked as u32), psn) + 1;
        let number = self.unacked + u64::try_from(ahead).ok()?;
        (number <= self.highest_sent).then_some(number)
    }

    /// How far an acknowledgement of everything before `end` counts. It cannot pass a READ, which
    /// only its response completes (9.7.5.1).
    #[inline]
    pub fn ackable(&self, end: u64) -> u64 {
        let mut covered = self.wqes.iter().take_while(|wqe| wqe.first < end);
        let read = covered.find(|wqe| wqe.request.kind.fetches());
        read.map_or(end, |read| read.first.max(self.unacked))
    }

    /// Takes every packet before `end` as delivered, and completes the requests that end there.
    #[inline]
    pub fn acknowledge(&mut self, end: u64, output: &mut Output) {
        (self.unacked, self.next_to_send) = (end, self.next_to_send.max(end));
        while let Some(Wqe { request, data, .. }) = self.wqes.pop_front_if(|wqe| wqe.end <= end) {
            self.buffers.pop(data);
            self.cursor = self.cursor.saturating_sub(1);
            if request.kind == RequestKind::Write && data.len > 0 {
                self.write_bounds.extend(request.remote_key, request.remote_address, data.len);
            }
            if request.signalled {
                output.completions.push(RawCompletion::of(request.id, Status::SUCCESS));
            }
        }
        while self.reads.pop_front_if(|read_end| *read_end <= end).is_some() {}
    }

    /// Copies the response for the outstanding packet `number` into its request's buffers.
    #[inline]
    pub fn place_response(
        &self,
        number: u64,
        payload: &[u8],
        is_atomic: bool,
        mtu: usize,
    ) -> Result<(), Fault> {
        let wqe = self.wqe_of(number);
        let (offset, len) = wqe.bytes(number, number + 1, mtu);
        let kind = wqe.request.kind;
        if !kind.fetches() || kind.is_atomic() != is_atomic || payload.len() != len {
            return Err(Fault::of_send(Status::BAD_RESPONSE));
        }
        self.buffers.scatter(wqe.data, offset, payload);
        Ok(())
    }

    /// Records the credits of an acknowledgement. Returns whether the peer is now known to have a
    /// receive for the oldest request.
    pub fn add_credits(&mut self, credits: Option<u16>) -> bool {
        let oldest = self.wqes.front().map_or(self.next_ssn, |wqe| wqe.ssn);
        let limit = credits.map(|credits| oldest + u64::from(credits));
        self.may_get_credits = credits.is_some();
        // Acknowledgements can be reordered, and a receive that was promised stays posted.
        self.ssn_limit = limit.map(|limit| limit.max(self.ssn_limit.unwrap_or(0)));
        credits.is_some_and(|credits| credits > 0)
    }

    pub fn may_get_credits(&self) -> bool {
        self.may_get_credits
    }

    /// The peer has said that it has no receive for the oldest request.
    pub fn clear_credits(&mut self) {
        self.ssn_limit = self.wqes.front().map(|wqe| wqe.ssn);
    }

    /// Makes the oldest unacknowledged packet the next to send (go-back-N).
    pub fn go_back(&mut self) {
        (self.next_to_send, self.cursor) = (self.unacked, 0);
    }

    /// Fails every request, the oldest with `status`.
    pub fn flush(&mut self, mut status: Status, reason: Reason, output: &mut Output) {
        for Wqe { request, data, .. } in self.wqes.drain(..) {
            self.buffers.pop(data);
            let completion = RawCompletion { reason, ..RawCompletion::of(request.id, status) };
            output.completions.push(completion);
            status = Status::FLUSHED;
        }
        (self.unacked, self.highest_sent) = (self.posted_end, self.posted_end);
        self.reads.clear();
        self.go_back();
    }
}

#[inline]
fn header(number: u64, operation: Operation, ack_request: bool, settings: &PairSettings) -> Header {
    let psn = settings.send_psn.wrapping_add(number as u32) & MASK_24;
    let accepts_reset = settings.peer.features.contains(Features::RESET);
    Header { destination: settings.remote_number, psn, ack_request, accepts_reset, operation }
}
