//! What only the embedded provider does: loopback, with no configuration.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use rdma_async::vnic::{CarrierOptions, DatagramCarrier, ExtendedLid, Peers, PortConfig, Vnic};
use rdma_async::{
    Buffers, CompletionQueue, CompletionQueueOptions, Connection, DataPath, Device, Endpoint,
    ErrorKind, Listener, ProtectionDomain, QueuePair, QueuePairOptions, RemoteRegion, Request,
    WriteCounter,
};
use rdma_tests::*;

#[test]
fn a_host_name_works_whichever_of_its_addresses_the_server_took() {
    run(async {
        for bound in ["localhost:0", "127.0.0.1:0"] {
            let listener = Listener::bind(bound).await.unwrap();
            let client =
                Connection::connect(("localhost", listener.local_addr().port())).await.unwrap();
            assert_eq!(client.peer_addr(), listener.local_addr());
            assert_eq!(client.device().name(), Device::SOFT);
        }
    });
}

/// The counter is above the provider seam, and this many writes would slow the emulated guest.
#[test]
fn a_peer_that_sends_too_many_immediate_values_is_cut_off() {
    run(async {
        let (counter, (near, mut far)) =
            (WriteCounter::new(), connections(&options().receive_depth(256)).await);
        far.count_writes(&counter).unwrap();
        let nowhere = RemoteRegion::new(0, 0, 0);
        let write = |value| Request::write(Buffers::default(), nowhere).with_immediate(value);
        for start in (0..65_536).step_by(64) {
            let batch: Vec<_> = (start..start + 64).map(write).collect();
            near.queue_pair().execute(batch).await.unwrap();
        }
        near.queue_pair().execute(write(0)).await.unwrap();
        near.send_slice(b"at the limit").await.unwrap();
        message(&far).await;
        let _ = near.queue_pair().execute(write(65_536)).await;
        assert_fails(far.recv().await, ErrorKind::ResourcesExhausted, &["65536"]);
        assert_eq!([0, 65_535, 65_536].map(|value| counter.take(value)), [2, 1, 0]);
    });
}

/// A carrier logs a packet that it could not send, and carries on.
#[test]
fn a_log_subscriber_that_panics_does_not_stop_a_vnic_port() {
    let events = with_panicking_subscriber(|| {
        run(async {
            let (device, options) = (Device::open(Device::SOFT).unwrap(), CarrierOptions::new());
            let [one, two] = [1, 2].map(ExtendedLid::from_low_bits);
            let far = DatagramCarrier::open(&device, &options, &Peers::new()).await.unwrap();
            let peers = Peers::new().peer(two, far.address());
            let near = DatagramCarrier::open(&device, &options, &peers).await.unwrap();
            let near = Vnic::new(near, [PortConfig::new(one, 7)]).unwrap();
            let far = Vnic::new(far, [PortConfig::new(two, 7)]).unwrap();
            // The first frame is in the other carrier's protection domain, so its send fails.
            for (owner, is_sent) in [(&far, false), (&near, true)] {
                let mut frame = owner.ports()[0].frame().await.unwrap();
                frame.copy_from(&[0xff; 100]).unwrap();
                assert_eq!(near.ports()[0].send(frame).await.is_ok(), is_sent);
            }
            assert_eq!(*far.ports()[0].recv().await.unwrap(), [0xff; 100]);
        });
    });
    assert!(events.iter().any(|event| event.target().starts_with("rdma_async")));
}

#[test]
fn a_waker_that_panics_does_not_stop_a_write_counter() {
    struct Panicking;
    impl Wake for Panicking {
        fn wake(self: Arc<Self>) {
            panic!("this waker panics");
        }
    }
    run(async {
        let (counter, (near, mut far)) = (WriteCounter::new(), connections(&options()).await);
        far.count_writes(&counter).unwrap();
        let (mut waiting, waker) = (pin!(counter.wait(1, 1)), Waker::from(Arc::new(Panicking)));
        assert!(waiting.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        for value in [1, 2] {
            let write = Request::write(Buffers::default(), RemoteRegion::new(0, 0, 0));
            near.queue_pair().execute(write.with_immediate(value)).await.unwrap();
        }
        counter.wait(2, 1).await.unwrap();
    });
}

#[test]
fn a_successor_takes_calls_while_the_old_server_drains() {
    run(async {
        let (service, old) = (tower::service_fn(calls::handle), listener(&options()).await);
        let (address, (stop, stopped)) = (old.local_addr(), tokio::sync::oneshot::channel::<()>());
        let old = rdma_rpc::serve(old, service).with_graceful_shutdown(stopped);
        let (old, client) = (tokio::spawn(old.into_future()), rdma_rpc::Client::new(address));
        let unread = client.call(calls::ECHO, pattern(1, 50_000)).incoming().await.unwrap();
        drop(stop);
        let successor = loop {
            match Listener::bind_with(address, &options()).await {
                Err(error) if error.kind() == ErrorKind::AddressInUse => {
                    tokio::task::yield_now().await
                }
                listener => break rdma_rpc::serve(listener.unwrap(), service),
            }
        };
        let metrics = successor.metrics();
        tokio::spawn(successor.into_future());
        while metrics.calls() == 0 {
            client.call(calls::ECHO, ()).await.unwrap();
        }
        assert!(!old.is_finished());
        assert!(unread.bytes().await.unwrap() == pattern(1, 50_000));
        old.await.unwrap().unwrap();
    });
}

fn with_wrong_psn(endpoint: &Endpoint) -> Endpoint {
    let change = |field: &str| match field.strip_prefix("psn=") {
        Some(psn) => format!("psn={}", psn.parse::<u32>().unwrap() ^ 1),
        None => field.to_owned(),
    };
    Vec::from_iter(endpoint.to_string().split(',').map(change)).join(",").parse().unwrap()
}

#[test]
fn a_misled_queue_pair_does_not_end_the_others_on_its_link() {
    run(async {
        let queue = &CompletionQueue::new(&device(), &CompletionQueueOptions::new()).unwrap();
        let (left, right) = queue_pairs_on(queue, &QueuePairOptions::new());
        let domain = left.domain();
        let [asking, misled] = [(); 2]
            .map(|()| QueuePair::with_queue(domain, queue, &QueuePairOptions::new()).unwrap());
        let [asking_line, misled_line] = [&asking, &misled].map(|it| it.endpoint().unwrap());
        asking.connect(&misled_line).unwrap();
        misled.connect(&with_wrong_psn(&asking_line)).unwrap();
        assert_eq!(asking.data_path(), Some(DataPath::Udp));
        right.post_recv(domain.allocate(1).unwrap()).unwrap();
        left.send(filled(domain, b"x")).await.unwrap();
    });
}

#[test]
fn a_stranger_that_knows_only_the_rendezvous_and_the_number_gets_no_channel() {
    run(async {
        let domain = ProtectionDomain::new(&device()).unwrap();
        let [target, peer, stranger] =
            [(); 3].map(|()| QueuePair::new(&domain, &QueuePairOptions::new()).unwrap());
        let [line, peer_line, _] = [&target, &peer, &stranger].map(|it| it.endpoint().unwrap());
        stranger.connect(&with_wrong_psn(&line)).unwrap();
        while stranger.data_path().is_none() {
            tokio::task::yield_now().await;
        }
        target.connect(&peer_line).unwrap();
        peer.connect(&line).unwrap();
        let paths = [&target, &peer, &stranger].map(|it| it.data_path().unwrap());
        assert_eq!(paths, [DataPath::SharedMemory, DataPath::SharedMemory, DataPath::Udp]);
    });
}
