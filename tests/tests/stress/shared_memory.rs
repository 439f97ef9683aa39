//! Peers that are reached through shared memory: killed, stopped, corrupt, idle and many.

use std::os::unix::fs::FileExt;
use std::pin::pin;
use std::time::Duration;

use futures::poll;
use rdma_async::{Connection, ConnectionOptions, DataPath, ErrorKind, Listener, RemoteRegion};
use rdma_tests::*;
use rustix::process::Signal;

use crate::load::assert_returns_to;
use crate::{NEVER, peer_with, round_trip, within};

/// Many times a ring, so that a transfer cannot be handed over in one go.
const LEN: usize = 8 << 20;

fn peer() -> Peer {
    peer_with("1", NEVER, NEVER)
}

/// With these no timer can give an answer.
fn patient() -> ConnectionOptions {
    options().keep_alive(None).peer_timeout(NEVER)
}

/// A process that connects to `listener`, its connection, and memory that it exposes.
async fn target(listener: &Listener) -> (Peer, Connection, RemoteRegion) {
    let mut target = peer();
    target.tell(&format!("expose {} {LEN}", listener.local_addr()));
    let connection = listener.accept().await.unwrap();
    let remote = region(&connection).await;
    assert_eq!(connection.data_path(), DataPath::SharedMemory);
    target.answer();
    (target, connection, remote)
}

async fn write_and_read_back(connection: &Connection, remote: RemoteRegion) {
    let (pair, bytes) = (connection.queue_pair(), pattern(1, LEN));
    pair.write(filled(pair.domain(), &bytes), remote).await.unwrap();
    assert!(*pair.read(pair.domain().allocate(LEN).unwrap(), remote).await.unwrap() == *bytes);
}

#[test]
fn a_peer_that_is_killed_in_mid_transfer_is_noticed_at_once() {
    run(async {
        let listener = listener(&patient()).await;
        for rounds in [0, 1, 3] {
            let (target, connection, remote) = target(&listener).await;
            let (pair, bytes) = (connection.queue_pair(), pattern(rounds, LEN));
            let writing = async {
                let mut buffer = filled(pair.domain(), &bytes);
                loop {
                    buffer = match pair.write(buffer, remote).await {
                        Ok(buffer) => buffer,
                        Err(failure) => return failure,
                    };
                }
            };
            let killing = async {
                for _ in 0..rounds {
                    pair.read(pair.domain().allocate(LEN).unwrap(), remote).await.unwrap();
                }
                target.signal(Signal::KILL);
            };
            let waiters = async { tokio::join!(biased; writing, connection.recv(), killing) };
            let (failure, received, ()) = waiters.await;
            assert_fails(received, ErrorKind::PeerLost, &["process has ended"]);
            assert_eq!(failure.kind(), ErrorKind::PeerLost);
            assert!(*failure.into_inner().unwrap() == *bytes);
        }
    });
}

#[test]
fn an_idle_connection_hears_of_its_peers_death() {
    run(async {
        for options in [patient(), patient().shared_receives(16)] {
            let (target, connection, _) = target(&listener(&options).await).await;
            target.signal(Signal::KILL);
            assert_fails(connection.recv().await, ErrorKind::PeerLost, &["process has ended"]);
        }
    });
}

#[test]
fn a_peer_that_is_stopped_in_mid_transfer_holds_up_only_itself_and_loses_nothing() {
    run(async {
        let listener = listener(&patient()).await;
        let (stopped, slow, slow_region) = target(&listener).await;
        let (_running, fast, fast_region) = target(&listener).await;
        let mut held_up = pin!(write_and_read_back(&slow, slow_region));
        assert!(poll!(&mut held_up).is_pending());
        stopped.signal(Signal::STOP);
        write_and_read_back(&fast, fast_region).await;
        assert!(poll!(&mut held_up).is_pending());
        stopped.signal(Signal::CONT);
        held_up.await;
    });
}

#[test]
fn a_peer_that_stays_stopped_is_lost() {
    const TIMEOUT: Duration = Duration::from_millis(900);
    run(async {
        let listener = listener(&patient().peer_timeout(TIMEOUT)).await;
        let (target, connection, remote) = target(&listener).await;
        target.signal(Signal::STOP);
        let write =
            connection.queue_pair().write(connection.domain().allocate(LEN).unwrap(), remote);
        let written = within(2 * TIMEOUT, "a stopped peer", write).await;
        assert_fails(written, ErrorKind::PeerLost, &["peer_timeout"]);
    });
}

