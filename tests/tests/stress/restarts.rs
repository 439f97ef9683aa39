//! An embedded server is replaced by another on the same port.

use std::net::SocketAddr;
use std::time::Duration;

use rdma_async::{Connection, ErrorKind, Listener};
use rdma_tests::*;
use rustix::process::Signal;

use crate::{NEVER, peer, round_trip, within};

/// With these timers, only an answer from the peer's host can end a connection.
async fn connect(address: SocketAddr) -> Connection {
    let options = options().keep_alive(None).peer_timeout(NEVER);
    Connection::connect_with(address, &options).await.unwrap()
}

async fn assert_in_use(address: SocketAddr) {
    assert_fails(Listener::bind_with(address, &options()).await, ErrorKind::AddressInUse, &[]);
}

fn receives(server: &mut Peer) -> u64 {
    server.counters()["receives"].as_u64().unwrap()
}

#[test]
fn a_restart_is_noticed_at_the_next_packet() {
    let [mut first, mut second] = [(); 2].map(|()| peer(NEVER, NEVER));
    let address = first.listen();
    run(async {
        let client = connect(address).await;
        first.signal(Signal::KILL);
        drop(first);
        second.ask(&format!("listen {address}"));
        let sent = within(Duration::ZERO, "a restart", client.send_slice(b"who is there")).await;
        assert_fails(sent, ErrorKind::PeerLost, &["restarted"]);
        round_trip(&connect(address).await, 0).await;
    });
}

#[test]
fn each_generation_takes_the_port_while_the_earlier_ones_go_on_serving() {
    for ip in ["127.0.0.1", "0.0.0.0", "[::]"] {
        let mut servers = [(); 3].map(|()| peer(NEVER, NEVER));
        let bound: SocketAddr = servers[0].ask(&format!("listen {ip}:0")).parse().unwrap();
        let address = SocketAddr::from(([127, 0, 0, 1], bound.port()));
        run(async {
            let mut clients = vec![connect(address).await];
            for next in 1..servers.len() {
                round_trip(&clients[next - 1], 0).await;
                assert_in_use(bound).await;
                servers[next - 1].ask("unlisten");
                servers[next].ask(&format!("listen {bound}"));
                clients.push(connect(address).await);
            }
            assert_in_use(bound).await;
            for client in &clients {
                round_trip(client, 1).await;
            }
            assert_eq!(servers.each_mut().map(receives), [2, 2, 1]);

            // The oldest still lets the port be taken after the newest has died.
            let [_oldest, middle, newest] = servers;
            drop((middle, newest));
            let listener = Listener::bind_with(bound, &options()).await.unwrap();
            let _new = tokio::join!(connect(address), listener.accept());
            round_trip(&clients[0], 2).await;
            assert_fails(clients[2].send_slice(b"late").await, ErrorKind::PeerLost, &[]);
            clients[0].close().await.unwrap();
        });
    }
}

/// How many of this host's UDP sockets have `port`, and no peer.
fn sockets_on(port: u16) -> usize {
    let tables = ["udp", "udp6"].map(|it| std::fs::read_to_string(format!("/proc/net/{it}")));
    let is_match = |line: &&str| {
        let fields = Vec::from_iter(line.split_whitespace());
        fields[1].ends_with(&format!(":{port:04X}")) && fields[2].ends_with(":0000")
    };
    tables.iter().flatten().flat_map(|table| table.lines()).filter(is_match).count()
}

/// Each server has too many connections for one completion queue, and so more than one socket.
#[test]
fn a_port_with_several_sockets_is_exclusive_and_is_handed_over() {
    const COUNT: usize = 40;
    for ip in ["127.0.0.1", "[::]"] {
        let [mut old, mut new] = [(); 2].map(|()| peer(NEVER, NEVER));
        let bound: SocketAddr = old.ask(&format!("listen {ip}:0")).parse().unwrap();
        let address = SocketAddr::from(([127, 0, 0, 1], bound.port()));
        run(async {
            let mut clients = Vec::new();
            let mut connect_many = async |sockets| {
                for _ in 0..COUNT {
                    // A connection that `accept` has yet to take would end with its listener.
                    round_trip(clients.push_mut(connect(address).await), 0).await;
                }
                // The kernel's table can skip a line if other sockets close while it is read.
                assert!((0..100).any(|_| sockets_on(bound.port()) >= sockets));
                assert_in_use(bound).await;
            };
            connect_many(2).await;
            old.ask("unlisten");
            new.ask(&format!("listen {bound}"));
            connect_many(4).await;
            for client in &clients {
                round_trip(client, 0).await;
                client.close().await.unwrap();
            }
        });
        assert_eq!([&mut old, &mut new].map(receives), [2 * COUNT as u64; 2]);
    }
}

#[test]
fn a_process_can_listen_again_on_a_port_that_it_gave_up() {
    let mut server = peer(NEVER, NEVER);
    let address = server.listen();
    run(async {
        let old = connect(address).await;
        round_trip(&old, 0).await;
        server.ask("unlisten");
        assert_fails(Connection::connect_with(address, &options()).await, ErrorKind::Refused, &[]);
        for _before_and_after_a_handover in 0..2 {
            server.ask(&format!("listen {address}"));
            assert_in_use(address).await;
            round_trip(&connect(address).await, 1).await;
            server.ask("unlisten");
            // In this process, the socket could live on in a child that another test is starting.
            peer(NEVER, NEVER).ask(&format!("listen {address}"));
        }
        round_trip(&old, 2).await;
    });
}

#[test]
fn a_successor_gets_the_port_while_the_last_connection_to_its_predecessor_ends() {
    let mut servers = [(); 2].map(|()| peer(NEVER, NEVER));
    let address = servers[0].listen();
    run(async {
        for round in 0..100 {
            let last = connect(address).await;
            round_trip(&last, round).await;
            servers[0].ask("unlisten");
            drop(last);
            std::thread::sleep(Duration::from_micros(10 * round as u64));
            servers[1].ask(&format!("listen {address}"));
            servers.swap(0, 1);
        }
    });
}
