//! What needs the kernel's Soft-RoCE beside the embedded provider, and a network to itself.

use rdma_async::{
    Connection, ConnectionOptions, Device, DeviceChoice, ErrorKind, Listener, ProtectionDomain,
    QueuePair, QueuePairOptions,
};
use rdma_tests::*;

fn on(device: &str) -> ConnectionOptions {
    ConnectionOptions::new().device(Device::open(device).unwrap())
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn loopback_on_an_adapter_names_the_address_to_use() {
    run(async {
        for options in [on("rxe0"), ConnectionOptions::new().device(DeviceChoice::Adapter)] {
            let words = ["loopback", "192.0.2.2 on rxe0"];
            assert_fails(
                Listener::bind_with("127.0.0.1:0", &options).await,
                ErrorKind::NoDevice,
                &words,
            );
            assert_fails(
                Connection::connect_with("127.0.0.1:7", &options).await,
                ErrorKind::NoDevice,
                &words,
            );
        }
    });
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_wildcard_listener_serves_both_providers() {
    run(async {
        Device::open("rxe0").unwrap();
        let listener = Listener::bind("0.0.0.0:0").await.unwrap();
        for (host, device) in [("127.0.0.1", "soft"), ("192.0.2.2", "rxe0")] {
            let client = Connection::connect((host, listener.local_addr().port())).await.unwrap();
            let server = listener.accept().await.unwrap();
            assert_eq!((client.device().name(), server.device().name()), (device, device));
        }
    });
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn an_unreachable_host_is_reported_by_both_providers() {
    run(async {
        for options in [on("rxe0"), on("soft")] {
            let no_route = Connection::connect_with("198.51.100.1:7471", &options).await;
            assert_fails(no_route, ErrorKind::Unreachable, &["198.51.100.1", "ip route"]);
            let silent = Connection::connect_with("192.0.2.99:7471", &options).await;
            assert_fails(silent, ErrorKind::Unreachable, &["192.0.2.99", "host is up"]);
        }
    });
}

#[test]
#[ignore = "needs the Soft-RoCE guest, an ordinary user and `ulimit -l 8192`"]
fn eight_mebibytes_of_locked_memory_hold_a_hundred_connections() {
    run(async {
        let domain = ProtectionDomain::new(&Device::open("rxe0").unwrap()).unwrap();
        let exhausted = ErrorKind::ResourcesExhausted;
        assert_fails(domain.allocate(9 << 20), exhausted, &["8192 KiB", "ulimit -l"]);

        let listener = Listener::bind_with("192.0.2.2:0", &on("rxe0")).await.unwrap();
        let mut ends = Vec::new();
        let refusal = loop {
            match Connection::connect_with(listener.local_addr(), &on("rxe0")).await {
                Ok(client) => ends.extend([client, listener.accept().await.unwrap()]),
                Err(error) => break error,
            }
        };
        println!("{} connection ends, then: {refusal}", ends.len());
        assert!(ends.len() >= 100);
        assert!([exhausted, ErrorKind::Rejected].contains(&refusal.kind()));

        ends.truncate(2);
        tokio::task::yield_now().await;
        Connection::connect_with(listener.local_addr(), &on("rxe0")).await.unwrap();
    });
}

#[test]
#[ignore = "needs the Soft-RoCE guest, an ordinary user and `ulimit -l 8192`"]
fn on_shared_receives_locked_memory_does_not_limit_the_clients() {
    let wanted = std::env::var("RDMA_TEST_CLIENTS").map_or(150, |count| count.parse().unwrap());
    let locked_kib = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let rest = status.split_once("VmPin:").unwrap().1;
        rest.split_whitespace().next().unwrap().parse::<usize>().unwrap()
    };
    // The clients are in this process too, so they use as little as they can.
    let quiet = || on("rxe0").keep_alive(None);
    let (serving, asking) =
        (quiet().shared_receives(64), quiet().shared_receives(1).max_message_size(8));
    runtime().block_on(async {
        let listener = Listener::bind_with("192.0.2.2:0", &serving).await.unwrap();
        let mut clients = Vec::new();
        while clients.len() < wanted {
            let client = Connection::connect_with(listener.local_addr(), &asking).await.unwrap();
            tokio::spawn(echo(listener.accept().await.unwrap()));
            client.send_slice(b"hello").await.unwrap();
            assert_eq!(*message(&client).await, *b"hello");
            clients.push(client);
            if clients.len() % 500 == 0 || clients.len() == wanted {
                println!("{} clients: {} KiB locked", clients.len(), locked_kib());
            }
        }
        assert!(locked_kib() < 1024 + wanted / 2);
    });
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn the_default_gid_is_of_this_network_namespace() {
    run(async {
        let expected = std::env::var("RDMA_TEST_GID").unwrap_or("192.0.2.2".to_owned());
        let domain = ProtectionDomain::new(&Device::open("rxe0").unwrap()).unwrap();
        let pair = QueuePair::new(&domain, &QueuePairOptions::new()).unwrap();
        assert_eq!(pair.endpoint().unwrap().gid(), expected.parse().unwrap());
    });
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_retry_count_that_would_never_give_up_is_refused() {
    run(async {
        let domain = ProtectionDomain::new(&Device::open("rxe0").unwrap()).unwrap();
        let refused = QueuePair::new(&domain, &QueuePairOptions::new().retry_count(7));
        assert_fails(refused, ErrorKind::Unsupported, &["retry_count", "use 6"]);
    });
}
