//! What users of `tokio::net` expect: `closed`, streams of connections, and a clock that can pause.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use rdma_async::{
    ByteStream, Connection, ConnectionOptions, ErrorKind, RemoteRegion, StreamListener,
};
use rdma_tests::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep, timeout};

#[test]
fn closed_waits_for_the_disconnect_and_takes_no_message() {
    on_both_runtimes(async || {
        let (client, server) = connections(&options().keep_alive(None)).await;
        let server = Arc::new(server);
        let watchers = [server.clone(), server.clone()]
            .map(|server| tokio::spawn(async move { server.closed().await }));
        client.send_slice(b"last").await.unwrap();
        assert!(server.closed().now_or_never().is_none());
        client.close().await.unwrap();
        client.closed().await.unwrap();
        for watcher in watchers {
            watcher.await.unwrap().unwrap();
        }
        assert_eq!(*message(&server).await, *b"last");
    });
}

#[test]
fn closed_gives_the_error_that_ended_the_connection() {
    run(async {
        let (client, _server) = connections(&options().keep_alive(None)).await;
        let nowhere = RemoteRegion::new(8, 8, 12345);
        let mut write = Box::pin(client.queue_pair().write(filled(client.domain(), b"x"), nowhere));
        let _ = futures::poll!(&mut write);
        assert_fails(client.closed().await, ErrorKind::RemoteAccess, &[]);
    });
}

#[test]
fn accept_and_poll_accept_can_wait_at_once() {
    on_both_runtimes(async || {
        let listener = Arc::new(listener(&options()).await);
        let (address, other) = (listener.local_addr(), listener.clone());
        let accepting = tokio::spawn(async move { other.accept().await });
        let polling = tokio::spawn(poll_fn(move |cx| listener.poll_accept(cx)));
        let mut clients = Vec::new();
        for _ in 0..2 {
            clients.push(Connection::connect_with(address, &options()).await.unwrap());
        }
        let servers = [accepting.await.unwrap().unwrap(), polling.await.unwrap().unwrap()];
        assert_ne!(servers[0].peer_addr(), servers[1].peer_addr());
    });
}

#[test]
fn incoming_yields_connections_and_ends_after_the_listeners_error() {
    let (first, options) = (runtime(), options());
    let mut incoming = first.block_on(async {
        let listener = listener(&options).await;
        let (address, mut incoming) = (listener.local_addr(), listener.incoming());
        for greeting in [b"one", b"two"] {
            let client = Connection::connect_with(address, &options).await.unwrap();
            client.send_slice(greeting).await.unwrap();
            assert_eq!(*message(&incoming.next().await.unwrap().unwrap()).await, *greeting);
        }
        Some(incoming)
    });
    drop(first);
    run(async {
        let mut incoming = incoming.take().unwrap();
        assert_fails(incoming.next().await.unwrap(), ErrorKind::Shutdown, &[]);
        assert!(incoming.next().await.is_none());
    });
}

#[test]
fn connections_work_on_a_paused_clock_and_leave_it_to_the_test() {
    run(async {
        tokio::time::pause();
        let (start, hour) = (Instant::now(), Duration::from_secs(3600));
        let (client, server) = connections(&options()).await;
        tokio::spawn(echo(server));
        client.send_slice(b"before").await.unwrap();
        assert_eq!(*message(&client).await, *b"before");
        assert_eq!(start.elapsed(), Duration::ZERO);

        assert!(timeout(hour, client.recv()).await.is_err());
        assert!(start.elapsed() >= hour);
        client.send_slice(b"after").await.unwrap();
        assert_eq!(*message(&client).await, *b"after");
        client.close().await.unwrap();
    });
}

#[test]
fn pausing_the_clock_of_a_busy_connection_does_not_time_it_out() {
    run(async {
        let limit = Duration::from_secs(600);
        let (client, server) =
            connections(&options().receive_depth(1).stall_timeout(Some(limit))).await;
        client.send_slice(b"one").await.unwrap();
        tokio::task::yield_now().await;
        tokio::time::pause();
        assert!(timeout(10 * limit, client.send_slice(b"two")).await.is_err());
        assert_eq!(*message(&server).await, *b"one");
        assert_eq!(*message(&server).await, *b"two");
    });
}

#[test]
fn a_dropped_stream_delivers_however_far_a_paused_clock_jumps() {
    run(async {
        tokio::time::pause();
        let options = ConnectionOptions::for_streams().device(device());
        let listener = StreamListener::bind_with((host(), 0), &options).await.unwrap();
        let mut client = ByteStream::connect_with(listener.local_addr(), &options).await.unwrap();
        let mut server = listener.incoming().next().await.unwrap().unwrap();
        // This is more than the window, so the dropped end has to wait for the reader.
        let (sent, mut received) = (pattern(1, server.window() + 50_000), Vec::new());
        client.write_all(&sent).await.unwrap();
        drop(client);
        sleep(Duration::from_secs(3600)).await;
        server.read_to_end(&mut received).await.unwrap();
        assert!(received == sent);
    });
}

#[test]
fn a_stream_warns_of_the_small_window_of_a_connections_defaults() {
    let for_streams = ConnectionOptions::for_streams().device(device());
    for (options, window, expected) in
        [(options(), 32, 1), (options().receive_depth(8), 32, 0), (for_streams, 512, 0)]
    {
        let warnings = Warnings::collect();
        run(async {
            let listener = StreamListener::bind_with((host(), 0), &options).await.unwrap();
            assert_eq!(warnings.take_count("for_streams"), expected);
            let client = ByteStream::connect_with(listener.local_addr(), &options).await.unwrap();
            assert_eq!(warnings.take_count("for_streams"), expected);
            assert_eq!(client.window(), window * 1024);
            listener.accept().await.unwrap().abort();
        });
    }
}
