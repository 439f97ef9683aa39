//! One connected queue pair: a requester, a responder, and their common error state.

use std::net::SocketAddr;
use std::time::Instant;

use super::fault::Fault;
use super::path::Path;
use super::requester::Requester;
use super::responder::Responder;
use super::send_queue::SendRequest;
use super::settings::PairSettings;
use crate::buffer::Span;
use crate::transport::output::Output;
use crate::transport::packet::Packet;
use crate::wire::roce::{Header, Operation, ROCE_PORT};
use crate::work::{Reason, Status, WorkId};

pub(super) struct QueuePair {
    pub settings: PairSettings,
    pub requester: Requester,
    pub responder: Responder,
    /// `Some` in the error state, which a queue pair never leaves.
    fault: Option<Fault>,
}

impl QueuePair {
    pub fn new(settings: PairSettings) -> Self {
        let (requester, responder) = (Requester::new(&settings), Responder::new(&settings));
        Self { settings, requester, responder, fault: None }
    }

    #[inline]
    pub fn post_send(
        &mut self,
        request: SendRequest,
        spans: impl IntoIterator<Item = Span>,
        output: &mut Output,
    ) {
        match self.fault {
            None => self.requester.queue.post(request, spans.into_iter(), self.settings.mtu),
            Some(fault) => output.flush(request.id, fault.reason),
        }
    }

    #[inline]
    pub fn post_receive(
        &mut self,
        id: WorkId,
        spans: impl IntoIterator<Item = Span>,
        output: &mut Output,
    ) {
        match self.fault {
            None => self.responder.post(id, spans),
            Some(fault) => output.flush(id, fault.reason),
        }
    }

    /// Standard peers send from any port, and embedded ones from the port that they receive on.
    #[inline]
    pub fn is_peer(&self, source: SocketAddr) -> bool {
        let peer = self.settings.flow.remote;
        source.ip() == peer.ip() && (source.port() == peer.port() || peer.port() == ROCE_PORT)
    }

    /// `room` is how many more bytes of early packets the engine may hold.
    #[inline]
    pub fn on_request(&mut self, packet: &Packet<'_>, room: usize, output: &mut Output) {
        let Self { settings, responder, fault, .. } = self;
        match fault {
            None => responder.on_request(settings, (&packet.header, packet.payload), room, output),
            Some(_) => responder.repeat_refusal(),
        }
    }

    #[inline]
    pub fn on_answer(
        &mut self,
        (header, payload): (&Header, &[u8]),
        path: &mut Path,
        output: &mut Output,
        now: Instant,
    ) {
        let (Self { settings, requester, fault, .. }, psn) = (&mut *self, header.psn);
        let result = match header.operation {
            _ if fault.is_some() => return,
            Operation::Acknowledge(aeth) => {
                requester.on_acknowledge(settings, path, (psn, aeth.syndrome, &[]), output, now)
            }
            Operation::SelectiveAcknowledge(aeth) if settings.is_selective() => {
                requester.on_acknowledge(settings, path, (psn, aeth.syndrome, payload), output, now)
            }
            Operation::ReadResponse { .. } => {
                requester.on_response(settings, path, (psn, payload, false), output, now)
            }
            Operation::AtomicAcknowledge { original, .. } => {
                let payload = &original.to_ne_bytes();
                requester.on_response(settings, path, (psn, payload, true), output, now)
            }
            Operation::CongestionNotification => {
                let marked = now.checked_sub(path.rtt.smoothed()).unwrap_or(now);
                return path.controller.on_congestion(marked, &path.rtt, now);
            }
            _ => return,
        };
        if let Err(fault) = result {
            self.fail(fault, output);
        }
    }

    /// Enters the error state, and completes everything that is posted. An earlier fault stands.
    #[cold]
    pub fn fail(&mut self, fault: Fault, output: &mut Output) {
        if self.fault.is_some() {
            return;
        }
        self.fault = Some(fault);
        // The completion that tells the cause comes first, whichever queue it is from.
        if fault.receive != Status::FLUSHED {
            self.responder.flush(fault.receive, fault.reason, output);
        }
        self.requester.flush(fault.send, fault.reason, output);
        self.responder.flush(fault.receive, fault.reason, output);
        let has_refused = self.responder.has_refused() || fault.reason == Reason::AccessRefused;
        if has_refused || self.settings.local.shared_receives.is_some() {
            output.failed.push(self.settings.local.number);
        }
    }
}
