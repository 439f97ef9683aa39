//! The receiving half of a reliable connection. It checks each request's sequence number, has
//! [`Placement`] carry out the expected one, and sends the responses and acknowledgements.

use std::collections::VecDeque;

use arrayvec::ArrayVec;
use zerocopy::IntoBytes;

use super::fault::Fault;
use super::placement::{ACCESS_REFUSED, Placed, Placement, Refusal};
use super::reorder::ReorderBuffer;
use super::settings::PairSettings;
use crate::buffer::{Access, Span};
use crate::options::QueuePairOptions;
use crate::transport::output::Output;
use crate::transport::regions::RemoteRange;
use crate::transport::send_batch::SendBatch;
use crate::transport::stats::Counter;
use crate::wire::extensions::{CarriedAck, SackBlock};
use crate::wire::roce::{
    Aeth, Header, MASK_24, Nak, Operation, Position, Syndrome, encodable_credits, psn_distance,
};
use crate::work::{Reason, Status, WorkId};

/// After this many messages an acknowledgement is no longer delayed. Their sender is evidently
/// streaming, and is waiting for the acknowledgement and not for a reply.
const MAX_DELAYED_MESSAGES: u32 = 16;
/// A requester that repairs selectively may ask for several parts of each READ at once.
const MAX_RESPONSES: usize = 8 * QueuePairOptions::MAX_READS as usize;

/// The acknowledgement that the responder has yet to send.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PendingAck {
    None,
    /// An ACK that waits a moment, so that it can be sent together with the application's reply.
    Delayed,
    Immediate,
    Nak(Syndrome),
}

/// What remains to be sent of the response to a READ or an atomic request.
#[derive(Default)]
struct Response {
    psn: u32,
    rest: RemoteRange,
    /// The value that an atomic operation found. `None` for a READ.
    original: Option<u64>,
    has_started: bool,
    is_for_duplicate: bool,
}

pub(super) struct Responder {
    placement: Placement,
    expected_psn: u32,
    /// How many sequence numbers have been used up.
    expected: u64,
    pub early: ReorderBuffer,
    /// The expected packet found no receive. Those behind it will be sent again, and are not held.
    is_not_ready: bool,
    /// The message sequence number, which counts the requests that have been carried out.
    msn: u32,
    responses: VecDeque<Response>,
    /// The sequence numbers and results of the latest atomic operations, to answer duplicates.
    atomic_results: VecDeque<(u32, u64)>,
    pending_ack: PendingAck,
    /// The latest packet that arrived after a gap. A packet that is no later than this shows that
    /// the requester has gone back and the gap is still there, which calls for another NAK.
    last_out_of_order: Option<u32>,
    /// How many receives the requester believes to be posted.
    advertised_credits: u16,
    /// Messages received since the last acknowledgement.
    unacked_messages: u32,
    /// A request was refused. The queue pair fails once the earlier ones have been answered.
    refusal: Option<(Nak, Fault)>,
}

impl Responder {
    pub fn new(settings: &PairSettings) -> Self {
        let reads = settings.local.reserved(QueuePairOptions::MAX_READS.into());
        Self {
            placement: Placement::new(settings),
            expected_psn: settings.receive_psn,
            expected: 0,
            early: ReorderBuffer::default(),
            is_not_ready: false,
            msn: 0,
            responses: VecDeque::with_capacity(reads),
            atomic_results: VecDeque::with_capacity(reads),
            pending_ack: PendingAck::None,
            last_out_of_order: None,
            advertised_credits: u16::MAX,
            unacked_messages: 0,
            refusal: None,
        }
    }

    #[inline]
    pub fn post(&mut self, id: WorkId, spans: impl IntoIterator<Item = Span>) {
        self.placement.receives.push(id, spans);
        // A requester without credits may be waiting to hear of this receive.
        if self.advertised_credits == 0 && self.pending_ack == PendingAck::None {
            self.pending_ack = PendingAck::Delayed;
        }
    }

    pub fn has_delayed_ack(&self) -> bool {
        self.pending_ack == PendingAck::Delayed
    }

    pub fn stop_delaying_ack(&mut self) {
        if self.has_delayed_ack() {
            self.pending_ack = PendingAck::Immediate;
        }
    }

