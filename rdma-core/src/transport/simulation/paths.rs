//! A sender fills whatever path it is given, and shares it.

use std::time::Duration;

use super::network::{Faults, Network, SimulatedLink};
use super::transfers::{End, connect_with, statuses, work};
use crate::buffer::Span;
use crate::transport::SendRequest;
use crate::wire::extensions::Features;
use crate::wire::icrc::Icrc;
use crate::wire::roce::{Header, Operation};
use crate::work::{RequestKind, Status};

const MS: Duration = Duration::from_millis(1);
const MTU: usize = 1024;
const MESSAGE_LEN: usize = 32 * MTU;

/// A client that keeps `depth` requests in flight.
struct Bulk {
    client: usize,
    number: u32,
    ends: [End; 2],
    request: (SendRequest, [Span; 1]),
    room: usize,
}

impl Bulk {
    fn new(
        network: &mut Network,
        (client, number): (usize, u32),
        kind: RequestKind,
        depth: usize,
    ) -> Self {
        let [mut near, mut far] = connect_with(network, (client, number), [0, 0], MTU, 16);
        let request = work(0, kind, far.expose(vec![0; MESSAGE_LEN]));
        let request = (request, [near.lend(vec![0; MESSAGE_LEN])]);
        Self { client, number, ends: [near, far], request, room: depth }
    }
}

/// Runs for `time`, and returns each sender's share of the link's rate.
fn run(network: &mut Network, senders: &mut [Bulk], time: Duration) -> Vec<f64> {
    let (start, mut completed) = (network.now, vec![0; senders.len()]);
    while network.now - start < time {
        for (sender, completed) in senders.iter_mut().zip(&mut completed) {
            let finished = statuses(&sender.ends[0]);
            assert!(finished.iter().all(|&status| status == Status::SUCCESS));
            *completed += finished.len();
            let count = std::mem::take(&mut sender.room) + finished.len();
            if count > 0 {
                let requests = std::iter::repeat_n(sender.request, count);
                network.post_send(sender.client, sender.number, requests);
            }
        }
        assert!(network.step());
    }
    let message_time = network.link.time_per_kilobyte * MESSAGE_LEN as u32 / 1000;
    completed.iter().map(|&count| (message_time * count as u32).div_duration_f64(time)).collect()
}

/// Returns the share of a link that one sender gets once it has started, and the bytes that were
/// sent for each that counted.
fn alone(kind: RequestKind, link: SimulatedLink, faults: Faults, features: Features) -> (f64, f64) {
    let mut network = Network::between_hosts(2, faults, link);
    network.features = features;
    let round_trip = 2 * link.latency;
    let messages = round_trip.div_duration_f64(link.time_per_kilobyte * 32) as usize;
    let senders = &mut [Bulk::new(&mut network, (0, 2), kind, 16 + 4 * messages)];
    run(&mut network, senders, 12 * round_trip);
    let (before, time) = (network.sent_bytes, (25 * round_trip).max(1000 * MS));
    let share = run(&mut network, senders, time)[0];
    let sending = link.time_per_kilobyte * ((network.sent_bytes - before) / 1000) as u32;
    let overhead = sending.div_duration_f64(time) / share;
    println!("{kind:?}, {round_trip:?}: {share:.3} of the link, {overhead:.3} sent for each byte");
    (share, overhead)
}

#[test]
fn a_clean_path_is_filled_and_next_to_nothing_is_sent_twice() {
    for (round_trip, rate) in [(1, 200), (10, 100), (50, 100), (160, 50), (400, 10)] {
        for features in [Features::all(), Features::empty()] {
            let link = SimulatedLink::new(MS * round_trip, rate);
            let (share, overhead) = alone(RequestKind::Write, link, Faults::default(), features);
            // Going back wastes a window each time that the queue overflows.
            let (least, most) = if features.is_empty() { (0.65, 1.25) } else { (0.85, 1.08) };
            assert!(share > least && overhead < most);
        }
    }
    for round_trip in [10, 40] {
        let link = SimulatedLink::new(MS * round_trip, 100);
        let (share, overhead) = alone(RequestKind::Read, link, Faults::default(), Features::all());
        assert!(share > 0.85 && overhead < 1.08);
    }
}

