//! An engine whose peer, application and clock do what a fuzzer's bytes say.
//!
//! Packets get a right ICRC and mostly real keys, which a fuzzer would never find by itself.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::script::Script;
use super::{
    Arrival, DatagramSettings, Engine, Fault, Flow, KeyTable, Packet, PairSettings, Retries,
    SendBatch, SendRequest, SocketBuffers,
};
use crate::address::{Guid, Mtu};
use crate::buffer::{Access, Span};
use crate::transport::LocalSettings;
use crate::wire::cm::{Body, Message, Offer, RejectReason, Rejected, Request};
use crate::wire::extensions::{CarriedAck, Extensions, SackBlock};
use crate::wire::icrc::Icrc;
use crate::wire::mad::GSI_Q_KEY;
use crate::wire::roce::{
    Aeth, GSI, Header, MASK_24, MAX_OVERHEAD, Operation, Reth, Syndrome, padding,
};
use crate::work::{Reason, RequestKind, WorkId};

const MTU: usize = Script::UNIT;
const CONNECTED: u32 = 2;
const DATAGRAMS: u32 = 3;
/// Sequence numbers soon wrap in both directions.
const FIRST_PSN: u32 = MASK_24 - 5;
const DEPTH: usize = 8;
const FILLING: u8 = 0xa5;

struct Harness {
    engine: Engine,
    flow: Flow,
    now: Instant,
    batch: SendBatch,
    /// The ids of the requests that have yet to complete.
    pending: BTreeSet<u64>,
    /// Each buffer is an allocation of its own, so that a sanitiser sees any overrun.
    memory: Vec<Vec<u8>>,
    regions: Vec<(Span, u32)>,
    /// The memory that nothing may write to.
    constant: Vec<Span>,
    next_psn: u32,
    /// The sessions that the application owns.
    sessions: Vec<u32>,
}

pub(crate) fn run(input: &[u8]) {
    let mut script = Script(input);
    let mut harness = Harness::new(Extensions::parse(u32::from(script.byte()) * 0x11));
    while !script.0.is_empty() {
        match script.byte() % 12 {
            0..=2 => harness.request(&mut script),
            3 => harness.response(&mut script),
            4 => harness.post(&mut script),
            5 => harness.management(&mut script),
            6 => harness.decide(&mut script),
            7 => harness.now += Duration::from_millis(script.number() % 5000),
            8 => {
                let len = usize::from(script.byte()).min(script.0.len());
                harness.deliver(script.0.split_off(..len).unwrap_or_default().to_vec());
            }
            9 => harness.extension(&mut script),
            _ => harness.transmit(),
        }
        harness.take_output();
    }
    harness.finish();
}

impl Harness {
    fn new(peer: Extensions) -> Self {
        let (local, remote) = (([192, 0, 2, 1], 4791).into(), ([192, 0, 2, 2], 4791).into());
        let (flow, keys) = (Flow::new(local, remote), Arc::<KeyTable>::default());
        let mut harness = Self {
            engine: Engine::new(SocketBuffers { send: 16 * 1024, receive: 425_984 }),
            flow,
            now: Instant::now(),
            batch: SendBatch::new(true),
            pending: BTreeSet::new(),
            memory: Vec::new(),
            regions: Vec::new(),
            constant: Vec::new(),
            next_psn: FIRST_PSN,
            sessions: Vec::new(),
        };
        for access in [Access::all(), Access::WRITE, Access::READ, Access::empty()] {
            let span = harness.lend(4 * MTU + 3);
            harness.regions.push((span, keys.expose(span, access)));
            harness.constant.extend((!access.contains(Access::WRITE)).then_some(span));
        }
        let settings = PairSettings {
            local: LocalSettings {
                peer_timeout: Duration::from_secs(3),
                keys,
                ..LocalSettings::for_tests(CONNECTED, DEPTH)
            },
            flow,
            remote_number: CONNECTED,
            send_psn: FIRST_PSN,
            receive_psn: FIRST_PSN,
            mtu: MTU,
            read_depth: 2,
            retries: Retries { rnr_timer: 10, ..Retries::default() },
            peer,
        };
        harness.engine.rc.add(settings);
        let settings = DatagramSettings {
            number: DATAGRAMS,
            local,
            q_key: 0,
            mtu: MTU,
            send_depth: DEPTH,
            receive_depth: DEPTH,
            max_segments: 2,
        };
        harness.engine.ud.add(settings);
        harness.engine.cm.listen(local, 2);
        harness
    }

    fn lend(&mut self, len: usize) -> Span {
        Span::lend(self.memory.push_mut(vec![FILLING; len]))
    }

    fn deliver(&mut self, mut packet: Vec<u8>) {
        packet
            .extend(Icrc::new(self.flow.remote, self.flow.local).compute(0, &packet).to_le_bytes());
        let arrival = Arrival { flow: &self.flow, position: 0, timestamp: None };
        if let Some(packet) = Packet::parse(arrival, &packet, &mut Icrc::default()) {
            let _ = self.engine.receive_unclaimed(&packet, self.now);
        }
    }