    /// Whether there is something to send that should not wait for the application.
    pub fn is_urgent(&self) -> bool {
        !matches!(self.pending_ack, PendingAck::None | PendingAck::Delayed) || self.has_responses()
    }

    pub fn has_refused(&self) -> bool {
        self.refusal.is_some()
    }

    /// Sends the fatal NAK again, if there was one: a requester that goes on sending has missed it.
    pub fn repeat_refusal(&mut self) {
        if let Some((nak, _)) = self.refusal {
            self.pending_ack = PendingAck::Nak(Syndrome::Nak(nak));
        }
    }

    /// An early packet is held only if it fits in `room` bytes.
    #[inline]
    pub fn on_request(
        &mut self,
        settings: &PairSettings,
        (header, payload): (&Header, &[u8]),
        room: usize,
        output: &mut Output,
    ) {
        if self.has_refused() {
            return self.repeat_refusal();
        }
        match psn_distance(self.expected_psn, header.psn) {
            0 => {}
            ahead @ 1.. => return self.on_early(settings, (header, payload), ahead as u64, room),
            behind => return self.on_duplicate(settings, header, behind.unsigned_abs()),
        }
        // The packet that an unsent NAK would have asked for has arrived.
        let had_nak = matches!(self.pending_ack, PendingAck::Nak(_));
        if had_nak {
            self.pending_ack = PendingAck::Immediate;
        }
        let last_out_of_order = self.last_out_of_order.take();
        self.is_not_ready = false;
        self.execute(settings, header, payload, output);
        if had_nak || !self.early.is_empty() {
            self.execute_held(settings, last_out_of_order.filter(|_| had_nak), output);
        }
    }

    /// Carries out the held packets that now follow on. `unreported` is the last packet beyond the
    /// gap that has just been filled, if the requester was never told of that gap.
    fn execute_held(
        &mut self,
        settings: &PairSettings,
        unreported: Option<u32>,
        output: &mut Output,
    ) {
        while let Some((header, payload)) = self.early.take(self.expected) {
            self.execute(settings, &header, &payload, output);
        }
        if matches!(self.pending_ack, PendingAck::Nak(_)) {
            return;
        }
        self.pending_ack = PendingAck::Immediate;
        // The requester has not gone back, and may have nothing more to send that would show a
        // further gap.
        if let Some(psn) = unreported.filter(|&psn| psn_distance(self.expected_psn, psn) >= 0) {
            self.on_out_of_order(psn);
        }
    }

    #[inline]
    fn execute(
        &mut self,
        settings: &PairSettings,
        header: &Header,
        payload: &[u8],
        output: &mut Output,
    ) {
        match self.placement.place(settings, &header.operation, payload, output) {
            Ok(placed) => self.on_placed(settings, header, placed),
            Err(Refusal::NotReady) => {
                let timer = settings.retries.rnr_timer;
                self.pending_ack = PendingAck::Nak(Syndrome::NotReady { timer });
                (self.last_out_of_order, self.advertised_credits) = (Some(header.psn), 0);
                self.is_not_ready = true;
                self.early.clear();
            }
            Err(Refusal::Fatal(nak, fault)) => {
                settings.local.stats.count(Counter::Refused);
                self.refusal = Some((nak, fault));
                self.early.clear();
                self.repeat_refusal();
            }
        }
    }

    #[inline]
    fn on_placed(&mut self, settings: &PairSettings, header: &Header, placed: Placed) {
        let (psn, mut packets) = (header.psn, 1);
        self.msn = self.msn.wrapping_add(u32::from(!matches!(placed, Placed::Partial)));
        match placed {
            Placed::Partial | Placed::Written if header.ack_request => {
                self.pending_ack = PendingAck::Immediate;
            }
            Placed::Partial | Placed::Written => {}
            Placed::Received => {
                self.advertised_credits = self.advertised_credits.saturating_sub(1);
                self.unacked_messages += 1;
                let may_wait = self.unacked_messages < MAX_DELAYED_MESSAGES;
                self.pending_ack =
                    if may_wait { PendingAck::Delayed } else { PendingAck::Immediate };
            }
            Placed::Read(rest) => {
                packets = rest.packets(settings.mtu);
                self.respond(Response { psn, rest, ..Response::default() });
            }
            Placed::Atomic(original) => {
                // A requester that sends more than it may have in flight has had the oldest answer.
                if self.atomic_results.len() == QueuePairOptions::MAX_READS.into() {
                    self.atomic_results.pop_front();
                }
                self.atomic_results.push_back((psn, original));
                self.respond(Response { psn, original: Some(original), ..Response::default() });
            }
        }
        self.expected_psn = (self.expected_psn + packets) & MASK_24;
        self.expected += u64::from(packets);
    }

