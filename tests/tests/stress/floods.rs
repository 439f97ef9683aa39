//! An embedded server under floods: its memory stays bounded, and its connections go on.

use rdma_async::Connection;
use rdma_tests::packets::{Sender, connection_request, packet};
use rdma_tests::*;

use crate::load::assert_returns_to;
use crate::{NEVER, peer, round_trip};

/// Fits the smallest socket buffer, so that the counts are exact.
const BURST: u32 = 100;
const BURSTS: u32 = 200;
const FLOOD: u64 = (BURST * BURSTS) as u64;
const BACKLOG: usize = 128;

/// Floods a server with what `make` gives for a sender, a service's port and a count. Returns how
/// many descriptors and bytes that cost at most, and the server's counts of drops.
fn flood(make: impl Fn(&Sender, u16, u32) -> Vec<u8>) -> (usize, usize, serde_json::Value) {
    let mut server = peer(NEVER, NEVER);
    let (address, options) =
        (server.listen(), options().peer_timeout(NEVER).connect_timeout(NEVER));
    let (start, sender) = (server.usage(), Sender::new("127.0.0.1:0", address));
    let outcome = run(async {
        let client = Connection::connect_with(address, &options).await.unwrap();
        round_trip(&client, 0).await;
        let (calm, mut descriptors, mut heap) = (server.usage(), 0, 0);
        for burst in 0..BURSTS {
            (1..=BURST)
                .for_each(|at| sender.send(&make(&sender, address.port(), burst * BURST + at)));
            round_trip(&client, burst as usize).await;
            let now = server.usage();
            descriptors = descriptors.max(now.descriptors.saturating_sub(calm.descriptors));
            heap = heap.max(now.heap.saturating_sub(calm.heap));
        }
        let drops = server.counters()["drops"].take();
        println!("at most {descriptors} descriptors and {heap} bytes more; {drops}");

        // Now faster than the server reads, so that its socket drops the connection's packets too.
        let datagram = make(&sender, address.port(), 0);
        let torrent =
            tokio::task::spawn_blocking(move || (0..FLOOD).for_each(|_| sender.send(&datagram)));
        while !torrent.is_finished() {
            round_trip(&client, 0).await;
        }
        torrent.await.unwrap();
        round_trip(&client, 0).await;
        round_trip(&Connection::connect_with(address, &options).await.unwrap(), 0).await;
        (descriptors, heap, drops)
    });
    assert_returns_to(start, &mut server);
    outcome
}

#[test]
fn junk_costs_no_memory() {
    let (descriptors, heap, drops) = flood(|sender, _, count| match count % 2 {
        0 => pattern(count as usize, 1 + count as usize % 500),
        _ => sender.seal(&packet(0x04, 0, count, b"junk")),
    });
    assert!(descriptors == 0 && heap < 256 << 10);
    assert_eq!([&drops["corrupt"], &drops["stray"]], [FLOOD / 2; 2]);
}

#[test]
fn requests_that_never_confirm_take_only_the_backlog() {
    let (descriptors, heap, drops) =
        flood(|sender, port, id| sender.seal(&connection_request(port, id)));
    // Completion queues take some descriptors too.
    assert!((BACKLOG..BACKLOG + 16).contains(&descriptors) && heap < BACKLOG * (192 << 10));
    assert!(drops["shed"].as_u64().unwrap() > FLOOD / 2);
}

#[test]
fn requests_for_no_service_are_answered_and_forgotten() {
    let (descriptors, heap, _) =
        flood(|sender, port, id| sender.seal(&connection_request(!port, id)));
    assert!(descriptors == 0 && heap < 512 << 10);
}
