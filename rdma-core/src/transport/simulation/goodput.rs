//! Goodput by loss and delay, compared with a snapshot so that any change shows as a diff.
//!
//! After a change that is meant to move the figures, run the test with `RDMA_UPDATE_SNAPSHOT=1`.

use std::fmt::Write;
use std::time::Duration;

use super::network::{Faults, Network, SimulatedLink};
use super::transfers::{DEPTH, connect_with, statuses, work};
use crate::wire::extensions::Features;
use crate::work::{RequestKind, Status, WorkId};

const MESSAGE_LEN: usize = 64 * 1024;
const MESSAGES: usize = 128;
const LOSS_PERCENTS: [f32; 4] = [0.0, 0.3, 1.0, 5.0];
const ROUND_TRIP_MICROS: [u64; 5] = [40, 200, 1000, 10_000, 60_000];

/// Returns the goodput in MB/s, and how many packets the two ends sent.
fn measure(
    (kind, features): (RequestKind, Features),
    round_trip: Duration,
    loss: f32,
) -> (f64, u64) {
    let faults = Faults { loss, ..Faults::default() };
    let mut network = Network::between_hosts(
        2,
        faults,
        SimulatedLink { queue: Duration::MAX, ..SimulatedLink::new(round_trip, 10_000) },
    );
    network.features = features;
    let [mut near, mut far] = connect_with(&mut network, (0, 2), [0, 0], 4096, 16);
    let (local, remote) = (near.lend(vec![0; MESSAGE_LEN]), far.expose(vec![0; MESSAGE_LEN]));
    let (start, mut posted, mut completed, mut receives) = (network.now, 0, 0, 0);
    while completed < MESSAGES {
        for _ in receives..DEPTH {
            network.post_receive(1, 2, WorkId(0), [remote.0]);
        }
        let room = MESSAGES.min(completed + DEPTH) - posted;
        let requests = std::iter::repeat_n((work(0, kind, remote), [local]), room);
        network.post_send(0, 2, requests);
        posted += room;
        assert!(network.step());
        let finished = statuses(&near);
        assert!(finished.iter().all(|&status| status == Status::SUCCESS));
        completed += finished.len();
        receives = DEPTH - statuses(&far).len();
    }
    ((MESSAGES * MESSAGE_LEN) as f64 / (network.now - start).as_secs_f64() / 1e6, network.sent)
}

#[test]
fn goodput_matches_the_snapshot() {
    let mut table = String::from(
        "MB/s (and packets sent) for 128 requests of 64 KiB, 16 in flight, at 10 Gb/s and an MTU of 4096\n",
    );
    let extended = [RequestKind::Write, RequestKind::Read, RequestKind::Send]
        .map(|kind| (kind, Features::all()));
    let plain = [RequestKind::Write, RequestKind::Read].map(|kind| (kind, Features::empty()));
    for case @ (kind, features) in extended.into_iter().chain(plain) {
        let peer = if features.is_empty() { "plain" } else { "" };
        write!(table, "\n{:11}", format!("{kind:?} {peer}")).unwrap();
        table.extend(LOSS_PERCENTS.map(|percent| format!("{:>18}", format!("{percent}% loss"))));
        for round_trip in ROUND_TRIP_MICROS.map(Duration::from_micros) {
            write!(table, "\n{:>11}", format!("{round_trip:?}")).unwrap();
            for percent in LOSS_PERCENTS {
                let (goodput, packets) = measure(case, round_trip, percent / 100.0);
                write!(table, "{:>18}", format!("{goodput:.2} ({packets})")).unwrap();
            }
        }
        table.push('\n');
    }
    if std::env::var_os("RDMA_UPDATE_SNAPSHOT").is_some() {
        let source = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(file!());
        std::fs::write(source.with_extension("txt"), &table).unwrap();
    } else {
        assert!(table == include_str!("goodput.txt"), "this differs from goodput.txt:\n{table}");
    }
}
