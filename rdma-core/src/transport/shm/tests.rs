//! Two engines whose steps the test orders.

use std::sync::Arc;

use super::ring::Writer;
use super::test_memory::TestMemory;
use super::{Engine, Handshake, PairSettings};
use crate::buffer::Span;
use crate::transport::LocalSettings;
use crate::transport::{SendRequest, SharedReceiveQueue};
use crate::wire::shm::{Header, kind};
use crate::work::{RequestKind, Status, WorkId};

type Memory = TestMemory<128>;

fn by_hand(shared_receives: Option<Arc<SharedReceiveQueue>>) -> PairSettings {
    let local = LocalSettings { shared_receives, ..LocalSettings::for_tests(2, 1) };
    PairSettings { local, first_psn: 0, read_depth: 1, is_managed: false }
}

fn step(engine: &mut Engine<Memory>) {
    engine.receive().unwrap();
    engine.resume_starved();
    engine.transmit().unwrap();
}

#[test]
fn a_channel_that_closes_passes_its_turn_for_a_shared_receive_on() {
    let (forth, back, shared) = (Memory::new(), Memory::new(), SharedReceiveQueue::new(1, 1));
    let (mut sender, mut receiver) =
        (Engine::new(back.clone(), forth.clone()), Engine::new(forth, back));
    for channel in [0, 1] {
        sender.join(by_hand(None), (2, 0));
        step(&mut sender);
        step(&mut receiver);
        assert!(receiver.accept(channel, by_hand(Some(shared.for_queue_pair())), 0));
        step(&mut receiver);
        step(&mut sender);
        let request = SendRequest {
            id: WorkId(channel.into()),
            signalled: true,
            fenced: false,
            kind: RequestKind::Send,
            remote_address: 0,
            remote_key: 0,
            immediate: None,
            operands: [0; 2],
        };
        sender.post_send(channel, [(request, std::iter::empty::<Span>())].into_iter());
        step(&mut sender);
        step(&mut receiver);
    }
    shared.post(WorkId(9), []);
    step(&mut receiver);
    sender.remove(0);
    for _ in 0..4 {
        step(&mut sender);
        step(&mut receiver);
    }
    let statuses = sender.output.completions.iter().map(|it| it.report.status());
    assert_eq!(Vec::from_iter(statuses), [Status::FLUSHED, Status::SUCCESS]);
}

/// Returns how many records the engine took from a peer that never reads, up to `limit`.
fn flood(kind: u8, limit: u32) -> u32 {
    let incoming = Memory::new();
    let (mut peer, mut engine) =
        (Writer::new(incoming.clone()), Engine::new(incoming, Memory::new()));
    let is_taken = |&channel: &u32| {
        peer.refresh().unwrap();
        peer.push(Header::new(kind, channel));
        peer.publish();
        let result = engine.receive().and_then(|()| engine.transmit());
        for handshake in std::mem::take(&mut engine.handshakes) {
            assert!(matches!(handshake, Handshake::Requested { .. }));
            engine.refuse(channel);
        }
        result.is_ok()
    };
    (0..limit).take_while(is_taken).count() as u32
}

#[test]
fn answers_that_the_peer_does_not_read_are_bounded() {
    assert_eq!(flood(kind::PING, 10_000), 10_000);
    assert!((4096..4200).contains(&flood(kind::JOIN, 10_000)));
}
