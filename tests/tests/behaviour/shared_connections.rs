//! Connections that share a receive queue and their buffers.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use futures::{FutureExt, SinkExt};
use rdma_async::{
    ByteStream, CompletionQueue, CompletionQueueOptions, Connection, ConnectionOptions, ErrorKind,
    Listener, Provider, RequestListener, StreamListener,
};
use rdma_tests::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// A client with the usual options, and its server.
async fn connect(listener: &Listener) -> (Connection, Connection) {
    let client = Connection::connect_with(listener.local_addr(), &options()).await.unwrap();
    (client, listener.accept().await.unwrap())
}

async fn round_trip(client: &Connection, seed: usize) {
    let bytes = pattern(seed, seed * 997 % 8192);
    client.send_slice(&bytes).await.unwrap();
    assert!(*message(client).await == *bytes, "message {seed}");
}

#[test]
fn each_message_reaches_its_own_connection_through_a_few_receives() {
    on_both_runtimes(async || {
        let listener = listener(&options().shared_receives(2)).await;
        let mut clients = Vec::new();
        for _ in 0..8 {
            let (client, server) = connect(&listener).await;
            tokio::spawn(echo(server));
            clients.push(client);
        }
        let rounds = scaled(100);
        let ask = async |(index, client): (usize, &Connection)| {
            for round in 0..rounds {
                round_trip(client, index * rounds + round).await;
            }
            client.close().await.unwrap();
        };
        join_all(clients.iter().enumerate().map(ask)).await;
    });
}

#[test]
fn connections_that_take_turns_use_the_same_few_buffers() {
    run(async {
        let (listener, shared) = (
            RequestListener::bind_with((host(), 0), &options()).await.unwrap(),
            options().shared_receives(2),
        );
        let (mut ends, mut addresses) = (Vec::new(), HashSet::new());
        for _ in 0..20 {
            let accept = async { listener.next().await?.accept(&shared.clone()).await };
            let plain = options();
            let connect = Connection::connect_with(listener.local_addr(), &plain);
            let (client, server) = tokio::try_join!(connect, accept).unwrap();
            client.send_slice(b"hello").await.unwrap();
            addresses.insert(message(&server).await.as_ptr());
            addresses.insert(server.buffer().await.unwrap().as_ptr());
            assert_eq!((server.counters().receives(), server.counters().received_bytes()), (1, 5));
            ends.push((client, server));
        }
        assert!(addresses.len() <= 4, "{} buffers", addresses.len());
    });
}

#[test]
fn every_message_comes_before_the_end_to_one_of_several_receivers() {
    on_both_runtimes(async || {
        let listener = listener(&options().shared_receives(8)).await;
        for count in 0..scaled(100).max(3) {
            let (client, server) = connect(&listener).await;
            let (server, count) = (Arc::new(server), count % 12);
            let receivers = [server.clone(), server.clone(), server].map(|server| {
                tokio::spawn(async move {
                    let mut received = 0;
                    while server.recv().await.unwrap().is_some() {
                        received += 1;
                    }
                    received
                })
            });
            let (mut sender, _) = client.into_split();
            for _ in 0..count {
                sender.feed_slice(b"message").await.unwrap();
            }
            sender.close().await.unwrap();
            drop(sender);
            let received: usize = join_all(receivers).await.into_iter().flatten().sum();
            assert_eq!(received, count);
        }
    });
}

/// The server stops taking one client's messages after it has received `held` of them.
async fn flood_beside_another_client(held: usize) {
    const FLOOD: usize = 100;
    const LIMIT: usize = 12;
    const DEPTH: usize = 4;
    let listener = listener(&options().shared_receives(DEPTH).max_held_buffers(4)).await;
    let ((flooder, flooded), (client, server)) =
        (connect(&listener).await, connect(&listener).await);
    tokio::spawn(echo(server));
    let (mut sender, _receiver) = flooder.into_split();
    // These are taken before the flood starts. A peer that has been paused stays so until half of
    // the inbox has been taken, so taking them during the flood could leave the inbox short of full.
    let mut kept = Vec::new();
    for number in 0..held {
        sender.send_slice(&[number as u8]).await.unwrap();
        kept.push(message(&flooded).await);
    }
    let flood = tokio::spawn(async move {
        for number in held..FLOOD {
            sender.send_slice(&[number as u8]).await?;
        }
        sender.close().await
    });
    let arrived = || flooded.counters().receives() as usize;
    while arrived() <= held + LIMIT {
        round_trip(&client, 1).await;
    }
    for seed in 0..scaled(200) {
        round_trip(&client, seed).await;
    }
    assert!(arrived() <= held + LIMIT + 2 * DEPTH, "{} messages", arrived());

    let can_pause = device().provider() == Provider::Soft;
    let expected = if can_pause { FLOOD } else { flooded.closed().map(|_| arrived()).await };
    drop(kept);
    for number in held..expected {
        assert_eq!(*message(&flooded).await, [number as u8]);
    }
    if !can_pause {
        assert_fails(flooded.recv().await, ErrorKind::ResourcesExhausted, &["`max_held_buffers`"]);
    }
    assert_eq!(flood.await.unwrap().is_ok(), can_pause);
    client.close().await.unwrap();
}

