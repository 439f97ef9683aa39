//! The receiving half of a reliable connection. It checks each request's sequence number, has
//! [`Placement`] carry out the expected one, and sends the responses and acknowledgements.

use std::collections::VecDeque;

use super::fault::Fault;
use super::placement::{ACCESS_REFUSED, Placed, Placement, Refusal};
use super::settings::PairSettings;
use crate::buffer::{Access, Span};
use crate::options::QueuePairOptions;
use crate::transport::output::Output;
use crate::transport::regions::RemoteRange;
use crate::transport::send_batch::SendBatch;
use crate::transport::stats::Counter;
use crate::wire::roce::{
    Aeth, Header, MASK_24, Nak, Operation, Position, Syndrome, encodable_credits, psn_distance,
};
use crate::work::{Reason, Status, WorkId};

/// After this many messages an acknowledgement is no longer delayed. Their sender is evidently
/// streaming, and is waiting for the acknowledgement and not for a reply.
const MAX_DELAYED_MESSAGES: u32 = 16;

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
        let reads = settings.reserved(QueuePairOptions::MAX_READS.into());
        Self {
            placement: Placement::new(settings),
            expected_psn: settings.receive_psn,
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
        !matches!(self.pending_ack, PendingAck::None | PendingAck::Delayed)
            || !self.responses.is_empty()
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

    #[inline]
    pub fn on_request(
        &mut self,
        settings: &PairSettings,
        header: &Header,
        payload: &[u8],
        output: &mut Output,
    ) {
        if self.has_refused() {
            return self.repeat_refusal();
        }
        match psn_distance(self.expected_psn, header.psn) {
            0 => {}
            1.. => return self.on_out_of_order(header.psn),
            behind => return self.on_duplicate(settings, header, behind.unsigned_abs()),
        }
        // The packet that an unsent NAK would have asked for has arrived.
        if matches!(self.pending_ack, PendingAck::Nak(_)) {
            self.pending_ack = PendingAck::Immediate;
        }
        self.last_out_of_order = None;
        match self.placement.place(settings, &header.operation, payload, output) {
            Ok(placed) => self.on_placed(settings, header, placed),
            Err(Refusal::NotReady) => {
                let timer = settings.retries.rnr_timer;
                self.pending_ack = PendingAck::Nak(Syndrome::NotReady { timer });
                (self.last_out_of_order, self.advertised_credits) = (Some(header.psn), 0);
            }
            Err(Refusal::Fatal(nak, fault)) => {
                settings.stats.count(Counter::Refused);
                self.refusal = Some((nak, fault));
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
                push_bounded(&mut self.responses, Response { psn, rest, ..Response::default() });
            }
            Placed::Atomic(original) => {
                push_bounded(&mut self.atomic_results, (psn, original));
                let response = Response { psn, original: Some(original), ..Response::default() };
                push_bounded(&mut self.responses, response);
            }
        }
        self.expected_psn = (self.expected_psn + packets) & MASK_24;
    }

    /// The packet is dropped. One NAK is sent for each pass of the requester beyond the gap.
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
        // The requester has gone back, and will request everything after this again too.
        self.responses.retain(|other| psn_distance(other.psn + other.rest.packets(mtu), psn) >= 0);
        let response = Response { psn, rest, original, has_started: false, is_for_duplicate: true };
        push_bounded(&mut self.responses, response);
    }

    /// Sends the responses, and then the pending acknowledgement, which must not overtake them.
    /// Returns whether more remains to be sent.
    #[inline]
    pub fn transmit(
        &mut self,
        settings: &PairSettings,
        batch: &mut SendBatch,
    ) -> Result<bool, Fault> {
        while !self.responses.is_empty() {
            if batch.is_full() {
                return Ok(true);
            }
            self.send_response_packet(settings, batch)?;
        }
        match std::mem::replace(&mut self.pending_ack, PendingAck::None) {
            PendingAck::None => return Ok(false),
            PendingAck::Nak(nak) => self.send_ack(settings, self.expected_psn, nak, batch),
            PendingAck::Delayed | PendingAck::Immediate => {
                self.unacked_messages = 0;
                self.advertised_credits = encodable_credits(self.placement.receives.len());
                // A shared receive queue gives no credits, since another connection may take them.
                let credits = settings.shared_receives.is_none().then_some(self.advertised_credits);
                let psn = self.expected_psn.wrapping_sub(1);
                self.send_ack(settings, psn, Syndrome::Ack { credits }, batch);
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
        let operation = Operation::Acknowledge(Aeth { syndrome, msn: self.msn });
        let header =
            Header { destination: settings.remote_number, psn, ack_request: false, operation };
        batch.push(&settings.flow, &header, 0, None);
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
        let header =
            Header { destination: settings.remote_number, psn, ack_request: false, operation };
        (response.psn, response.has_started) = ((psn + 1) & MASK_24, true);
        let sent = settings.keys.with_range(source, Access::READ, |memory| {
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
    }
}

/// Keeps as many items as a requester may have READs in flight. A requester that sends one more
/// has had the answer to the oldest, or is breaking the limit.
fn push_bounded<T>(items: &mut VecDeque<T>, item: T) {
    if items.len() == QueuePairOptions::MAX_READS.into() {
        items.pop_front();
    }
    items.push_back(item);
}
