//! One connected queue pair: a requester, a responder, and their common error state.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::requester::{Requester, SendWork};
use super::responder::Responder;
use crate::buffer::Span;
use crate::options::QueuePairOptions;
use crate::transport::{Flow, KeyTable, Setbacks, SharedReceives, Sink, Stamped};
use crate::wire::roce::{Header, Operation, ROCE_PORT};
use crate::work::{RawCompletion, Reason, Status, WorkId};

pub(crate) struct PairSettings {
    pub number: u32,
    pub flow: Flow,
    pub remote_number: u32,
    pub send_psn: u32,
    pub receive_psn: u32,
    /// In bytes.
    pub mtu: usize,
    pub reads_issued: u8,
    pub patience: Duration,
    pub retries: Retries,
    pub send_depth: usize,
    pub receive_depth: usize,
    pub max_segments: usize,
    pub keys: Arc<KeyTable>,
    pub setbacks: Arc<Setbacks>,
    pub shared_receives: Option<Arc<SharedReceives>>,
}

/// How often a request is sent again, and how long a peer is told to wait for a receive.
#[derive(Clone, Copy)]
pub(crate) struct Retries {
    /// Exactly so many after timeouts, evenly spaced. With `None` the round trip spaces them.
    pub on_timeout: Option<u8>,
    /// So many after receiver-not-ready answers. `None` is for ever.
    pub on_not_ready: Option<u8>,
    /// The code in this end's receiver-not-ready answers.
    pub rnr_timer: u8,
}

impl Retries {
    pub fn of(options: &QueuePairOptions) -> Self {
        Self {
            on_timeout: options.retry_count,
            on_not_ready: Some(options.rnr_retries())
                .filter(|&count| count != QueuePairOptions::RNR_RETRIES),
            rnr_timer: options.rnr_timer_code(),
        }
    }
}

/// Why a queue pair fails, as the statuses of its oldest send and receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fault {
    send: Status,
    receive: Status,
    reason: Reason,
}

impl Fault {
    pub const fn flush(reason: Reason) -> Self {
        Self { send: Status::FLUSHED, receive: Status::FLUSHED, reason }
    }

    pub(crate) const fn lost(reason: Reason) -> Self {
        Self { send: Status::RETRY_EXCEEDED, ..Self::flush(reason) }
    }

    pub(crate) const fn send(send: Status) -> Self {
        Self { send, ..Self::flush(Reason::Unstated) }
    }

    pub(crate) const fn receive(receive: Status) -> Self {
        Self { receive, ..Self::flush(Reason::Unstated) }
    }
}

/// How far sequence number `to` lies after `from`, the shorter way round.
pub(crate) fn distance(from: u32, to: u32) -> i32 {
    (to.wrapping_sub(from) << 8) as i32 >> 8
}

pub(crate) struct Pair<S> {
    pub settings: PairSettings,
    pub requester: Requester,
    pub responder: Responder,
    fault: Option<Fault>,
    sink: S,
}

impl<S: Sink> Pair<S> {
    pub fn new(settings: PairSettings, read_piece: u64, sink: S) -> Self {
        let (requester, responder) =
            (Requester::new(&settings, read_piece), Responder::new(&settings));
        Self { settings, requester, responder, fault: None, sink }
    }

    #[inline]
    pub fn post_send(&mut self, work: SendWork, spans: impl IntoIterator<Item = Span>) {
        match self.fault {
            None => self.requester.post(work, spans, self.settings.mtu),
            Some(fault) => self.flush_one(work.id, fault),
        }
    }

    #[inline]
    pub fn post_receive(&mut self, id: WorkId, spans: impl IntoIterator<Item = Span>) {
        match self.fault {
            None => self.responder.post(id, spans),
            Some(fault) => self.flush_one(id, fault),
        }
    }

    fn flush_one(&self, id: WorkId, Fault { reason, .. }: Fault) {
        self.sink.complete(RawCompletion { reason, ..RawCompletion::of(id, Status::FLUSHED) });
    }

    /// Standard peers send from any port, and embedded ones from the port that they receive on.
    #[inline]
    pub fn is_peer(&self, source: std::net::SocketAddr) -> bool {
        let peer = self.settings.flow.remote;
        source.ip() == peer.ip() && (source.port() == peer.port() || peer.port() == ROCE_PORT)
    }

    #[inline]
    pub fn receive(&mut self, header: &Header, payload: &[u8], stamp: Option<u64>, now: Instant) {
        let Self { settings, requester, responder, sink, fault } = self;
        let sink = &Stamped(sink, stamp);
        let result = match (header.operation, fault) {
            (Operation::Acknowledge(aeth), None) => {
                requester.on_acknowledge(settings, (header.psn, aeth.syndrome), sink, now)
            }
            (Operation::ReadResponse { .. }, None) => {
                requester.on_response(settings, (header.psn, payload, false), sink, now)
            }
            (Operation::AtomicAcknowledge { original, .. }, None) => {
                let response = (header.psn, &original.to_ne_bytes()[..], true);
                requester.on_response(settings, response, sink, now)
            }
            (
                Operation::Acknowledge(_)
                | Operation::ReadResponse { .. }
                | Operation::AtomicAcknowledge { .. },
                Some(_),
            ) => Ok(()),
            (_, None) => return responder.on_request(settings, header, payload, sink),
            (_, Some(_)) => return responder.repeat_verdict(),
        };
        self.check(result);
    }

    #[inline]
    pub fn check<T: Default>(&mut self, result: Result<T, Fault>) -> T {
        result.unwrap_or_else(|fault| {
            self.fail(fault);
            T::default()
        })
    }

    #[cold]
    pub fn fail(&mut self, fault: Fault) {
        if self.fault.is_some() {
            return;
        }
        self.fault = Some(fault);
        // The queue that has the cause reports first.
        if fault.receive != Status::FLUSHED {
            self.responder.flush(fault.receive, fault.reason, &self.sink);
        }
        self.requester.flush(fault.send, fault.reason, &self.sink);
        self.responder.flush(fault.receive, fault.reason, &self.sink);
        let refused = self.responder.has_refused() || fault.reason == Reason::AccessRefused;
        if refused || self.settings.shared_receives.is_some() {
            self.sink.failed_silently(self.settings.number);
        }
    }
}