#[test]
fn random_loss_and_reordering_are_not_taken_for_congestion() {
    let (loss, delay) =
        (Faults { loss: 0.01, ..Faults::default() }, Faults { delay: 0.01, ..Faults::default() });
    for faults in [loss, delay] {
        for (kind, least) in [(RequestKind::Write, 0.85), (RequestKind::Read, 0.7)] {
            let (share, overhead) =
                alone(kind, SimulatedLink::new(10 * MS, 100), faults, Features::all());
            // Headers take 3%, and behind a gap each packet's acknowledgement takes up to 4% more.
            assert!(share > least && overhead < 1.1);
        }
    }
}

#[test]
fn a_buffer_too_small_to_show_is_not_flooded() {
    let link = SimulatedLink { queue: MS, ..SimulatedLink::new(20 * MS, 100) };
    let (share, overhead) = alone(RequestKind::Write, link, Faults::default(), Features::all());
    assert!(share > 0.6 && overhead < 1.1);
}

/// Jain's index.
fn fairness(shares: &[f64]) -> f64 {
    let squares: f64 = shares.iter().map(|share| share * share).sum();
    shares.iter().sum::<f64>().powi(2) / (shares.len() as f64 * squares)
}

#[test]
fn senders_that_start_one_after_the_other_share_a_link_evenly() {
    for count in [2, 8, 32] {
        let mut network =
            Network::between_hosts(count + 2, Faults::default(), SimulatedLink::new(10 * MS, 100));
        let mut senders = Vec::new();
        for client in 2..2 + usize::from(count) {
            senders.push(Bulk::new(&mut network, (client, client as u32), RequestKind::Write, 16));
            run(&mut network, &mut senders, 1000 * MS / count.into());
        }
        run(&mut network, &mut senders, 1000 * MS);
        let shares = run(&mut network, &mut senders, 4000 * MS);
        println!("{count}: {:.3} of {shares:.3?}", fairness(&shares));
        assert!(fairness(&shares) > 0.95 && shares.iter().sum::<f64>() > 0.85);
    }
}

#[test]
fn connections_to_one_peer_take_turns() {
    let mut network =
        Network::between_hosts(2, Faults::default(), SimulatedLink::new(10 * MS, 100));
    let new = |number| Bulk::new(&mut network, (0, number), RequestKind::Write, 16);
    let mut senders: Vec<_> = (2..10).map(new).collect();
    let shares = run(&mut network, &mut senders, 1000 * MS);
    assert!(fairness(&shares) > 0.95 && shares.iter().sum::<f64>() > 0.85, "{shares:?}");
}

#[test]
fn congestion_notifications_slow_a_sender_down() {
    let mut network =
        Network::between_hosts(2, Faults::default(), SimulatedLink::new(10 * MS, 100));
    let senders = &mut [Bulk::new(&mut network, (0, 2), RequestKind::Write, 16)];
    let (flow, mut packet) = (network.flow(1, 0), Vec::new());
    Header::new(2, 0, Operation::CongestionNotification).emit(16, &mut packet);
    packet.extend([0; 16]);
    packet.extend(Icrc::new(flow.local, flow.remote).compute(0, &packet).to_le_bytes());
    assert!(run(&mut network, senders, 200 * MS)[0] > 0.7);
    for _ in 0..10 {
        network.deliver([1, 0], 0, &packet);
        run(&mut network, senders, 25 * MS);
    }
    assert!(run(&mut network, senders, 100 * MS)[0] < 0.3);
    run(&mut network, senders, 500 * MS);
    assert!(run(&mut network, senders, 200 * MS)[0] > 0.85);
}
