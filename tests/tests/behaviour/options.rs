//! The options that deployments tune: each is obeyed or refused.

use std::net::IpAddr;
use std::time::Duration;

use rdma_async::{
    Access, Connection, DatagramOptions, DatagramPair, ErrorKind, Listener, Path, ProtectionDomain,
    QueuePair, QueuePairOptions, Request, Status, Wait,
};
use rdma_tests::*;

#[test]
fn by_hand_a_limited_rnr_retry_count_ends_the_wait_for_a_receive() {
    run(async {
        for count in [0, 2] {
            let options = QueuePairOptions::new().rnr_retry_count(count);
            let (left, _right) = queue_pairs(&options, Wait::default());
            let failure = left.send(filled(left.domain(), b"unwanted")).await.unwrap_err();
            assert_eq!(failure.status(), Some(Status::RNR_RETRY_EXCEEDED));
            assert_fails(Err::<(), _>(failure), ErrorKind::QueuePairFailed, &["rnr_retry_count"]);
        }
    });
}

#[test]
fn by_hand_a_fenced_write_waits_for_the_reads_before_it() {
    run(async {
        let options = QueuePairOptions::new().read_depth(2);
        let (left, right) = queue_pairs(&options, Wait::default());
        assert!(right.endpoint().unwrap().to_string().contains(",reads=2,"));
        let (domain, old) = (left.domain(), pattern(0, 32 * 1024));
        let memory = domain.expose(old.clone(), Access::READ | Access::WRITE).unwrap();
        let read = |_| Request::read(domain.allocate(old.len()).unwrap(), memory.remote());
        let tail = memory.remote().slice(old.len() as u64 - 64, 64).unwrap();
        let write = Request::write(filled(domain, &[0; 64]), tail).with_fence();
        let done = left.execute((0..4).map(read).chain([write]).collect::<Vec<_>>()).await.unwrap();
        assert!(done.requests()[..4].iter().all(|read| *read.buffers()[0] == *old));
    });
}

#[test]
fn by_hand_values_that_cannot_be_obeyed_are_refused() {
    run(async {
        let (domain, plain) = (ProtectionDomain::new(&device()).unwrap(), QueuePairOptions::new);
        let too_deep = device().limits().read_depth().checked_add(1).unwrap_or(0);
        for (options, name) in [
            (plain().retry_count(8), "retry_count"),
            (plain().rnr_retry_count(8), "rnr_retry_count"),
            (plain().rnr_timer(Duration::from_millis(656)), "rnr_timer"),
            (plain().read_depth(0), "read_depth"),
            (plain().read_depth(too_deep), "read_depth"),
        ] {
            assert_fails(QueuePair::new(&domain, &options), ErrorKind::InvalidInput, &[name]);
        }
        let options = DatagramOptions::new().queue_pair(plain().retry_count(3));
        assert_fails(
            DatagramPair::new(&domain, &options),
            ErrorKind::InvalidInput,
            &["retry_count"],
        );

        let pair = DatagramPair::new(&domain, &DatagramOptions::new()).unwrap();
        let request = Request::send(filled(&domain, b"x")).with_fence();
        let request = request.to(&pair.address_handle(&pair.address()).unwrap());
        assert_fails(pair.execute(request).await, ErrorKind::InvalidInput, &["fence"]);
    });
}

#[test]
fn by_hand_a_partition_that_the_port_lacks_is_refused() {
    run(async {
        let domain = ProtectionDomain::new(&device()).unwrap();
        let (absent, words) = (Path::new().p_key(0xfabc), &["partition 0xfabc"]);
        let refused = DatagramPair::new(&domain, &DatagramOptions::new().p_key(0xfabc));
        assert_fails(refused, ErrorKind::InvalidInput, words);

        let pair = DatagramPair::new(&domain, &DatagramOptions::new().p_key(0xffff)).unwrap();
        let handle = |path| pair.address_handle(&pair.address().with_path(path));
        assert_fails(handle(absent), ErrorKind::InvalidInput, words);
        handle(Path::new().p_key(0x7fff)).unwrap();

        let pair = QueuePair::new(&domain, &QueuePairOptions::new()).unwrap();
        let peer = pair.endpoint().unwrap().with_path(absent);
        assert_fails(pair.connect(&peer), ErrorKind::InvalidInput, words);
    });
}

#[test]
fn a_connection_takes_its_retry_options_and_the_smaller_read_depth() {
    run(async {
        let listener = listener(&options().read_depth(1).receive_depth(1)).await;
        let options = options().retry_count(5).rnr_retry_count(1);
        let client = Connection::connect_with(listener.local_addr(), &options).await.unwrap();
        let server = listener.accept().await.unwrap();
        let memory = server.domain().expose(pattern(0, 5000), Access::READ).unwrap();
        let read = |_| Request::read(client.domain().allocate(5000).unwrap(), memory.remote());
        client.queue_pair().execute((0..8).map(read).collect::<Vec<_>>()).await.unwrap();

        let send = |_| Request::send(filled(client.domain(), b"unread"));
        let flood = client.queue_pair().execute((0..2).map(send).collect::<Vec<_>>()).await;
        assert_fails(flood, ErrorKind::QueuePairFailed, &["rnr_retry_count"]);
    });
}

#[test]
fn a_connection_starts_from_the_local_address_that_it_is_given() {
    run(async {
        let listener = listener(&options()).await;
        let connect = async |local: IpAddr| {
            Connection::connect_with(listener.local_addr(), &options().local_address(local)).await
        };
        // All of 127/8 is the host's, and the kernel would never choose this one.
        let local = if host().is_loopback() { [127, 0, 0, 9].into() } else { host() };
        let client = connect(local).await.unwrap();
        let server = listener.accept().await.unwrap();
        assert_eq!((client.local_addr().ip(), server.peer_addr().ip()), (local, local));
        client.send_slice(b"from there").await.unwrap();
        assert_eq!(*message(&server).await, *b"from there");

        let foreign = IpAddr::from([203, 0, 113, 77]);
        assert_fails(connect(foreign).await, ErrorKind::AddressUnavailable, &["203.0.113.77"]);
        assert_fails(connect("::1".parse().unwrap()).await, ErrorKind::InvalidInput, &["IPv6"]);
        let elsewhere = Listener::bind_with((host(), 0), &options().local_address(foreign)).await;
        assert_fails(elsewhere, ErrorKind::InvalidInput, &["local_address"]);
    });
}
