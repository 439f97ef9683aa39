//! Listening, connecting, accepting and rejecting.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use rdma_async::{
    Access, Connection, ConnectionOptions, DataPath, DeviceChoice, ErrorKind, Listener,
    ProtectionDomain, Provider, QueuePair, QueuePairOptions, RequestListener, SharedMemory, Wait,
};
use rdma_core::cm::{Link, Route};
use rdma_tests::*;

async fn requests() -> RequestListener {
    RequestListener::bind_with((host(), 0), &options()).await.unwrap()
}

#[test]
fn the_ends_agree_on_addresses_and_device() {
    run(async {
        let (client, server) = connections(&options()).await;
        assert_eq!(client.local_addr(), server.peer_addr());
        assert_eq!(client.peer_addr(), server.local_addr());
        assert_eq!((client.device(), server.device()), (&device(), &device()));
    });
}

/// This also keeps a run of the suite from passing on another link than the one that was asked for.
#[test]
fn both_ends_say_which_path_they_are_on() {
    let is_turned_off = std::env::var("RDMA_SHARED_MEMORY").is_ok_and(|value| value == "0");
    let [default, without] = match device().provider() {
        Provider::Soft if is_turned_off => [DataPath::Udp; 2],
        Provider::Soft => [DataPath::SharedMemory, DataPath::Udp],
        _ => [DataPath::Adapter; 2],
    };
    let (on, off) = (options(), options().shared_memory(SharedMemory::Off));
    run(async {
        for (near, far, path) in [(&on, &on, default), (&on, &off, without), (&off, &on, without)] {
            let listener = listener(far).await;
            let client = Connection::connect_with(listener.local_addr(), near).await.unwrap();
            assert_eq!(client.data_path(), path);
            assert_eq!(listener.accept().await.unwrap().data_path(), path);
        }
        let (left, right) = queue_pairs(&QueuePairOptions::new(), Wait::Sleep);
        assert_eq!([left.data_path(), right.data_path()], [Some(default); 2]);
    });
}

#[test]
fn ipv6_and_wildcard_listeners_work() {
    run(async {
        let v6 = device().addresses().unwrap().into_iter().find(|ip| ip.is_ipv6()).unwrap();
        for (bound, dialled) in [(v6, v6), ([0; 4].into(), host()), ([0_u16; 8].into(), v6)] {
            let listener = Listener::bind_with((bound, 0), &options()).await.unwrap();
            let address = (dialled, listener.local_addr().port());
            let client = Connection::connect_with(address, &options()).await.unwrap();
            let server = listener.accept().await.unwrap();
            client.send_slice(&pattern(0, 8000)).await.unwrap();
            assert!(*message(&server).await == *pattern(0, 8000));
            assert_eq!(server.local_addr(), address.into());
        }
    });
}

#[test]
fn private_data_goes_both_ways_at_its_full_length() {
    run(async {
        let listener = requests().await;
        let asking = options().private_data(pattern(1, 56));
        let (client, _server) =
            tokio::join!(Connection::connect_with(listener.local_addr(), &asking), async {
                let request = listener.next().await.unwrap();
                assert_eq!(request.private_data(), pattern(1, 56));
                let server =
                    request.accept(&options().private_data(pattern(2, 196))).await.unwrap();
                assert_eq!(server.private_data(), pattern(1, 56));
                server
            });
        assert_eq!(client.unwrap().private_data(), pattern(2, 196));
    });
}

#[test]
fn a_rejection_carries_its_data_and_a_dropped_request_rejects() {
    run(async {
        let (listener, options) = (requests().await, options());
        let connect = || Connection::connect_with(listener.local_addr(), &options);
        let (answer, ()) = tokio::join!(connect(), async {
            listener.next().await.unwrap().reject(&pattern(3, 148)).unwrap();
        });
        assert_eq!(answer.unwrap_err().rejection_data(), Some(&*pattern(3, 148)));
        let (answer, ()) = tokio::join!(connect(), async { drop(listener.next().await) });
        assert_fails(answer, ErrorKind::Rejected, &["declined"]);
    });
}

