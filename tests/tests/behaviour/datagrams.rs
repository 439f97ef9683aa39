//! Unreliable datagrams.

use rdma_async::{
    Capabilities, DatagramAddress, DatagramOptions, DatagramPair, ErrorKind, ProtectionDomain,
    QueuePairOptions, Request,
};
use rdma_tests::{assert_fails, device, filled, on_both_runtimes, pattern, run};

fn pair_with(options: &DatagramOptions, receives: usize) -> DatagramPair {
    let domain = ProtectionDomain::new(&device()).unwrap();
    let pair = DatagramPair::new(&domain, options).unwrap();
    (0..receives)
        .for_each(|_| pair.post_recv(domain.allocate(pair.mtu().bytes()).unwrap()).unwrap());
    pair
}

fn pair(receives: usize) -> DatagramPair {
    pair_with(&DatagramOptions::new(), receives)
}

async fn send(from: &DatagramPair, to: DatagramAddress, bytes: &[u8]) {
    let handle = from.address_handle(&to).unwrap();
    from.send_to(filled(from.domain(), bytes), &handle).await.unwrap();
}

#[test]
fn a_server_replies_to_each_sender_and_nobody_sees_a_header() {
    on_both_runtimes(async || {
        let server = pair(4);
        let address = server.address().to_string().parse().unwrap();
        for len in [1, 39, 41, server.mtu().bytes()] {
            let (client, bytes) = (pair(1), pattern(len, len));
            send(&client, address, &bytes).await;
            let request = server.recv().await.unwrap();
            assert_eq!((request.payload(), request.immediate()), (&bytes[..], None));
            assert_eq!(request.sender().number(), client.address().number());
            let handle = server.address_handle(&request.sender()).unwrap();
            server.send_to(request.into_buffer(), &handle).await.unwrap();
            assert_eq!(client.recv().await.unwrap().payload(), bytes);
        }
    });
}

#[test]
fn a_batch_keeps_its_handles_alive_and_carries_immediate_data() {
    run(async {
        let (sender, receivers) = (pair(0), [pair(8), pair(8)]);
        let request = |number: usize| {
            let handle = sender.address_handle(&receivers[number % 2].address()).unwrap();
            let payload = filled(sender.domain(), &pattern(number, 100));
            Request::send(payload).with_immediate(0x0102_0300 + number as u32).to(&handle)
        };
        sender.execute((0..16).map(request).collect::<Vec<_>>()).await.unwrap();
        for number in 0..16 {
            let datagram = receivers[number % 2].recv().await.unwrap();
            assert_eq!(datagram.payload(), pattern(number, 100));
            assert_eq!(datagram.immediate(), Some(0x0102_0300 + number as u32));
        }
    });
}

#[test]
fn a_wrong_key_or_number_is_dropped_and_both_ends_go_on() {
    run(async {
        let (sender, receiver) = (pair(0), pair_with(&DatagramOptions::new().q_key(7), 1));
        let gone = pair(0).address();
        send(&sender, receiver.address().with_q_key(8), b"wrong key").await;
        send(&sender, gone, b"nobody").await;
        send(&sender, receiver.address(), b"right").await;
        assert_eq!(receiver.recv().await.unwrap().payload(), b"right");
    });
}

#[test]
fn mistakes_are_named_and_cost_neither_the_buffer_nor_the_queue_pair() {
    run(async {
        let sizes = QueuePairOptions::new().receive_depth(1);
        let (own, other) = (pair_with(&DatagramOptions::new().queue_pair(sizes), 1), pair(0));
        let (domain, mtu) = (own.domain(), own.mtu().bytes());
        let handle = own.address_handle(&own.address()).unwrap();
        let long = own.send_to(domain.allocate(mtu + 1).unwrap(), &handle).await.unwrap_err();
        assert_eq!(long.kind(), ErrorKind::MessageTooLarge);
        assert_eq!(long.into_inner().unwrap().len(), mtu + 1);

        let invalid = ErrorKind::InvalidInput;
        assert_fails(
            own.execute(Request::send(filled(domain, b"x"))).await,
            invalid,
            &["destination"],
        );
        let foreign = other.address_handle(&own.address()).unwrap();
        assert_fails(
            own.send_to(filled(domain, b"x"), &foreign).await,
            invalid,
            &["protection domain"],
        );
        assert_fails(own.post_recv(domain.allocate(mtu - 1).unwrap()), invalid, &["MTU"]);
        assert_fails(
            own.post_recv(domain.allocate(mtu).unwrap()),
            ErrorKind::WouldBlock,
            &["full"],
        );

        send(&own, own.address(), b"still here").await;
        assert_eq!(own.recv().await.unwrap().payload(), b"still here");
    });
}

#[test]
fn a_number_is_chosen_where_the_device_allows_it() {
    run(async {
        let domain = ProtectionDomain::new(&device()).unwrap();
        let chosen = DatagramPair::new(&domain, &DatagramOptions::new().number(77));
        match device().capabilities().contains(Capabilities::CHOSEN_NUMBERS) {
            true => assert_eq!(chosen.unwrap().address().number(), 77),
            false => {
                assert_fails(chosen, ErrorKind::Unsupported, &[device().name(), "CHOSEN_NUMBERS"])
            }
        }
    });
}