    /// Only a requester that breaks its limit loses the oldest response here.
    fn respond(&mut self, response: Response) {
        if self.responses.len() == MAX_RESPONSES {
            self.responses.pop_front();
        }
        self.responses.push_back(response);
    }

    fn on_early(
        &mut self,
        settings: &PairSettings,
        packet: (&Header, &[u8]),
        ahead: u64,
        room: usize,
    ) {
        let count = match packet.0.operation {
            Operation::Read(source) => RemoteRange::from(source).packets(settings.mtu),
            _ => 1,
        };
        let is_held = !self.is_not_ready
            && packet.1.len() <= settings.mtu
            && self.early.hold((self.expected, ahead, count), packet, room);
        if !(is_held && settings.is_selective()) {
            self.on_out_of_order(packet.0.psn);
        } else if !matches!(self.pending_ack, PendingAck::Nak(_)) {
            self.pending_ack = PendingAck::Immediate;
        }
    }

    /// One NAK is sent for each pass of the requester beyond the gap.
    fn on_out_of_order(&mut self, psn: u32) {
        if self.last_out_of_order.replace(psn).is_none_or(|last| psn_distance(last, psn) <= 0) {
            self.pending_ack = PendingAck::Nak(Syndrome::Nak(Nak::SEQUENCE));
        }
    }

    /// A duplicate READ is executed again, and a duplicate atomic request gets its first result.
    /// Any other duplicate is only acknowledged again.
    fn on_duplicate(&mut self, settings: &PairSettings, header: &Header, behind: u32) {
        let (psn, mtu) = (header.psn, settings.mtu);
        let (rest, original) = match header.operation {
            Operation::Read(source) if RemoteRange::from(source).packets(mtu) <= behind => {
                (source.into(), None)
            }
            Operation::Atomic { .. } => match self.atomic_results.iter().rfind(|r| r.0 == psn) {
                Some(&(_, original)) => (RemoteRange::default(), Some(original)),
                None => return,
            },
            Operation::Read(_) => return,
            _ if matches!(self.pending_ack, PendingAck::Nak(_)) => return,
            _ => return self.pending_ack = PendingAck::Immediate,
        };
        let end_of = |other: &Response| other.psn + other.rest.packets(mtu);
        let response = Response { psn, rest, original, has_started: false, is_for_duplicate: true };
        if !settings.is_selective() {
            // The requester has gone back, and will request everything after this again too.
            self.responses.retain(|other| psn_distance(end_of(other), psn) >= 0);
        } else if self.responses.iter().any(|other| {
            psn_distance(other.psn, psn) >= 0 && psn_distance(end_of(&response), end_of(other)) >= 0
        }) {
            return;
        }
        self.respond(response);
    }

    #[inline]
    pub fn has_responses(&self) -> bool {
        !self.responses.is_empty()
    }

    /// How many packets of responses wait to be sent, counted no further than 2.
    pub fn response_packets(&self, mtu: usize) -> u32 {
        self.responses.iter().take(2).map(|it| it.rest.packets(mtu)).sum::<u32>().min(2)
    }

