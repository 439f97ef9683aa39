//! Dropping or forgetting a future loses nothing.

use std::pin::pin;

use futures::poll;
use rdma_async::{BufferPool, Connection, ErrorKind, QueuePairOptions, Wait};
use rdma_tests::*;

#[test]
fn recv_loses_a_million_selects_and_no_message() {
    run(async {
        let (client, server) = connections(&options()).await;
        let (stop, mut stopped) = tokio::sync::oneshot::channel::<()>();
        let sender = std::thread::spawn(move || {
            runtime().block_on(async {
                let mut sent = 0_u64;
                while stopped.try_recv().is_err() {
                    client.send_slice(&sent.to_be_bytes()).await.unwrap();
                    sent += 1;
                    std::thread::sleep(std::time::Duration::from_micros(50));
                }
                client.close().await.unwrap();
                sent
            })
        });
        let (mut lost, mut received) = (0, 0_u64);
        let mut count = |message: &[u8]| {
            assert_eq!(message, received.to_be_bytes());
            received += 1;
        };
        while lost < scaled(1_000_000) {
            tokio::select! {
                biased;
                message = server.recv() => count(&message.unwrap().unwrap()),
                () = std::future::ready(()) => lost += 1,
            }
            tokio::task::coop::consume_budget().await;
        }
        stop.send(()).unwrap();
        while let Some(message) = server.recv().await.unwrap() {
            count(&message);
        }
        let sent = tokio::task::spawn_blocking(|| sender.join().unwrap()).await.unwrap();
        assert!(sent > 0);
        assert_eq!(received, sent);
    });
}

#[test]
fn a_dropped_send_goes_out_whole_or_not_at_all_and_its_buffer_returns() {
    run(async {
        let (left, right) = queue_pairs(&QueuePairOptions::new().send_depth(1), Wait::Sleep);
        let pool = BufferPool::new(left.domain(), 100_000, 3).unwrap();
        let numbered = |number| {
            let mut buffer = pool.try_take().unwrap();
            buffer.copy_from(&pattern(number, 100_000)).unwrap();
            buffer
        };
        // With no receive posted, the first cannot finish, and the second finds the queue full.
        drop(left.send(numbered(0)));
        {
            let (posted, waiting) = (pin!(left.send(numbered(1))), pin!(left.send(numbered(2))));
            assert!(poll!(posted).is_pending() && poll!(waiting).is_pending());
        }
        let held = [pool.try_take().unwrap(), pool.try_take().unwrap()];
        assert_fails(pool.try_take(), ErrorKind::WouldBlock, &[]);

        for _ in 0..2 {
            right.post_recv(right.domain().allocate(100_000).unwrap()).unwrap();
        }
        drop((pool.take().await.unwrap(), held));
        left.send(numbered(3)).await.unwrap();
        for number in [1, 3] {
            assert!(
                *right.recv().await.unwrap().into_buffer().unwrap() == *pattern(number, 100_000)
            );
        }
    });
}

#[test]
fn a_forgotten_future_keeps_its_buffer_from_everyone_else() {
    run(async {
        let (left, right) = queue_pairs(&QueuePairOptions::new(), Wait::Sleep);
        let pool = BufferPool::new(left.domain(), 9, 1).unwrap();
        let mut buffer = pool.try_take().unwrap();
        buffer.copy_from(b"forgotten").unwrap();
        let mut send = Box::pin(left.send(buffer));
        assert!(poll!(&mut send).is_pending());
        std::mem::forget(send);
        assert_fails(pool.try_take(), ErrorKind::WouldBlock, &[]);
        drop(pool);

        right.post_recv(right.domain().allocate(9).unwrap()).unwrap();
        assert_eq!(*right.recv().await.unwrap().into_buffer().unwrap(), *b"forgotten");
        left.flush().await.unwrap();
    });
}

#[test]
fn close_delivers_cancelled_sends() {
    run(async {
        let (client, server) = connections(&options().receive_depth(1)).await;
        for number in 0..20 {
            let _ = poll!(pin!(tokio::task::coop::unconstrained(client.send_slice(&[number]))));
        }
        let receiving = async {
            for number in 0..20 {
                assert_eq!(*message(&server).await, [number]);
            }
            assert!(server.recv().await.unwrap().is_none());
        };
        tokio::join!(client.close(), receiving).0.unwrap();
    });
}

#[test]
fn a_dropped_accept_loses_no_connection() {
    run(async {
        let (listener, options) = (listener(&options()).await, options());
        for number in 0..5 {
            let mut connect = pin!(Connection::connect_with(listener.local_addr(), &options));
            let mut client = None;
            let server = loop {
                tokio::select! {
                    biased;
                    server = listener.accept() => break server.unwrap(),
                    connected = &mut connect, if client.is_none() => client = Some(connected.unwrap()),
                    () = tokio::task::yield_now() => {}
                }
            };
            client.unwrap().send_slice(&[number]).await.unwrap();
            assert_eq!(*message(&server).await, [number]);
        }
    });
}
