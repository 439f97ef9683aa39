//! Waiting, waking and fairness.

use std::pin::pin;
use std::sync::Arc;
use std::sync::mpsc::channel;

use rdma_async::{
    Access, CompletionQueue, CompletionQueueOptions, Connection, Endpoint, ProtectionDomain,
    QueuePair, QueuePairOptions, Wait,
};
use rdma_tests::*;

/// Neither runtime has a timer, and each thread sleeps between any two completions.
#[test]
fn sleeping_at_once_loses_no_wake_up() {
    let end = |serves: bool,
               tell: std::sync::mpsc::Sender<Endpoint>,
               hear: std::sync::mpsc::Receiver<Endpoint>| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
        runtime.block_on(async {
            let domain = ProtectionDomain::new(&device()).unwrap();
            let queue = CompletionQueue::new(
                &device(),
                &CompletionQueueOptions::new().capacity(128).wait(Wait::Sleep),
            )
            .unwrap();
            let pair = QueuePair::with_queue(&domain, &queue, &QueuePairOptions::new()).unwrap();
            tell.send(pair.endpoint().unwrap()).unwrap();
            pair.connect(&hear.recv().unwrap()).unwrap();
            let mut outgoing = domain.allocate(8).unwrap();
            pair.post_recv(domain.allocate(8).unwrap()).unwrap();
            for turn in 0..2 * scaled(20_000) {
                if (turn % 2 == 0) == serves {
                    outgoing.copy_from(&turn.to_be_bytes()).unwrap();
                    outgoing = pair.send(outgoing).await.unwrap();
                } else {
                    let incoming = pair.recv().await.unwrap().into_buffer().unwrap();
                    assert_eq!(*incoming, turn.to_be_bytes());
                    pair.post_recv(incoming).unwrap();
                }
            }
            pair
        })
    };
    let ((to_far, from_near), (to_near, from_far)) = (channel(), channel());
    run(async {
        let near = tokio::task::spawn_blocking(move || end(true, to_far, from_far));
        let far = tokio::task::spawn_blocking(move || end(false, to_near, from_near));
        tokio::try_join!(near, far).unwrap();
    });
}

#[test]
fn every_policy_serves_several_tasks_on_both_runtimes() {
    for wait in [Wait::Sleep, Wait::default(), Wait::Spin] {
        on_both_runtimes(async || {
            let mut clients = tokio::task::JoinSet::new();
            for _ in 0..4 {
                let (client, server) = connections(&options().wait(wait).keep_alive(None)).await;
                clients.spawn(echo(server));
                clients.spawn(async move {
                    for number in 0..scaled(1000) {
                        client.send_slice(&number.to_be_bytes()).await.unwrap();
                        assert_eq!(*message(&client).await, number.to_be_bytes());
                    }
                    client.close().await.unwrap();
                });
            }
            clients.join_all().await;
        });
    }
}

#[test]
fn several_receivers_share_the_messages() {
    on_both_runtimes(async || {
        let (client, server) = connections(&options().wait(Wait::Sleep).keep_alive(None)).await;
        let (server, count) = (Arc::new(server), scaled(5000) as u32);
        let receivers = (0..4).map(|_| server.clone()).map(async |server| {
            let mut numbers = Vec::new();
            while let Some(message) = server.recv().await.unwrap() {
                numbers.push(u32::from_be_bytes((*message).try_into().unwrap()));
            }
            numbers
        });
        let receivers: tokio::task::JoinSet<_> = receivers.collect();
        for number in 0..count {
            client.send_slice(&number.to_be_bytes()).await.unwrap();
        }
        client.close().await.unwrap();
        let mut numbers = receivers.join_all().await.concat();
        numbers.sort_unstable();
        assert!(numbers.into_iter().eq(0..count));
    });
}

#[test]
fn a_read_is_served_while_the_targets_runtime_is_blocked() {
    let ((tell_address, address), (tell_blocked, blocked)) = (channel(), channel());
    let (release, released) = channel::<()>();
    let target = std::thread::spawn(move || {
        run(async {
            let listener = listener(&options()).await;
            tell_address.send(listener.local_addr()).unwrap();
            let server = listener.accept().await.unwrap();
            let buffer = filled(server.domain(), &pattern(9, 200_000));
            let memory = server.domain().expose(buffer, Access::READ).unwrap();
            tell_blocked.send(memory.remote()).unwrap();
            released.recv().unwrap_err();
        });
    });
    run(async {
        let client = Connection::connect_with(address.recv().unwrap(), &options()).await.unwrap();
        let buffer = client.domain().allocate(200_000).unwrap();
        let copy = client.queue_pair().read(buffer, blocked.recv().unwrap()).await.unwrap();
        assert!(*copy == *pattern(9, 200_000));
    });
    drop(release);
    target.join().unwrap();
}

#[test]
fn held_messages_stall_only_their_own_connection() {
    run(async {
        let options = options().receive_depth(2).max_held_buffers(3);
        let ((client, server), (other, other_server)) =
            (connections(&options).await, connections(&options).await);
        let mut held = Vec::new();
        for number in 0..5 {
            client.send_slice(&[number]).await.unwrap();
            held.push(message(&server).await);
        }
        let mut exchange = pin!(async { tokio::join!(client.send_slice(&[5]), message(&server)) });
        for _ in 0..20 {
            assert!(futures::poll!(&mut exchange).is_pending());
            other.send_slice(b"unaffected").await.unwrap();
            message(&other_server).await;
        }
        held.pop();
        assert_eq!(*exchange.await.1, [5]);
        assert!(held.iter().map(|message| message[0]).eq(0..4));
    });
}

#[test]
fn one_event_delivers_many_polls_worth_of_completions() {
    const COUNT: usize = 2000;
    run(async {
        let options = QueuePairOptions::new().send_depth(COUNT).receive_depth(COUNT);
        let (left, right) = queue_pairs(&options, Wait::Sleep);
        let pool = rdma_async::BufferPool::new(left.domain(), 8, 2 * COUNT).unwrap();
        (0..COUNT).for_each(|_| right.post_recv(pool.try_take().unwrap()).unwrap());
        // The only waiter's completion comes after all the receives', which nobody waits for.
        let send = |_| rdma_async::Request::send(pool.try_take().unwrap());
        left.execute(Vec::from_iter((0..COUNT).map(send))).await.unwrap();
        for _ in 0..COUNT {
            right.recv().await.unwrap();
        }
    });
}
