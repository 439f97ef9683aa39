//! An engine's unreliable datagram queue pairs (IBTA volume 1, 9.8.3).

use std::collections::VecDeque;
use std::net::SocketAddr;

use rustc_hash::FxHashMap;

use super::output::Output;
use super::packet::{Flow, Packet};
use super::receive_queue::ReceiveQueue;
use super::scatter_gather::{SgList, SgQueue};
use super::send_batch::SendBatch;
use super::stats::Counter;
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
    /// The most payload in a datagram, in bytes.
    pub mtu: usize,
    pub send_depth: usize,
    pub receive_depth: usize,
    pub max_segments: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct DatagramRequest {
    pub id: WorkId,
    pub signalled: bool,
    pub remote: SocketAddr,
    pub traffic_class: u8,
    pub remote_number: u32,
    pub q_key: u32,
    pub immediate: Option<u32>,
}

struct QueuePair {
    settings: DatagramSettings,
    sends: VecDeque<(DatagramRequest, SgList)>,
    buffers: SgQueue,
    receives: ReceiveQueue,
}

/// A queue pair that fails is removed. Its owner then flushes whatever is posted to it.
#[derive(Default)]
pub(crate) struct DatagramPairs {
    pairs: FxHashMap<u32, QueuePair>,
    /// The numbers of the queue pairs that have something to send.
    ready: VecDeque<u32>,
}

impl DatagramPairs {
    pub fn add(&mut self, settings: DatagramSettings) {
        let DatagramSettings { number, send_depth, receive_depth, max_segments, .. } = settings;
        let pair = QueuePair {
            settings,
            sends: VecDeque::with_capacity(send_depth),
            buffers: SgQueue::new(send_depth, max_segments),
            receives: ReceiveQueue::new(receive_depth, max_segments),
        };
        self.pairs.insert(number, pair);
        self.ready.reserve(self.pairs.len());
    }

    /// Flushes the queue pair. Afterwards nothing here refers to its memory.
    pub fn remove(&mut self, number: u32, output: &mut Output) {
        let Some(mut pair) = self.pairs.remove(&number) else { return };
        for (request, _) in pair.sends {
            output.completions.push(RawCompletion::of(request.id, Status::FLUSHED));
        }
        output.completions.extend(pair.receives.flush(Status::FLUSHED, Reason::Unstated));
    }

    #[inline]
    pub fn post_send<I: IntoIterator<Item = Span>>(
        &mut self,
        number: u32,
        requests: impl Iterator<Item = (DatagramRequest, I)>,
    ) {
        let Some(pair) = self.pairs.get_mut(&number) else { return };
        if pair.sends.is_empty() {
            self.ready.push_back(number);
        }
        pair.sends.extend(requests.map(|(request, spans)| (request, pair.buffers.push(spans))));
    }

    #[inline]
    pub fn post_receive(&mut self, number: u32, id: WorkId, spans: impl IntoIterator<Item = Span>) {
        if let Some(pair) = self.pairs.get_mut(&number) {
            pair.receives.push(id, spans);
        }
    }

    #[inline]
    pub(super) fn transmit(&mut self, batch: &mut SendBatch, output: &mut Output) {
        while let Some(number) = self.ready.pop_front() {
            if self.pairs.get_mut(&number).is_some_and(|pair| pair.transmit(batch, output)) {
                return self.ready.push_back(number);
            }
        }
    }

    pub(super) fn receive(
        &mut self,
        &Packet { arrival, header, payload, .. }: &Packet<'_>,
        output: &mut Output,
    ) -> Result<(), Counter> {
        let Operation::Datagram { q_key, source, immediate } = header.operation else {
            return Ok(());
        };
        let (number, remote) = (header.destination, arrival.flow.remote);
        let pair = self.pairs.get_mut(&number).filter(|pair| pair.settings.q_key == q_key);
        let pair = pair.ok_or(Counter::Stray)?;
        if payload.len() > pair.settings.mtu || !pair.receives.fill(GRH_LEN, payload) {
            return Err(Counter::Shed);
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
            output.completions.push(RawCompletion::new(id, report));
        }
        Ok(())
    }
}

impl QueuePair {
    /// Returns whether more remains to be sent.
    fn transmit(&mut self, batch: &mut SendBatch, output: &mut Output) -> bool {
        let DatagramSettings { number: source, local, .. } = self.settings;
        while let Some((request, data)) = self.sends.pop_front_if(|_| !batch.is_full()) {
            let DatagramRequest { q_key, immediate, traffic_class, .. } = request;
            let operation = Operation::Datagram { q_key, source, immediate };
            let header = Header::new(request.remote_number, embedded_psn(local.port()), operation);
            let flow = Flow { traffic_class, ..Flow::new(local, request.remote) };
            batch.push(&flow, &header, data.len, self.buffers.parts(data, 0, data.len));
            self.buffers.pop(data);
            if request.signalled {
                output.completions.push(RawCompletion::of(request.id, Status::SUCCESS));
            }
        }
        !self.sends.is_empty()
    }
}
