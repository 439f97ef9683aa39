//! A peer that is reached over several rails. The `rails` suite breaks their links.

use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use rdma_async::{
    Access, Connection, ErrorKind, Page, Peer, PeerListener, PeerOptions, ProtectionDomain,
    RailEvent, ReadOnly, RemoteMemory, Transfer,
};
use rdma_tests::*;

const LEN: usize = 1 << 20;

/// Gives each of two rails a domain of its own, as two adapters would. No rail is given up for
/// being slow, since that would depend on the machine's load.
fn two_domains() -> PeerOptions {
    let own_domain = || options().domain(&ProtectionDomain::new(&device()).unwrap());
    let options = PeerOptions::new().rail_timeout(Duration::from_secs(600));
    options.connection_for(0, own_domain()).connection_for(1, own_domain())
}

async fn two_listeners() -> PeerListener {
    PeerListener::bind_with([(host(), 0); 2], &two_domains()).await.unwrap()
}

/// A client and its server, with both rails up.
async fn peers() -> (Peer, Peer) {
    let listener = two_listeners().await;
    let client = Peer::connect_with(listener.local_addrs(), &two_domains()).await.unwrap();
    let server = listener.accept().await.unwrap();
    tokio::join!(rails_up(&client, 2), rails_up(&server, 2));
    (client, server)
}

#[test]
fn an_arena_is_written_and_read_over_every_rail_under_one_grant() {
    on_both_runtimes(async || {
        let (client, server) = peers().await;
        let (data, arena) = (pattern(1, LEN), server.domain().register(vec![0; 2 * LEN]).unwrap());
        let grant = server.grant(&arena, LEN.., Access::READ | Access::WRITE).await.unwrap();
        server.send(&grant.remote().to_bytes()).await.unwrap();
        let remote = RemoteMemory::from_bytes(&client.recv().await.unwrap().unwrap()).unwrap();

        let source = client.domain().register(ReadOnly(Arc::<[u8]>::from(&*data))).unwrap();
        client.transfer(Transfer::write_to(&source, &remote).with_notice(b"in")).await.unwrap();
        assert_eq!(server.notice().await.unwrap(), b"in");
        let copy = client.domain().register(vec![0; LEN]).unwrap();
        client.transfer(Transfer::read_from(&copy, &remote)).await.unwrap();

        let carried = Vec::from_iter(client.rails().iter().map(|rail| rail.bytes()));
        assert!(carried.iter().all(|&it| it > 0) && carried.iter().sum::<u64>() == 2 * LEN as u64);
        assert_fails(arena.with_bytes(LEN.., |_| ()), ErrorKind::WouldBlock, &["grant"]);
        grant.revoke().await.unwrap();
        assert!(arena.release().await.unwrap() == [vec![0; LEN], data.clone()].concat());
        assert!(copy.release().await.unwrap() == data && server.notice().now_or_never().is_none());
    });
}

#[test]
fn exposed_memory_is_reached_on_the_rails_whose_domains_it_is_in() {
    run(async {
        let (client, server) = peers().await;
        let exposed = client.domain().expose(vec![0; LEN], Access::WRITE).unwrap();
        let source = server.domain().register(pattern(2, LEN)).unwrap();
        let used = || server.rails().iter().filter(|rail| rail.bytes() > 0).count();
        // The server transfers here, and the 20-byte region works as before.
        server.transfer(Transfer::write(&source, exposed.remote())).await.unwrap();
        server.transfer(Transfer::write_to(&source, &exposed.remote_memory())).await.unwrap();
        assert_eq!(used(), 1);

        client.domains().iter().for_each(|domain| exposed.register_in(domain).unwrap());
        let stored = serde_json::to_string(&exposed.remote_memory()).unwrap();
        let remote: RemoteMemory = serde_json::from_str(&stored).unwrap();
        while used() < 2 {
            server.transfer(Transfer::write_to(&source, &remote)).await.unwrap();
        }
        assert!(exposed.revoke().unwrap() == pattern(2, LEN));
    });
}