#[test]
fn more_clients_than_the_backlog_all_get_in() {
    on_both_runtimes(async || {
        let options = options().backlog(4).connect_timeout(Duration::from_secs(200));
        let listener = Arc::new(listener(&options).await);
        let address = listener.local_addr();
        let server = tokio::spawn(async move {
            loop {
                tokio::spawn(echo(listener.accept().await.unwrap()));
            }
        });
        // The kernel drops what overflows its backlog, and asks again only after seconds.
        let count = if device().name() == "soft" { 40 } else { 4 };
        join_all((0..count).map(async |number| {
            let client = Connection::connect_with(address, &options).await.unwrap();
            client.send_slice(&[number]).await.unwrap();
            assert_eq!(*message(&client).await, [number]);
        }))
        .await;
        server.abort();
    });
}

#[test]
fn a_stalled_handshake_holds_up_no_other_and_never_fails_accept() {
    run(async {
        let listener = listener(&options()).await;
        let (address, options) = (listener.local_addr(), options());
        // This client gets its request out before the server runs, and never confirms.
        let route = Route::to(address, &DeviceChoice::Device(device())).unwrap();
        let domain = ProtectionDomain::new(&device()).unwrap();
        let pair = QueuePair::new(&domain, &QueuePairOptions::new()).unwrap();
        let mut stalled = Some(Link::connect(&route, &pair, &[]).unwrap());
        for _ in 0..30 {
            assert_eq!(stalled.as_ref().unwrap().next_event().unwrap(), None);
            std::thread::sleep(Duration::from_millis(10));
        }
        for _ in 0..2 {
            let client = Connection::connect_with(address, &options).await.unwrap();
            assert_eq!(listener.accept().await.unwrap().peer_addr(), client.local_addr());
            drop(stalled.take());
        }
    });
}

#[test]
fn memory_registered_before_connecting_works() {
    run(async {
        let (own, shared) = (ProtectionDomain::new(&device()), ProtectionDomain::shared(&device()));
        let (own, shared) = (own.unwrap(), shared.unwrap());
        for (domain, options) in
            [(&own, ConnectionOptions::new().domain(&own)), (&shared, options())]
        {
            let early = filled(domain, b"early");
            let memory = domain.expose(filled(domain, b"shown"), Access::READ).unwrap();
            let (client, server) = connections(&options).await;
            let buffer = client.send(early).await.unwrap();
            assert_eq!(*message(&server).await, *b"early");
            assert_eq!(
                *client.queue_pair().read(buffer, memory.remote()).await.unwrap(),
                *b"shown"
            );
        }
    });
}

#[test]
fn a_key_does_not_work_from_another_domain() {
    run(async {
        let private = ProtectionDomain::new(&device()).unwrap();
        let memory = private.expose(filled(&private, b"secret"), Access::READ).unwrap();
        let (client, _server) = connections(&options()).await;
        let read = client.queue_pair().read(client.domain().allocate(6).unwrap(), memory.remote());
        assert_fails(read.await, ErrorKind::RemoteAccess, &[]);
    });
}

#[test]
fn a_dropped_listener_frees_its_address_and_spares_its_connections() {
    run(async {
        let first = listener(&options()).await;
        let address = first.local_addr();
        assert_fails(
            Listener::bind_with(address, &options()).await,
            ErrorKind::AddressInUse,
            &["port"],
        );
        drop(first);
        let second = Listener::bind_with(address, &options()).await.unwrap();
        let client = Connection::connect_with(address, &options()).await.unwrap();
        let server = second.accept().await.unwrap();
        drop(second);
        client.send_slice(b"alive").await.unwrap();
        assert_eq!(*message(&server).await, *b"alive");
        assert_fails(Connection::connect_with(address, &options()).await, ErrorKind::Refused, &[]);
    });
}
