//! The unreliable datagram queue pairs of one port (IBTA volume 1, 9.8.3).

use std::collections::VecDeque;
use std::net::SocketAddr;

use rustc_hash::FxHashMap;

use super::scatter_gather::{Extent, SpanQueue};
use super::{Arrival, Flow, Outbox, Receives, Setback, Sink, Stamped};
use crate::buffer::Span;
use crate::wire::grh::{self, GRH_LEN};
use crate::wire::roce::{Header, Operation, ROCE_PORT};
use crate::work::{RawCompletion, Reason, Report, Sender, Status, WorkId};

/// Standard peers send from any port and listen on 4791. An embedded one listens where it sends
/// from, and says so in the sequence number, which receivers of datagrams ignore.
fn embedded_psn(source_port: u16) -> u32 {
    0x52_0000 | u32::from(source_port)
}

pub(crate) struct DatagramSettings {
    pub number: u32,
    pub local: SocketAddr,
    pub q_key: u32,
    /// In bytes.
    pub mtu: usize,
    pub send_depth: usize,
    pub receive_depth: usize,
    pub max_segments: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct DatagramWork {
    pub id: WorkId,
    pub signalled: bool,
    pub remote: SocketAddr,
    pub traffic_class: u8,
    pub remote_number: u32,
    pub q_key: u32,
    pub immediate: Option<u32>,
}

struct Pair<S> {
    settings: DatagramSettings,
    sends: VecDeque<(DatagramWork, Extent)>,
    spans: SpanQueue,
    receives: Receives,
    sink: S,
}

/// A queue pair that is not here has failed: its owner flushes what is posted to it.
pub(crate) struct Datagrams<S> {
    pairs: FxHashMap<u32, Pair<S>>,
    /// Those with something to send.
    ready: VecDeque<u32>,
}

impl<S: Sink> Datagrams<S> {
    pub(crate) fn new() -> Self {
        Self { pairs: FxHashMap::default(), ready: VecDeque::new() }
    }

    pub fn has(&self, number: u32) -> bool {
        self.pairs.contains_key(&number)
    }

    pub fn add(&mut self, settings: DatagramSettings, sink: S) {
        let DatagramSettings { number, send_depth, receive_depth, max_segments, .. } = settings;
        let pair = Pair {
            settings,
            sends: VecDeque::with_capacity(send_depth),
            spans: SpanQueue::new(send_depth * max_segments),
            receives: Receives::new(receive_depth, max_segments),
            sink,
        };
        self.pairs.insert(number, pair);
        self.ready.reserve(self.pairs.len());
    }

    /// Flushes the queue pair. Afterwards nothing here refers to its memory.
    pub fn remove(&mut self, number: u32) {
        let Some(mut pair) = self.pairs.remove(&number) else { return };
        for (work, _) in pair.sends {
            pair.sink.complete(RawCompletion::of(work.id, Status::FLUSHED));
        }
        pair.receives.flush(Status::FLUSHED, Reason::Unstated, &pair.sink);
    }

    #[inline]
    pub fn post_send<I: IntoIterator<Item = Span>>(
        &mut self,
        number: u32,
        requests: impl Iterator<Item = (DatagramWork, I)>,
    ) {
        let Some(pair) = self.pairs.get_mut(&number) else { return };
        if pair.sends.is_empty() {
            self.ready.push_back(number);
        }
        pair.sends.extend(requests.map(|(work, spans)| (work, pair.spans.push(spans))));
    }

    #[inline]
    pub fn post_receive(&mut self, number: u32, id: WorkId, spans: impl IntoIterator<Item = Span>) {
        if let Some(pair) = self.pairs.get_mut(&number) {
            pair.receives.push(id, spans);
        }
    }

    /// Returns whether there is more to send.
    #[inline]
    pub(crate) fn transmit(&mut self, outbox: &mut Outbox) -> bool {
        while let Some(number) = self.ready.pop_front() {
            if self.pairs.get_mut(&number).is_some_and(|pair| pair.transmit(outbox)) {
                self.ready.push_back(number);
                return true;
            }
        }
        false
    }

    pub(crate) fn receive(
        &mut self,
        arrival: Arrival<'_>,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Setback> {
        let Operation::Datagram { q_key, source, immediate } = header.operation else {
            return Ok(());
        };
        let (number, remote) = (header.destination, arrival.flow.remote);
        let pair = self.pairs.get_mut(&number).filter(|pair| pair.settings.q_key == q_key);
        let pair = pair.ok_or(Setback::Stray)?;
        if payload.len() > pair.settings.mtu || !pair.receives.fill(GRH_LEN, payload) {
            return Err(Setback::Shed);
        }
        pair.receives.fill(0, &grh::from_source(remote.ip().into()));
        let link =
            if header.psn == embedded_psn(remote.port()) { remote.port() } else { ROCE_PORT };
        let mut report =
            Report::received(number, (GRH_LEN + payload.len()) as u32, immediate, false);
        report.set_sender(Sender {
            number: source,
            link,
            service_level: 0,
            has_route_header: true,
        });
        if let Some(id) = pair.receives.pop() {
            Stamped(&pair.sink, arrival.stamp).complete(RawCompletion::new(id, report));
        }
        Ok(())
    }
}

impl<S: Sink> Pair<S> {
    /// Returns whether more remains.
    fn transmit(&mut self, outbox: &mut Outbox) -> bool {
        let DatagramSettings { number: source, local, .. } = self.settings;
        while let Some((work, data)) = self.sends.pop_front_if(|_| !outbox.is_full()) {
            let header = Header {
                destination: work.remote_number,
                psn: embedded_psn(local.port()),
                ack_request: false,
                operation: Operation::Datagram {
                    q_key: work.q_key,
                    source,
                    immediate: work.immediate,
                },
            };
            let flow = Flow { local, remote: work.remote, traffic_class: work.traffic_class };
            outbox.push(&flow, &header, data.len, self.spans.parts(data, 0, data.len));
            self.spans.release(data);
            if work.signalled {
                self.sink.complete(RawCompletion::of(work.id, Status::SUCCESS));
            }
        }
        !self.sends.is_empty()
    }
}
