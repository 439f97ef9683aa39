//! Shared receive queues, and the events of their queue pairs.

use futures::StreamExt;
use rdma_async::{
    CompletionQueue, CompletionQueueOptions, DeviceEvent, DeviceEvents, Error, ErrorKind,
    ProtectionDomain, QueuePair, QueuePairOptions, SharedReceiveQueue,
};
use rdma_tests::{assert_fails, device, filled, on_both_runtimes, pattern, run};

const LEN: usize = 9000;

fn shared(receives: usize) -> SharedReceiveQueue {
    let domain = ProtectionDomain::new(&device()).unwrap();
    let queue = CompletionQueue::new(&device(), &CompletionQueueOptions::new()).unwrap();
    let shared = SharedReceiveQueue::with_queue(&domain, &queue, &QueuePairOptions::new()).unwrap();
    (0..receives).for_each(|_| shared.post_recv(domain.allocate(LEN).unwrap()).unwrap());
    shared
}

/// A client, and the queue pair that serves it.
fn connect(shared: &SharedReceiveQueue) -> (QueuePair, QueuePair) {
    let client = QueuePair::new(shared.domain(), &QueuePairOptions::new()).unwrap();
    let server = shared.queue_pair(&QueuePairOptions::new()).unwrap();
    client.connect(&server.endpoint().unwrap()).unwrap();
    server.connect(&client.endpoint().unwrap()).unwrap();
    (client, server)
}

#[test]
fn two_receives_serve_four_connections_each_in_order() {
    on_both_runtimes(async || {
        let shared = shared(2);
        let pairs = [(); 4].map(|()| connect(&shared));
        let send = async |(which, (client, _)): (usize, &(QueuePair, QueuePair))| {
            for step in 0..10 {
                client
                    .send(filled(client.domain(), &pattern(which * 10 + step, LEN)))
                    .await
                    .unwrap();
            }
        };
        let receive = async {
            let mut steps = [0; 4];
            for _ in 0..40 {
                let completion = shared.recv().await.unwrap();
                let number = completion.queue_pair_number().unwrap();
                let which = pairs.iter().position(|(_, server)| server.number() == number).unwrap();
                let buffer = completion.into_buffer().unwrap();
                assert!(*buffer == pattern(which * 10 + steps[which], LEN));
                steps[which] += 1;
                shared.post_recv(buffer).unwrap();
            }
        };
        tokio::join!(futures::future::join_all(pairs.iter().enumerate().map(send)), receive);
    });
}

#[test]
fn the_receives_outlive_a_queue_pair_and_its_messages_outlive_it_too() {
    run(async {
        let shared = shared(2);
        for greeting in [b"first", b"other"] {
            let (client, server) = connect(&shared);
            let own = server.post_recv(shared.domain().allocate(8).unwrap());
            assert_fails(own, ErrorKind::InvalidInput, &["shared receive queue"]);
            client.send(filled(client.domain(), greeting)).await.unwrap();
            drop(server);
            assert_eq!(*shared.recv().await.unwrap().into_buffer().unwrap(), *greeting);
        }
        assert!(shared.error().is_none());
    });
}

#[test]
fn every_subscriber_hears_that_a_queue_pair_failed() {
    on_both_runtimes(async || {
        let shared = shared(1);
        let ((_client, server), (other, _its_server)) = (connect(&shared), connect(&shared));
        let expected = DeviceEvent::QueuePairFailed(server.number());
        // Other tests' queue pairs fail meanwhile.
        let hear = |mut events: DeviceEvents| async move {
            while events.next().await.unwrap() != expected {}
        };
        let subscribers =
            [(); 2].map(|()| tokio::spawn(hear(DeviceEvents::new(&device()).unwrap())));
        tokio::task::yield_now().await;
        server.fail(Error::new(ErrorKind::Other, "on purpose"));
        for subscriber in subscribers {
            subscriber.await.unwrap();
        }
        other.send(filled(other.domain(), b"unharmed")).await.unwrap();
        assert_eq!(*shared.recv().await.unwrap().into_buffer().unwrap(), *b"unharmed");
    });
}