    /// Sends at most `quota` packets of responses, and then the pending acknowledgement, which must
    /// not overtake them.
    /// Returns whether more remains to be sent.
    #[inline]
    pub fn transmit(
        &mut self,
        settings: &PairSettings,
        mut quota: usize,
        batch: &mut SendBatch,
    ) -> Result<bool, Fault> {
        while !self.responses.is_empty() {
            if batch.is_full() || quota == 0 {
                return Ok(true);
            }
            quota -= 1;
            self.send_response_packet(settings, batch)?;
        }
        match std::mem::replace(&mut self.pending_ack, PendingAck::None) {
            PendingAck::None => return Ok(false),
            PendingAck::Nak(nak) => {
                self.send_ack(settings, self.expected_psn, nak, batch);
                // A receive that was posted since the refusal has yet to be announced.
                if self.is_not_ready && !self.placement.receives.is_empty() {
                    self.pending_ack = PendingAck::Delayed;
                }
            }
            PendingAck::Delayed | PendingAck::Immediate => {
                self.unacked_messages = 0;
                self.advertised_credits = encodable_credits(self.placement.receives.len());
                // A shared receive queue gives no credits, since another connection may take them.
                let credits =
                    settings.local.shared_receives.is_none().then_some(self.advertised_credits);
                let psn = self.expected_psn.wrapping_sub(1);
                match settings.is_selective() && !self.early.is_empty() {
                    true => self.send_selective_ack(settings, psn, credits, batch),
                    false => self.send_ack(settings, psn, Syndrome::Ack { credits }, batch),
                }
            }
        }
        self.refusal.map_or(Ok(false), |(_, fault)| Err(fault))
    }

    fn send_ack(
        &self,
        settings: &PairSettings,
        psn: u32,
        syndrome: Syndrome,
        batch: &mut SendBatch,
    ) {
        let (aeth, PairSettings { flow, remote_number, mtu, .. }) =
            (Aeth { syndrome, msn: self.msn }, settings);
        let is_carried = settings.carries_acks()
            && batch.carry(flow, (*remote_number, *mtu), CarriedAck { psn, aeth });
        if !is_carried {
            let header = Header::new(*remote_number, psn, Operation::Acknowledge(aeth));
            batch.push_with(flow, &header, 0, |_| ());
        }
    }

    fn send_selective_ack(
        &mut self,
        settings: &PairSettings,
        psn: u32,
        credits: Option<u16>,
        batch: &mut SendBatch,
    ) {
        let aeth = Aeth { syndrome: Syndrome::Ack { credits }, msn: self.msn };
        let header =
            Header::new(settings.remote_number, psn, Operation::SelectiveAcknowledge(aeth));
        let blocks: ArrayVec<_, { SackBlock::MAX_PER_PACKET }> =
            self.early.report(self.expected, settings.receive_psn).collect();
        let payload = blocks.as_bytes();
        batch.push_with(&settings.flow, &header, payload.len(), |bytes| bytes.extend(payload));
    }

    fn send_response_packet(
        &mut self,
        settings: &PairSettings,
        batch: &mut SendBatch,
    ) -> Result<(), Fault> {
        let Some(response) = self.responses.front_mut() else { return Ok(()) };
        let source = response.rest.split_off_front(response.rest.len.min(settings.mtu as u32));
        let position = Position { first: !response.has_started, last: response.rest.len == 0 };
        let aeth = Aeth { syndrome: Syndrome::Ack { credits: None }, msn: self.msn };
        let (psn, is_for_duplicate) = (response.psn, response.is_for_duplicate);
        let operation = match response.original {
            Some(original) => Operation::AtomicAcknowledge { aeth, original },
            None => {
                let aeth = (position.first || position.last).then_some(aeth);
                Operation::ReadResponse { position, aeth }
            }
        };
        let header = Header::new(settings.remote_number, psn, operation);
        (response.psn, response.has_started) = ((psn + 1) & MASK_24, true);
        let sent = settings.local.keys.with_range(source, Access::READ, |memory| {
            batch.push(&settings.flow, &header, memory.len(), Some(memory));
        });
        if position.last || sent.is_none() {
            self.responses.pop_front();
        }
        if sent.is_none() {
            self.send_ack(settings, psn, Syndrome::Nak(Nak::ACCESS), batch);
            // A late duplicate may name memory that was rightly revoked after the original READ.
            if !is_for_duplicate {
                return Err(ACCESS_REFUSED);
            }
        }
        Ok(())
    }

    /// Fails every receive, the oldest with `status`. Messages that did arrive are still
    /// acknowledged, without further delay.
    pub fn flush(&mut self, status: Status, reason: Reason, output: &mut Output) {
        self.stop_delaying_ack();
        output.completions.extend(self.placement.receives.flush(status, reason));
        self.responses.clear();
        self.early.clear();
    }
}