    fn take_output(&mut self) {
        let Engine { rc, output, .. } = &mut self.engine;
        for number in std::mem::take(&mut output.disconnected) {
            rc.fail(number, Fault::flush(Reason::PeerDisconnected), output);
        }
        for reset in std::mem::take(&mut output.resets) {
            rc.on_reset(reset, output);
        }
        for completion in output.completions.drain(..) {
            assert!(self.pending.remove(&completion.id.0), "a request completed twice");
        }
    }

    /// Any opcode with any extended headers, and a payload whose length is the script's.
    fn deliver_raw(&mut self, opcode: u8, psn: u32, extended: &[u8], script: &mut Script<'_>) {
        let len = script.number() as usize % (2 * MTU);
        let mut packet = vec![opcode, (padding(len) as u8) << 4, 0xff, 0xff];
        packet.extend(script.pick(&[CONNECTED, CONNECTED, CONNECTED, DATAGRAMS]).to_be_bytes());
        packet.extend((u32::from(script.byte()) << 30 | psn & MASK_24).to_be_bytes());
        packet.extend(extended);
        packet.resize(packet.len() + len + padding(len), 1);
        if CarriedAck::fits(opcode) && script.byte() % 4 == 3 {
            packet[0] |= CarriedAck::OPCODE_BITS;
            packet.extend(FIRST_PSN.wrapping_add(script.number() as u32).to_be_bytes());
            packet.extend([script.byte(), 0, 0, 0]);
        }
        self.deliver(packet);
    }

    fn request(&mut self, script: &mut Script<'_>) {
        let (opcode, skew) =
            (script.byte() % 32, script.pick(&[0, 0, 0, 0, 1, -1, -2, -9, 1 << 23]));
        let mut extended = Vec::new();
        if matches!(opcode, 6 | 10..=12 | 19 | 20) {
            let (span, key) = script.pick(&self.regions);
            let address = span.address().wrapping_add(script.number()).into();
            let target = Reth { address, key: key.into(), len: (script.number() as u32).into() };
            extended.extend(zerocopy::IntoBytes::as_bytes(&target));
        }
        if matches!(opcode, 3 | 5 | 9 | 11 | 19 | 20) {
            extended.resize(extended.len() + if opcode < 19 { 4 } else { 12 }, FILLING);
        }
        self.deliver_raw(opcode, self.next_psn.wrapping_add_signed(skew), &extended, script);
        self.next_psn = self.next_psn.wrapping_add(script.pick(&[1, 1, 1, 0, 2, 3, 4, 5]));
    }

    fn response(&mut self, script: &mut Script<'_>) {
        let opcode = 13 + script.byte() % 6;
        let psn = FIRST_PSN.wrapping_add(script.number() as u32);
        let mut extended = vec![script.byte()];
        extended.resize([4, 0, 4, 4, 4, 12][usize::from(opcode - 13)], 0);
        self.deliver_raw(opcode, psn, &extended, script);
    }

    /// A selective acknowledgement, a reset, a congestion notification, or an error from the network.
    fn extension(&mut self, script: &mut Script<'_>) {
        let psn = |script: &mut Script<'_>| FIRST_PSN.wrapping_add(script.number() as u32);
        let aeth = Aeth { syndrome: Syndrome::Ack { credits: Some(script.byte().into()) }, msn: 0 };
        let operation = match script.byte() % 16 {
            0 => Operation::Reset,
            1 => Operation::CongestionNotification,
            2 => return self.engine.undeliverable(self.flow.remote, script.byte().into()),
            _ => Operation::SelectiveAcknowledge(aeth),
        };
        let mut packet = Vec::new();
        Header::new(CONNECTED, psn(script).wrapping_sub(1), operation).emit(0, &mut packet);
        for _ in 0..script.byte() % 4 {
            packet
                .extend(zerocopy::IntoBytes::as_bytes(&SackBlock::new(psn(script), script.byte())));
        }
        self.deliver(packet);
    }

    fn post(&mut self, script: &mut Script<'_>) {
        use RequestKind::{CompareSwap, FetchAdd, Read, Send, Write};
        if self.pending.len() == DEPTH {
            return;
        }
        let (id, queue) = (WorkId(self.memory.len() as u64), script.byte() % 3);
        let kind = script.pick(&[Send, Write, Read, FetchAdd, CompareSwap]);
        let is_atomic = queue == 0 && kind.is_atomic();
        let lens = if is_atomic {
            [8, 0]
        } else {
            [40 * MTU, MTU].map(|most| script.number() as usize % most)
        };
        let spans = lens.map(|len| self.lend(len));
        self.pending.insert(id.0);
        let Engine { rc, ud, output, .. } = &mut self.engine;
        match queue {
            0 => {
                self.constant.extend(spans.into_iter().filter(|_| !kind.fetches()));
                let work = SendRequest {
                    id,
                    signalled: true,
                    fenced: id.0.is_multiple_of(3),
                    kind,
                    remote_address: script.number(),
                    remote_key: 0,
                    immediate: script.pick(&[None, Some(1)]).filter(|_| !kind.fetches()),
                    operands: [1, 2],
                };
                rc.post_send(CONNECTED, [(work, spans)].into_iter(), output);
            }
            1 => rc.post_receives(CONNECTED, [(id, spans)], output),
            _ => ud.post_receive(DATAGRAMS, id, spans),
        }
    }

