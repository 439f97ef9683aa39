//! A connection as a `Sink` and a `Stream`.

use futures::{FutureExt, SinkExt, StreamExt, TryStreamExt};
use rdma_async::{Access, ConnectionOptions, Error, ErrorKind, RecvHalf, Request, SendHalf};
use rdma_tests::*;

type Halves = (SendHalf, RecvHalf);

async fn halves(options: &ConnectionOptions) -> (Halves, Halves) {
    let (client, server) = connections(options).await;
    (client.into_split(), server.into_split())
}

fn bytes(number: usize) -> Vec<u8> {
    pattern(number, number * 37 % 5000)
}

async fn expect_in_order(receiver: &mut RecvHalf, count: usize) {
    for number in 0..count {
        assert!(*receiver.recv().await.unwrap().unwrap() == *bytes(number), "message {number}");
    }
}

#[test]
fn an_echo_keeps_the_order_however_small_the_queues_and_pools() {
    let tight = options().send_depth(1).receive_depth(1).max_held_buffers(1);
    let few_buffers = options().max_held_buffers(3);
    for options in [options(), tight, few_buffers.clone(), few_buffers.shared_receives(4)] {
        on_both_runtimes(async || {
            let ((mut sender, mut receiver), (replies, requests)) = halves(&options).await;
            let (server, count) = (tokio::spawn(requests.forward(replies)), scaled(400));
            let client = tokio::spawn(async move {
                for number in 0..count {
                    match number % 100 {
                        0..20 => sender.send_slice(&bytes(number)).await.unwrap(),
                        _ => sender.feed_slice(&bytes(number)).await.unwrap(),
                    }
                }
                sender.close().await.unwrap();
            });
            expect_in_order(&mut receiver, count).await;
            client.await.unwrap();
            receiver.connection().close().await.unwrap();
            server.await.unwrap().unwrap();
            assert!(receiver.next().await.is_none());
        });
    }
}

#[test]
fn sending_does_not_wait_for_the_peer_but_closing_does() {
    run(async {
        let ((mut sender, _receiver), (_sender, mut receiver)) = halves(&options()).await;
        for number in 0..60 {
            sender.send_slice(&bytes(number)).await.unwrap();
        }
        assert!(sender.close().now_or_never().is_none());
        tokio::join!(sender.close(), expect_in_order(&mut receiver, 60)).0.unwrap();
        assert_eq!(sender.connection().counters().operations(), 60);
        assert_fails(sender.send_slice(b"late").await, ErrorKind::Disconnected, &["closed"]);
        sender.close().await.unwrap();
    });
}

#[test]
fn under_load_eight_messages_or_more_share_a_doorbell() {
    for options in [options(), options().shared_receives(64)] {
        run(async {
            let ((mut sender, _receiver), (_sender, mut receiver)) = halves(&options).await;
            let sending = async {
                for number in 0..256 {
                    sender.feed_slice(&bytes(number)).await.unwrap();
                }
                sender.close().await.unwrap();
            };
            tokio::join!(sending, expect_in_order(&mut receiver, 256));
            let counters = sender.connection().counters();
            assert_eq!(counters.operations(), 256);
            assert!((1..=256 / 8).contains(&counters.doorbells()), "{counters:?}");
        });
    }
}

#[test]
fn dropped_halves_deliver_what_they_were_given_and_then_disconnect() {
    on_both_runtimes(async || {
        let ((mut sender, receiver), (_sender, mut far)) = halves(&options()).await;
        for number in 0..70 {
            sender.feed_slice(&bytes(number)).await.unwrap();
        }
        drop((sender, receiver));
        expect_in_order(&mut far, 70).await;
        assert!(far.next().await.is_none());
    });
}

#[test]
fn writes_and_immediate_data_stay_in_order_with_messages() {
    run(async {
        let ((mut sender, _receiver), (_sender, mut receiver)) = halves(&options()).await;
        let memory = receiver.connection().domain().expose(vec![0; 4], Access::WRITE).unwrap();
        let domain = sender.connection().domain().clone();
        let read = Request::read(filled(&domain, b"none"), memory.remote());
        assert_fails(sender.start_request(read), ErrorKind::InvalidInput, &["`pipeline`"]);
        sender.start_request(Request::write(filled(&domain, b"data"), memory.remote())).unwrap();
        sender.start_request(Request::send(filled(&domain, b"done")).with_immediate(7)).unwrap();
        sender.flush().await.unwrap();
        let received = std::future::poll_fn(|cx| receiver.poll_recv_completion(cx)).await;
        assert_eq!(received.unwrap().unwrap().immediate(), Some(7));
        assert_eq!(memory.revoke().unwrap(), b"data");
    });
}

#[test]
fn a_message_that_is_too_long_is_refused_and_the_half_goes_on() {
    run(async {
        let ((mut sender, _receiver), (_sender, mut receiver)) = halves(&options()).await;
        let domain = sender.connection().domain().clone();
        let (long, kind) = (|| domain.allocate(8193).unwrap(), ErrorKind::MessageTooLarge);
        assert_fails(sender.send(long()).await, kind, &["`max_message_size`"]);
        assert_fails(sender.send_slice(&long()).await, kind, &[]);
        assert_fails(sender.start_request(Request::send(long())), kind, &[]);
        sender.send_slice(&bytes(0)).await.unwrap();
        expect_in_order(&mut receiver, 1).await;
    });
}

#[test]
fn messages_that_are_never_delivered_fail_the_close() {
    run(async {
        let (client, server) = connections(&options()).await;
        let (mut sender, _receiver) = client.into_split();
        for number in 0..20 {
            sender.send_slice(&bytes(number)).await.unwrap();
        }
        drop(server);
        assert!(sender.close().await.is_err());
        assert!(sender.close().await.is_err());
    });
}

#[test]
fn the_stream_yields_what_had_arrived_then_the_error_and_then_ends() {
    run(async {
        let (client, server) = connections(&options()).await;
        client.send_slice(b"last").await.unwrap();
        server.queue_pair().fail(Error::new(ErrorKind::PeerLost, "gone"));
        let (mut sender, mut receiver) = server.into_split();
        assert_eq!(*receiver.try_next().await.unwrap().unwrap(), *b"last");
        assert_fails(receiver.try_next().await, ErrorKind::PeerLost, &["gone"]);
        assert!(receiver.next().await.is_none());
        assert_fails(sender.send_slice(b"reply").await, ErrorKind::PeerLost, &["gone"]);
    });
}

#[test]
fn receives_are_posted_again_by_halves_and_all_before_waiting() {
    run(async {
        let (client, server) = connections(&options().receive_depth(16)).await;
        for number in 0..14 {
            client.send_slice(&bytes(number)).await.unwrap();
        }
        let (_sender, mut receiver) = server.into_split();
        let mut unposted = Vec::new();
        for _ in 0..14 {
            receiver.recv().await.unwrap();
            unposted.push(receiver.connection().queue_pair().receive_room());
        }
        assert_eq!(unposted, [1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 0]);
    });
}

#[test]
fn halves_can_be_shared_and_moved_between_threads() {
    fn check(half: impl Send + Sync + Unpin + std::fmt::Debug + 'static) -> String {
        std::thread::spawn(move || format!("{half:?}")).join().unwrap()
    }
    run(async {
        let ((sender, receiver), _far) = halves(&options()).await;
        assert!(check(sender).starts_with("SendHalf") && check(receiver).starts_with("RecvHalf"));
    });
}