#[test]
fn a_refused_slice_fails_its_transfer_and_the_rail_comes_back_with_the_older_grants() {
    run(async {
        let (client, server) = peers().await;
        let arena = server.domain().register(vec![0; 16]).unwrap();
        let lasting = server.grant(&arena, ..8, Access::WRITE).await.unwrap();
        let stale = server.grant(&arena, 8.., Access::WRITE).await.unwrap().remote().clone();
        let (source, mut events) = (client.domain().register(vec![7; 8]).unwrap(), client.events());
        // Each attempt breaks a rail that has the stale key, until only new connections are left.
        let mut failures = 0;
        while let Err(failure) = client.transfer(Transfer::write_to(&source, &stale)).await
            && !failure.to_string().contains("no key")
        {
            assert_eq!(failure.kind(), ErrorKind::RemoteAccess);
            let Some(RailEvent::Down(rail, _)) = events.next().await else { panic!() };
            assert!(matches!(events.next().await, Some(RailEvent::Up(up)) if up == rail));
            failures += 1;
        }
        assert_eq!(failures, 2);
        assert!(client.rails().iter().all(|rail| rail.is_up() && rail.failures() == 1));
        client.transfer(Transfer::write_to(&source, lasting.remote())).await.unwrap();
        drop(lasting);
        assert_eq!(arena.release().await.unwrap(), [[7; 8], [0; 8]].concat());
    });
}

#[test]
fn each_client_is_a_peer_of_its_own_and_cannot_use_anothers_grant() {
    run(async {
        let listener = two_listeners().await;
        let mut addresses = listener.local_addrs().to_vec();
        let owner = Peer::connect_with(&addresses, &two_domains()).await.unwrap();
        let server = listener.accept().await.unwrap();
        addresses.reverse();
        let stranger = Peer::connect_with(&addresses, &two_domains()).await.unwrap();
        let other = listener.accept().await.unwrap();
        tokio::join!(rails_up(&owner, 2), rails_up(&server, 2), rails_up(&other, 2));
        assert!(listener.accept().now_or_never().is_none());

        let arena = server.domain().register(vec![0; 8]).unwrap();
        let grant = server.grant(&arena, .., Access::WRITE).await.unwrap();
        let source = stranger.domain().register(vec![7; 8]).unwrap();
        let refused = stranger.transfer(Transfer::write_to(&source, grant.remote())).await;
        assert_fails(refused, ErrorKind::RemoteAccess, &["no key", "another peer"]);

        // A request that claims to rejoin this listener, with a guessed secret.
        let hello = |listener: &[u8]| [&b"RAIL\x01\x00"[..], &[9; 16 + 8], listener].concat();
        let join = async |hello| {
            Connection::connect_with(addresses[0], &options().private_data(hello)).await
        };
        let first = join(hello(&[0; 8])).await.unwrap();
        let mut guess = hello(&first.private_data()[5..13]);
        guess[6] = 0;
        assert!(
            join(guess).await.unwrap_err().rejection_data().unwrap().starts_with(b"RAIL\x01\x03")
        );
        assert!(server.rails().iter().all(|rail| rail.is_up() && rail.failures() == 0));
    });
}

#[test]
fn clients_past_the_backlog_wait_for_the_server_to_accept() {
    run(async {
        let patient = options().backlog(1).connect_timeout(Duration::from_secs(200));
        let options = PeerOptions::new().connection(patient);
        let listener = PeerListener::bind_with([(host(), 0)], &options).await.unwrap();
        let _first = Peer::connect_with(listener.local_addrs(), &options).await.unwrap();
        let mut second = std::pin::pin!(Peer::connect_with(listener.local_addrs(), &options));
        assert!(tokio::time::timeout(Duration::from_millis(100), &mut second).await.is_err());
        let _accepted = listener.accept().await.unwrap();
        second.await.unwrap();
    });
}

#[test]
fn one_address_leads_to_the_rest() {
    run(async {
        let options = PeerOptions::new().connection(options());
        let listener = PeerListener::bind_with([(host(), 0); 3], &options).await.unwrap();
        let addresses = listener.local_addrs();
        let client = Peer::connect_with([addresses[1]], &options.discover(true)).await.unwrap();
        rails_up(&client, 3).await;
        let reached = Vec::from_iter(client.rails().iter().map(|rail| rail.peer_addr().unwrap()));
        assert_eq!(reached, [addresses[1], addresses[0], addresses[2]]);
    });
}