    fn connection_request(&self, guid: u64) -> Request {
        Request {
            offer: offer(guid),
            source: self.flow.remote,
            destination: self.flow.local,
            mtu: Mtu::MIN,
            ack_timeout: 14,
            retries: 6,
            traffic_class: 0,
            reliable_connected: true,
        }
    }

    fn management(&mut self, script: &mut Script<'_>) {
        let (rejected, reason) = (Rejected::Request, RejectReason(script.byte().into()));
        let bodies = [
            Body::Request(self.connection_request(script.number())),
            Body::Receipt,
            Body::Reject { rejected, reason, info: 0, private_data: Vec::new() },
            Body::Reply(offer(0)),
            Body::Ready,
            Body::Disconnect { number: CONNECTED },
            Body::Disconnected,
        ];
        let body = script.pick(&bodies);
        let is_known = !matches!(body, Body::Request(_));
        let receiver_id = self.sessions.get(usize::from(script.byte() % 4)).filter(|_| is_known);
        let (sender_id, receiver_id) = (u32::from(script.byte() % 4), *receiver_id.unwrap_or(&0));
        let mad = Message { transaction: 0, sender_id, receiver_id, body }.emit();
        let (destination, q_key) =
            script.pick(&[(GSI, GSI_Q_KEY), (GSI, GSI_Q_KEY), (DATAGRAMS, 0)]);
        let operation = Operation::Datagram { q_key, source: GSI, immediate: None };
        let mut packet = Vec::new();
        Header::new(destination, 0, operation).emit(mad.len(), &mut packet);
        packet.extend(mad);
        self.deliver(packet);
    }

    /// Connects, accepts, rejects or disconnects, as an application would.
    fn decide(&mut self, script: &mut Script<'_>) {
        let (request, now) = (self.connection_request(0), self.now);
        let (handshakes, index) = (&mut self.engine.cm, usize::from(script.byte() % 4));
        match (script.byte() % 6, self.sessions.get(index).copied()) {
            (0, None) => self.sessions.push(handshakes.connect(self.flow, request, now)),
            (_, None) => {
                self.sessions.extend(handshakes.next_request(self.flow.local, now).map(|new| new.0))
            }
            (0 | 1, Some(id)) => _ = handshakes.accept(id, offer(0), now),
            (2, Some(id)) => handshakes.confirm(id),
            (3, Some(id)) => handshakes.reject(id, RejectReason::CONSUMER, &[]),
            (4, Some(id)) => handshakes.disconnect(id, now),
            _ => handshakes.release(self.sessions.remove(index), now),
        }
    }

    /// All that the engine sends must be valid, and must come to an end.
    fn transmit(&mut self) {
        self.engine.rc.flush_deferred();
        for _ in 0..1000 {
            self.engine.rc.send_buffer.set_used(0);
            self.engine.transmit(&mut self.batch, self.now);
            if self.batch.is_empty() {
                return;
            }
            self.batch.write_icrcs();
            for group in &self.batch.groups {
                let packets = self.batch.bytes[group.bytes.clone()].chunks(group.segment_len);
                for (id, packet) in (0..).zip(packets) {
                    assert!(packet.len() <= MTU + MAX_OVERHEAD);
                    let flow = &Flow::new(group.flow.remote, group.flow.local);
                    let arrival = Arrival { flow, position: id, timestamp: None };
                    let sent = Packet::parse(arrival, packet, &mut Icrc::default());
                    assert!(sent.is_some_and(|sent| sent.payload.len() <= MTU));
                }
            }
            self.batch.clear();
        }
        panic!("the engine never stops sending");
    }

    fn finish(mut self) {
        self.transmit();
        self.engine.rc.fail(CONNECTED, Fault::flush(Reason::Unstated), &mut self.engine.output);
        self.engine.ud.remove(DATAGRAMS, &mut self.engine.output);
        self.take_output();
        assert!(self.pending.is_empty(), "a request never completed");
        let is_intact = |span: &Span| span.to_vec() == vec![FILLING; span.len()];
        assert!(self.constant.iter().all(is_intact), "memory changed without permission");

        self.engine.cm.unlisten(self.flow.local, self.now);
        self.sessions.drain(..).for_each(|id| self.engine.cm.release(id, self.now));
        while let Some(deadline) = self.engine.deadline() {
            self.now = self.now.max(deadline);
            self.transmit();
        }
        assert!(self.engine.cm.is_empty(), "a session was never forgotten");
    }
}

fn offer(guid: u64) -> Offer {
    Offer {
        guid: Guid::new(guid),
        number: CONNECTED,
        first_psn: 0,
        reads_served: 1,
        reads_issued: 1,
        private_data: Vec::new(),
        extensions: Extensions::parse(guid as u32),
        rendezvous: None,
    }
}