#[test]
fn a_stopped_sender_keeps_no_shared_receive_from_the_others() {
    let (mut server, mut stopped, mut running) = (peer(), peer(), peer());
    server.ask("share 4");
    let address = server.listen();
    stopped.tell(&format!("stream {address} 1000000"));
    for _ in 0..5 {
        let before = server.counters()["receives"].as_u64().unwrap();
        while server.counters()["receives"].as_u64().unwrap() < before + 50 {}
        stopped.signal(Signal::STOP);
        running.ask(&format!("stream {address} 48"));
        stopped.signal(Signal::CONT);
    }
}

#[test]
fn pages_that_are_overwritten_end_their_connection_and_no_other() {
    run(async {
        let (mut server, mut neighbour) = (peer(), peer());
        let address = server.listen();
        let client = Connection::connect_with(address, &patient()).await.unwrap();
        round_trip(&client, 0).await;
        let maps = std::fs::read_to_string(server.proc("maps")).unwrap();
        let link = maps.lines().find(|line| line.contains("memfd:rdma-link")).unwrap();
        let mut bounds = link.split(['-', ' ']).flat_map(|hex| u64::from_str_radix(hex, 16));
        let (start, end) = (bounds.next().unwrap(), bounds.next().unwrap());
        neighbour.ask(&format!("open {address} 1"));

        server.signal(Signal::STOP);
        let memory = std::fs::OpenOptions::new().write(true).open(server.proc("mem")).unwrap();
        memory.write_all_at(&vec![0xff; (end - start) as usize], start).unwrap();
        let (sent, received) = tokio::join!(client.send_slice(b"x"), client.recv());
        assert_fails(sent.and(received), ErrorKind::QueuePairFailed, &["corrupted"]);
        server.signal(Signal::CONT);

        neighbour.ask(&format!("stream {address} 48"));
        let again = Connection::connect_with(address, &patient()).await.unwrap();
        round_trip(&again, 1).await;
        assert_eq!(again.data_path(), DataPath::SharedMemory);
    });
}

#[test]
fn an_idle_link_wakes_nobody_and_gives_its_pages_back() {
    let (mut server, mut client) = (peer(), peer());
    let address = server.listen();
    client.ask(&format!("open {address} 20"));
    client.ask(&format!("stream {address} 48"));
    assert_eq!(client.ask("paths"), "shared-memory");
    // Timers that were set while connecting may fire once more.
    let is_still = |_| {
        let before = server.sleeps() + client.sleeps();
        std::thread::sleep(Duration::from_secs(2));
        server.sleeps() + client.sleeps() == before
    };
    assert!((0..5).any(is_still));
    assert!(server.shared_memory() <= 128 << 10, "{}", server.shared_memory());
}

#[test]
fn cycles_leave_nothing() {
    let (mut server, mut client) = (peer(), peer());
    let address = server.listen();
    // The first local client starts the server's standby thread, which then stays.
    client.ask(&format!("open {address} 1"));
    let starts = [server.usage(), client.usage()];
    client.ask(&format!("cycle {address} 300"));
    for _ in 0..5 {
        // Two peers at once would need a second completion queue, and glibc may keep the stack of
        // that queue's thread mapped.
        assert_returns_to(starts[0], &mut server);
        peer().ask(&format!("open {address} 10"));
    }
    assert_returns_to(starts[0], &mut server);
    assert_returns_to(starts[1], &mut client);
}

/// A server and its client, with `count` idle connections.
fn crowd(shared_memory: &str, path: &str, count: usize) -> [Peer; 2] {
    let [mut server, mut client] = [(); 2].map(|()| peer_with(shared_memory, NEVER, NEVER));
    let address = server.listen();
    (0..count / 100).for_each(|_| drop(client.ask(&format!("open {address} 100"))));
    assert_eq!(client.ask("paths"), path);
    [server, client]
}

fn connections_cost_little_more_than_over_udp(count: usize) {
    let over_udp = crowd("0", "udp", count).map(|mut end| end.usage());
    for (udp, mut end) in over_udp.into_iter().zip(crowd("1", "shared-memory", count)) {
        let (usage, maps) = (end.usage(), std::fs::read_to_string(end.proc("maps")).unwrap());
        // Each completion queue with local peers has a thread.
        let (queues, links) = (usage.threads - udp.threads, maps.matches("rdma-link").count());
        println!("{queues} queues and {links} links: {usage:?}\nover UDP: {udp:?}");
        assert!(queues + links < count / 20);
        assert!(usage.descriptors <= udp.descriptors + 4 * queues + links);
        assert!(usage.resident <= udp.resident + count * (32 << 10));
    }
}

#[test]
fn five_hundred_connections_cost_little_more_than_over_udp() {
    connections_cost_little_more_than_over_udp(500);
}

#[test]
#[ignore = "long"]
fn ten_thousand_connections_cost_little_more_than_over_udp() {
    connections_cost_little_more_than_over_udp(10_000);
}
