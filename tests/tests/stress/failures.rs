//! A peer's process is killed or stopped. These run on every provider.

use std::pin::pin;
use std::time::Duration;

use futures::poll;
use rdma_async::{Connection, ConnectionOptions, ErrorKind, Provider};
use rdma_tests::*;
use rustix::process::Signal;
use tokio::time::sleep;

use crate::{NEVER, peer, round_trip, within};

const KEEP_ALIVE: Duration = Duration::from_millis(200);
const PEER_TIMEOUT: Duration = Duration::from_millis(900);

/// An adapter acknowledges for a process that is stopped, and its kernel disconnects for a dead one.
fn outlives_its_process() -> bool {
    device().provider() != Provider::Soft
}

/// A server, and two connections to it.
async fn server_and_clients(options: &ConnectionOptions) -> (Peer, Connection, Connection) {
    let mut server = peer(NEVER, NEVER);
    let address = server.listen();
    let connect = async || {
        let client = Connection::connect_with(address, options).await.unwrap();
        round_trip(&client, 0).await;
        client
    };
    (server, connect().await, connect().await)
}

#[test]
fn a_killed_peer_is_noticed_at_the_next_packet() {
    run(async {
        let options = options().keep_alive(Some(KEEP_ALIVE)).peer_timeout(NEVER);
        let (server, idle, busy) = server_and_clients(&options).await;
        server.signal(Signal::KILL);
        let waiters = async {
            tokio::join!(idle.recv(), busy.send(filled(busy.domain(), b"mine")), busy.close())
        };
        let (received, sent, closed) = within(KEEP_ALIVE, "a killed peer", waiters).await;
        let kind =
            if outlives_its_process() { ErrorKind::Disconnected } else { ErrorKind::PeerLost };
        match received {
            Ok(message) => assert!(message.is_none() && outlives_its_process()),
            lost => assert_fails(lost, ErrorKind::PeerLost, &["process has ended"]),
        }
        let failure = sent.unwrap_err();
        assert_eq!(failure.kind(), kind);
        assert_eq!(*failure.into_inner().unwrap(), *b"mine");
        assert!(closed.err().is_none_or(|error| error.kind() == kind));
    });
}

#[test]
fn a_peer_that_is_stopped_and_resumed_in_time_loses_nothing() {
    run(async {
        let options = options().keep_alive(Some(KEEP_ALIVE)).peer_timeout(Duration::from_secs(20));
        let (server, idle, busy) = server_and_clients(&options).await;
        for round in 0..3 {
            let pause = async {
                server.signal(Signal::STOP);
                sleep(2 * KEEP_ALIVE).await;
                server.signal(Signal::CONT);
            };
            tokio::join!(biased; pause, round_trip(&busy, round));
        }
        round_trip(&idle, 0).await;
    });
}

#[test]
fn a_peer_that_stays_stopped_is_lost_unless_its_adapter_answers() {
    run(async {
        let options = options().keep_alive(Some(KEEP_ALIVE)).peer_timeout(PEER_TIMEOUT);
        let (server, idle, busy) = server_and_clients(&options).await;
        server.signal(Signal::STOP);
        let stated = KEEP_ALIVE + PEER_TIMEOUT * 9 / 4;
        if outlives_its_process() {
            sleep(stated).await;
            server.signal(Signal::CONT);
            return round_trip(&idle, 0).await;
        }
        let waiters = async { tokio::join!(idle.recv(), busy.send_slice(b"unheard"), busy.recv()) };
        let (received, sent, replied) = within(stated, "a stopped peer", waiters).await;
        for outcome in [received.map(drop), sent, replied.map(drop)] {
            assert_fails(outcome, ErrorKind::PeerLost, &["peer_timeout"]);
        }
        server.signal(Signal::CONT);
        let again = options.peer_timeout(NEVER);
        round_trip(&Connection::connect_with(idle.peer_addr(), &again).await.unwrap(), 0).await;
    });
}

#[test]
fn nothing_waits_for_a_silent_peer_when_it_is_dropped() {
    let home = runtime();
    let options = options().peer_timeout(NEVER).connect_timeout(NEVER);
    let (server, dropped, orphaned) = home.block_on(server_and_clients(&options));
    server.signal(Signal::STOP);
    let (address, (started, in_flight)) = (dropped.peer_addr(), std::sync::mpsc::channel());
    home.spawn(async move { Connection::connect_with(address, &options).await });
    home.spawn(async move {
        // More than the peer has receives for, so that an adapter does not finish them either.
        let mut sends = pin!(futures::future::join_all((0..20).map(|_| dropped.send_slice(b"x"))));
        started.send(poll!(&mut sends).is_pending()).unwrap();
        sends.await
    });
    home.block_on(async { sleep(KEEP_ALIVE).await });
    assert!(in_flight.try_recv().unwrap());
    run(within(Duration::ZERO, "a runtime's shutdown", async {
        let shut_down = async { std::thread::spawn(|| drop(home)).join().unwrap() };
        let (received, ()) = tokio::join!(biased; orphaned.recv(), shut_down);
        assert_fails(received, ErrorKind::Shutdown, &["runtime"]);
        drop(orphaned);
    }));
}