#[test]
fn a_client_whose_messages_nobody_receives_starves_no_other() {
    on_both_runtimes(async || flood_beside_another_client(0).await);
}

#[test]
fn a_client_whose_messages_are_all_kept_starves_no_other() {
    on_both_runtimes(async || flood_beside_another_client(12).await);
}

#[test]
fn a_connection_holds_only_its_share_of_the_buffers_and_then_stalls() {
    run(async {
        let shared = options().shared_receives(4).receive_depth(1).max_held_buffers(2);
        let listener = listener(&shared.stall_timeout(Some(Duration::from_secs(1)))).await;
        let ((client, server), (_other, its_server)) =
            (connect(&listener).await, connect(&listener).await);
        let outgoing = [server.buffer().await.unwrap(), server.buffer().await.unwrap()];
        assert!(server.buffer().now_or_never().is_none());
        its_server.buffer().await.unwrap();
        drop(outgoing);
        server.buffer().await.unwrap();

        let mut kept = Vec::new();
        for _ in 0..3 {
            client.send_slice(b"kept").await.unwrap();
            kept.push(message(&server).await);
        }
        client.send_slice(b"last").await.unwrap();
        assert_eq!(*message(&server).await, *b"last");
        assert_eq!(server.counters().stalls(), 1, "the message came only when the stall had ended");
        assert_fails(server.recv().await, ErrorKind::TimedOut, &["`max_held_buffers`"]);
    });
}

#[test]
fn a_message_that_is_too_long_ends_only_its_own_connection() {
    run(async {
        let listener = listener(&options().shared_receives(1).max_message_size(100)).await;
        let ((client, server), (other, its_server)) =
            (connect(&listener).await, connect(&listener).await);
        assert!(client.send_slice(&[0; 101]).await.is_err());
        drop(client);
        assert!(!matches!(server.recv().await, Ok(Some(_))));
        other.send_slice(b"short").await.unwrap();
        assert_eq!(*message(&its_server).await, *b"short");
    });
}

#[test]
fn connections_outlive_their_listener_and_fill_further_completion_queues() {
    run(async {
        // Four of these fill the first completion queue.
        let listener = listener(&options().shared_receives(2).send_depth(1000)).await;
        let mut ends = Vec::new();
        for _ in 0..6 {
            ends.push(connect(&listener).await);
        }
        drop(listener);
        for (seed, (client, server)) in ends.into_iter().enumerate() {
            tokio::spawn(echo(server));
            round_trip(&client, seed).await;
            client.close().await.unwrap();
        }
    });
}

#[test]
fn a_chosen_completion_queue_is_used_until_it_is_full() {
    run(async {
        let sizes = CompletionQueueOptions::new().capacity(4 + 2 * 16);
        let queue = CompletionQueue::new(&device(), &sizes).unwrap();
        let shared = options().shared_receives(4).completion_queue(&queue);
        let listener = listener(&options()).await;
        let connect = || Connection::connect_with(listener.local_addr(), &shared);
        let _clients = [connect().await.unwrap(), connect().await.unwrap()];
        assert_fails(connect().await, ErrorKind::ResourcesExhausted, &["completion queue"]);
    });
}

#[test]
fn a_depth_of_zero_is_refused() {
    run(async {
        let refused = Listener::bind_with((host(), 0), &options().shared_receives(0)).await;
        assert_fails(refused, ErrorKind::InvalidInput, &["shared_receives"]);
    });
}

#[test]
fn a_receiver_hears_that_the_runtime_has_gone_and_the_options_serve_the_next() {
    let shared = options().shared_receives(4);
    for _ in 0..2 {
        let first = runtime();
        let (client, server) = first.block_on(connections(&shared));
        first
            .block_on(async { tokio::join!(client.send_slice(b"one"), message(&server)).0 })
            .unwrap();
        drop(first);
        assert_fails(run(server.recv()), ErrorKind::Shutdown, &[]);
    }
}

#[test]
fn a_stream_on_shared_receives_delivers_what_it_wrote_when_its_program_ends() {
    let (usual, bytes) = (ConnectionOptions::for_streams().device(device()), pattern(0, 700_000));
    let (server, client) = (runtime(), runtime());
    let shared = usual.clone().shared_receives(8);
    let listener = server.block_on(StreamListener::bind_with((host(), 0), &shared)).unwrap();
    let (address, written) = (listener.local_addr(), bytes.clone());
    let writer = std::thread::spawn(move || {
        server.block_on(async { listener.accept().await?.write_all(&written).await }).unwrap();
    });
    client.block_on(async {
        let (mut stream, mut read) =
            (ByteStream::connect_with(address, &usual).await.unwrap(), vec![]);
        tokio::time::sleep(Duration::from_millis(100)).await;
        stream.read_to_end(&mut read).await.unwrap();
        assert!(read == bytes);
    });
    writer.join().unwrap();
}
