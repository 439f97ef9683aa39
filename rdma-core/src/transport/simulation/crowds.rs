//! Many connections that wait, and peers that vanish or restart.

use std::time::Duration;

use fastrand::Rng;

use super::network::{Faults, Network, SimulatedLink};
use super::transfers::{End, PEER_TIMEOUT, connect_with, statuses, work};
use crate::transport::output::Reset;
use crate::transport::{Engine, SendBatch};
use crate::wire::extensions::Features;
use crate::work::{RequestKind, Status, WorkId};

const MS: Duration = Duration::from_millis(1);

/// Connects `count` queue pairs, each of which then sends `len` bytes.
fn senders(network: &mut Network, count: u32, kind: RequestKind, len: usize) -> Vec<[End; 2]> {
    let sender = |number| {
        let [mut near, mut far] = connect_with(network, (0, number), [7, 7], 4096, 1);
        let request = (work(0, kind, far.expose(vec![0; len])), [near.lend(vec![0; len])]);
        network.post_send(0, number, [request].into_iter());
        [near, far]
    };
    (2..2 + count).map(sender).collect()
}

fn run_for(network: &mut Network, time: Duration) {
    let start = network.now;
    while network.now - start < time && network.step() {}
}

#[test]
fn senders_whose_peers_do_not_receive_cost_next_to_nothing() {
    let mut network = Network::new(Rng::with_seed(0), Faults::default());
    let mut ends = senders(&mut network, 1000, RequestKind::Send, 16_384);
    run_for(&mut network, 2000 * MS);
    let before = network.sent_bytes;
    run_for(&mut network, 5000 * MS);
    assert!(network.sent_bytes - before < 5 * 150_000, "{}", network.sent_bytes - before);

    // Even if the news of a receive is lost, the sender finds out.
    network.post_receive(1, 2, WorkId(0), [ends[0][1].lend(vec![0; 16_384])]);
    network.faults.loss = 1.0;
    network.step();
    network.faults.loss = 0.0;
    run_for(&mut network, 1100 * MS);
    assert_eq!(statuses(&ends[0][0]), [Status::SUCCESS]);

    network.faults.loss = 1.0;
    run_for(&mut network, PEER_TIMEOUT + 4000 * MS);
    assert!(ends[1..].iter().all(|[near, _]| statuses(near) == [Status::RETRY_EXCEEDED]));
}

#[test]
fn a_thousand_connections_notice_a_partition_as_soon_as_one_does() {
    let mut network =
        Network::between_hosts(2, Faults::default(), SimulatedLink::new(10 * MS, 100));
    let ends = senders(&mut network, 1000, RequestKind::Write, 16_384);
    network.faults.loss = 1.0;
    let start = network.now;
    while network.step() {}
    assert!(ends.iter().all(|[near, _]| statuses(near) == [Status::RETRY_EXCEEDED]));
    assert!(network.now - start < PEER_TIMEOUT * 17 / 16 + 1000 * MS, "{:?}", network.now - start);
}

#[test]
fn a_restarted_peer_is_noticed_within_a_round_trip_only_if_resets_were_agreed() {
    for features in [Features::all(), Features::empty()] {
        let mut network =
            Network::between_hosts(2, Faults::default(), SimulatedLink::new(10 * MS, 100));
        network.features = features;
        let ends = senders(&mut network, 1, RequestKind::Write, 8);
        network.engines[1] = Engine::new(network.buffers);
        run_for(&mut network, 10 * MS);
        let expected = if features.is_empty() { &[][..] } else { &[Status::RETRY_EXCEEDED] };
        assert_eq!(
            (&statuses(&ends[0][0])[..], network.sent),
            (expected, 1 + expected.len() as u64)
        );
    }
}

#[test]
fn a_reset_must_repeat_the_address_the_number_and_a_current_sequence_number() {
    let mut network = Network::between_hosts(
        3,
        Faults { loss: 1.0, ..Faults::default() },
        SimulatedLink::new(MS, 100),
    );
    let _ends = senders(&mut network, 1, RequestKind::Write, 8);
    network.step();
    let right = Reset { remote: network.flow(0, 1).remote, remote_number: 2, psn: 7 };
    let stranger = network.flow(0, 2).remote;
    let Engine { rc, output, .. } = &mut network.engines[0];
    for wrong in [
        Reset { remote: stranger, ..right },
        Reset { remote_number: 3, ..right },
        Reset { psn: 8, ..right },
        Reset { psn: 5, ..right },
    ] {
        rc.on_reset(wrong, output);
    }
    assert!(output.completions.is_empty());
    rc.on_reset(right, output);
    assert_eq!(output.completions.len(), 1);
}

#[test]
fn resets_are_sent_at_a_limited_rate() {
    let mut network = Network::between_hosts(2, Faults::default(), SimulatedLink::new(MS, 100_000));
    let (_ends, mut batch) =
        (senders(&mut network, 1, RequestKind::Write, 8), SendBatch::new(false));
    network.engines[0].transmit(&mut batch, network.now);
    batch.write_icrcs();
    network.engines = (0..2).map(|_| Engine::new(network.buffers)).collect();
    for expected in [1024, 1024 + 10] {
        (0..5000).for_each(|_| network.deliver([0, 1], 0, &batch.bytes));
        let now = network.now;
        while network.step() {}
        assert_eq!(network.sent, expected);
        network.now = now + MS;
    }
}

#[test]
fn a_crowded_send_buffer_holds_back_bulk_data_and_not_a_short_message() {
    let mut network = Network::between_hosts(3, Faults::default(), SimulatedLink::new(MS, 100));
    let mut ends = senders(&mut network, 1, RequestKind::Write, 1 << 16);
    let (mut batch, half) = (SendBatch::new(false), network.buffers.send / 2);
    network.engines[0].rc.send_buffer.set_used(half);
    network.engines[0].transmit(&mut batch, network.now);
    assert!(batch.is_empty() && network.engines[0].rc.send_buffer.is_awaited());

    let [mut near, mut far] = connect_with(&mut network, (0, 9), [0, 0], 4096, 1);
    let request = (work(0, RequestKind::Write, far.expose(vec![0; 8])), [near.lend(vec![0; 8])]);
    ends.push([near, far]);
    network.post_send(0, 9, [request].into_iter());
    network.engines[0].transmit(&mut batch, network.now);
    assert_eq!(batch.groups.len(), 1);

    network.engines[0].rc.send_buffer.set_used(0);
    network.engines[0].transmit(&mut batch, network.now);
    assert_eq!(batch.groups.len(), 1 + 16);
}
