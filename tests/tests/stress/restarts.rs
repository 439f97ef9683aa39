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
            drop(Listener::bind_with(address, &options()).await.unwrap());
        }
        round_trip(&old, 2).await;
    });
}
