//! A healthy connection among many that stall, die or share a slow link.

use std::time::{Duration, Instant};

use futures::future::{join_all, try_join_all};
use rdma_async::{Connection, ErrorKind, Listener};
use rdma_tests::*;
use rustix::process::Signal;

use crate::{NEVER, peer, within};

/// Has a short message echoed every 10 ms until `crowd` ends, and prints the longest wait.
async fn beside<T>(what: &str, neighbours: &[Connection], crowd: impl Future<Output = T>) -> T {
    let mut longest = vec![Duration::ZERO; neighbours.len()];
    let echoes = async {
        loop {
            for (neighbour, longest) in neighbours.iter().zip(&mut longest) {
                let start = Instant::now();
                neighbour.send_slice(b"still here").await.unwrap();
                assert_eq!(*message(neighbour).await, *b"still here");
                *longest = start.elapsed().max(*longest);
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let outcome = tokio::select! {
        outcome = crowd => outcome,
        () = echoes => unreachable!(),
    };
    println!("{what}: the neighbours' longest echoes took {longest:.1?}");
    outcome
}

/// The bytes that have crossed this network's loopback interface.
fn loopback_bytes() -> u64 {
    let devices = std::fs::read_to_string("/proc/net/dev").unwrap();
    let line = devices.lines().find_map(|line| line.trim().strip_prefix("lo:")).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
#[ignore = "needs a network of its own, to count its bytes"]
fn a_thousand_stalled_senders_are_quiet() {
    let mut server = peer(Duration::from_secs(5), NEVER);
    let address = server.listen();
    run(async {
        // The server echoes, so it stops receiving once its own sends stall.
        let options = options().max_message_size(4096).receive_depth(1).max_held_buffers(1);
        let connect = || Connection::connect_with(address, &options);
        let neighbour = [connect().await.unwrap()];
        let mut crowd = Vec::new();
        for _ in 0..10 {
            crowd.extend(try_join_all((0..100).map(|_| connect())).await.unwrap());
        }
        let stall = async |sender: &Connection| -> rdma_async::Result<()> {
            loop {
                sender.send_slice(&[7; 4096]).await?;
            }
        };
        let measure = async {
            let sends = || crowd.iter().map(|sender| sender.counters().operations()).sum::<u64>();
            let mut earlier = None;
            while earlier.replace(sends()) != Some(sends()) {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            let (before, start) = (loopback_bytes(), Instant::now());
            beside("stalled senders", &neighbour, tokio::time::sleep(Duration::from_secs(3))).await;
            (loopback_bytes() - before) as f64 / start.elapsed().as_secs_f64()
        };
        tokio::select! {
            failure = try_join_all(crowd.iter().map(stall)) => panic!("{failure:?}"),
            rate = measure => {
                println!("{rate:.0} bytes a second");
                assert!(rate < 1e6);
            }
        }
    });
}

fn the_death_of_a_crowd_spares_a_neighbour(count: usize) {
    let keep_alive = Duration::from_secs(5);
    let [mut server, mut crowd] = [(); 2].map(|()| peer(keep_alive, Duration::from_secs(30)));
    server.ask(&format!("backlog {count}"));
    let (address, start) = (server.listen(), server.usage());
    let before = [start.descriptors, crowd.descriptors()];
    crowd.ask(&format!("open {address} {count}"));
    // Each end of a connection takes one descriptor, and each completion queue up to five. After
    // three small queues, each holds 800 connections.
    let most = count + 5 * (3 + count.div_ceil(800));
    let added = [server.descriptors() - before[0], crowd.descriptors() - before[1]];
    assert!(added.iter().all(|&added| added <= most), "{added:?} descriptors, not {most}");
    run(async {
        let neighbour = [Connection::connect_with(address, &options()).await.unwrap()];
        crowd.signal(Signal::KILL);
        let forgotten = tokio::task::spawn_blocking(move || {
            while server.descriptors() > start.descriptors + 50 {
                std::thread::sleep(Duration::from_millis(200));
            }
            server
        });
        beside("a killed crowd", &neighbour, forgotten).await.unwrap();
    });
}

#[test]
fn the_death_of_five_hundred_connections_spares_a_neighbour() {
    the_death_of_a_crowd_spares_a_neighbour(500);
}

#[test]
#[ignore = "long"]
fn the_death_of_ten_thousand_connections_spares_a_neighbour() {
    the_death_of_a_crowd_spares_a_neighbour(10_000);
}

#[test]
#[ignore = "needs more than the usual limit of descriptors"]
fn a_thousand_connections_to_a_silent_peer_all_give_up_in_time() {
    let mut server = peer(NEVER, NEVER);
    let address = server.listen();
    run(async {
        let (options, mut crowd) = (options().keep_alive(None).receive_depth(1), Vec::new());
        for _ in 0..10 {
            let connect = |_| Connection::connect_with(address, &options);
            crowd.extend(try_join_all((0..100).map(connect)).await.unwrap());
        }
        server.signal(Signal::STOP);
        let sends = join_all(crowd.iter().map(|sender| sender.send_slice(&[7; 8192])));
        for sent in within(Duration::from_secs(5), "a silent peer", sends).await {
            assert_fails(sent, ErrorKind::PeerLost, &[]);
        }
    });
}

/// All of the connections share one socket. The suite `networks` describes the network.
#[test]
#[ignore = "needs a slow link"]
fn a_slow_link_loses_no_connection_and_holds_up_no_other_link() {
    run(async {
        let options = options().local_address([192, 0, 2, 1]);
        let listener = Listener::bind_with("192.0.2.1:0", &options).await.unwrap();
        let connect = async |address: String| Connection::connect_with(address, &options).await;
        let local = connect(listener.local_addr().to_string()).await.unwrap();
        tokio::spawn(echo(listener.accept().await.unwrap()));
        let neighbours = [local, connect("198.51.100.2:7000".into()).await.unwrap()];
        let crowd = (7000..7064).map(|port| connect(format!("192.0.2.2:{port}")));
        let (crowd, start) = (try_join_all(crowd).await.unwrap(), Instant::now());
        let stream = async |connection: &Connection| {
            let mut count = 0;
            while start.elapsed() < Duration::from_secs(6) {
                connection.send_slice(&pattern(count, 8192)).await.unwrap();
                assert!(*message(connection).await == *pattern(count, 8192));
                count += 1;
            }
            count
        };
        let counts = beside("a slow link", &neighbours, join_all(crowd.iter().map(stream))).await;
        let bits = counts.iter().sum::<usize>() * 8192 * 8;
        println!("{:.1} Mbit/s: {counts:?}", bits as f64 / start.elapsed().as_secs_f64() / 1e6);
    });
}