#[test]
fn messages_keep_their_order_wait_for_a_slow_reader_and_precede_the_end() {
    on_both_runtimes(async || {
        let (client, server) = peers().await;
        for number in 0..64_u8 {
            client.send(&[number]).await.unwrap();
        }
        assert!(client.send(b"no room").now_or_never().is_none());
        assert_fails(client.send(&[0; 8001]).await, ErrorKind::MessageTooLarge, &["8000"]);
        let send = async {
            for number in 64..200 {
                client.send(&[number]).await.unwrap();
            }
            client.close().await.unwrap();
        };
        let receive = async {
            for number in 0..200 {
                assert_eq!(server.recv().await.unwrap().unwrap(), [number]);
            }
        };
        tokio::join!(send, receive);
        assert!(server.recv().await.unwrap().is_none());
        assert_fails(server.notice().await, ErrorKind::Disconnected, &["closed"]);
        assert_fails(client.send(b"late").await, ErrorKind::Disconnected, &["this end"]);
    });
}

#[test]
fn atomics_run_on_the_first_rail() {
    run(async {
        let (client, server) = peers().await;
        let word = server.domain().register(rdma_async::Mapping::new(8).unwrap()).unwrap();
        let grant = server.grant(&word, .., Access::ATOMIC).await.unwrap();
        assert_eq!(client.fetch_add(grant.remote(), 5).await.unwrap(), 0);
        assert_eq!(client.compare_swap(grant.remote(), 5, 9).await.unwrap(), 5);
        assert_eq!(client.fetch_add(grant.remote(), 0).await.unwrap(), 9);
    });
}

#[test]
fn a_cancelled_transfer_gives_its_memory_back_and_harms_no_rail() {
    run(async {
        let (client, server) = peers().await;
        let arena = server.domain().register(vec![1; LEN]).unwrap();
        let grant = server.grant(&arena, .., Access::READ).await.unwrap();
        let memory = client.domain().register(vec![0; LEN]).unwrap();
        drop(client.transfer(Transfer::read_from(&memory, grant.remote())).now_or_never());
        memory.settled().await.unwrap();
        client.transfer(Transfer::read_from(&memory, grant.remote())).await.unwrap();
        assert!(memory.release().await.unwrap() == [1; LEN]);
        assert!(client.rails().iter().all(|rail| rail.failures() == 0));
    });
}

#[test]
fn mistakes_are_refused_with_their_cause() {
    run(async {
        let (defaults, invalid) =
            (PeerOptions::new().connection(options()), ErrorKind::InvalidInput);
        let ordinary = listener(&options()).await;
        let connect = async |count, options| {
            Peer::connect_with(vec![ordinary.local_addr(); count], &options).await
        };
        assert_fails(
            connect(2, defaults.clone()).await,
            ErrorKind::Protocol,
            &["rail 1", "PeerListener"],
        );
        assert_fails(connect(0, defaults.clone()).await, invalid, &["1 to 16"]);
        assert_fails(connect(1, two_domains()).await, invalid, &["connection_for"]);
        assert_fails(
            connect(1, defaults.clone().rail_timeout(Duration::ZERO)).await,
            invalid,
            &["rail_timeout"],
        );
        let with_data = PeerOptions::new().connection(options().private_data("hello"));
        assert_fails(connect(1, with_data).await, invalid, &["private data"]);

        let (first, second) = (two_listeners().await, two_listeners().await);
        let plain = Connection::connect_with(first.local_addrs()[0], &options()).await;
        assert_fails(plain, ErrorKind::Rejected, &[]);
        let addresses = [first.local_addrs()[0], second.local_addrs()[0]];
        let mixed = Peer::connect_with(addresses, &defaults).await.unwrap();
        let says_so = |rail: &rdma_async::RailStatus| {
            rail.last_error().is_some_and(|error| error.to_string().contains("another server"))
        };
        while !mixed.rails().iter().any(says_so) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }

        let (client, server) = peers().await;
        let exposed = server.domain().expose(vec![0; 8], Access::WRITE).unwrap();
        let (memory, remote) =
            (client.domain().register(vec![7; 8]).unwrap(), exposed.remote_memory());
        let write = || Transfer::write_to(&memory, &remote);
        assert_fails(client.transfer(write().with_immediate(1)).await, invalid, &["with_notice"]);
        let pages = [Page::new(0, 0, 4), Page::new(4, 5, 4)];
        assert_fails(client.transfer(write().pages(pages)).await, invalid, &["page 1"]);
        assert_fails(write().over([&connections(&options()).await.0]).await, invalid, &["Peer"]);
        assert_eq!(exposed.revoke().unwrap(), [0; 8]);
    });
}
