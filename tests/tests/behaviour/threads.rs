//! Connections that came through one listener, and live on different threads and runtimes.

use std::sync::Barrier;

use rdma_async::{Access, Connection, ConnectionOptions, Request, RequestListener, Wait};
use rdma_tests::*;

/// Runs `server` and `client` for each of `count` connections. Every end has a thread of its own.
fn on_own_threads(
    count: usize,
    options: &ConnectionOptions,
    server: impl AsyncFn(Connection) + Sync,
    client: impl AsyncFn(Connection) + Sync,
) {
    let (accepting, server, client) = (runtime(), &server, &client);
    let listener = accepting.block_on(RequestListener::bind_with((host(), 0), options)).unwrap();
    let address = listener.local_addr();
    std::thread::scope(|scope| {
        for _ in 0..count {
            let connect = async move || Connection::connect_with(address, options).await.unwrap();
            scope.spawn(move || run(async { client(connect().await).await }));
            let request = accepting.block_on(listener.next()).unwrap();
            scope
                .spawn(move || run(async { server(request.accept(options).await.unwrap()).await }));
        }
    });
}

/// On the embedded provider, a disconnect arrives on another socket than the messages before it.
#[test]
fn messages_stay_in_order_and_outlive_the_disconnect() {
    const BATCH: usize = 8;
    let count = scaled(100) * BATCH;
    let bytes = |number: usize| pattern(number, number * 997 % 8000);
    let server = async |server: Connection| {
        for number in 0..count {
            assert!(*message(&server).await == *bytes(number), "message {number}");
        }
        assert!(server.recv().await.unwrap().is_none());
    };
    let client = async |client: Connection| {
        for first in (0..count).step_by(BATCH) {
            let request = |number| Request::send(filled(client.domain(), &bytes(number)));
            let batch = Vec::from_iter((first..first + BATCH).map(request));
            client.queue_pair().execute(batch).await.unwrap();
        }
        client.close().await.unwrap();
    };
    for wait in [Wait::Sleep, Wait::default()] {
        on_own_threads(3, &options().wait(wait).receive_depth(2 * BATCH), server, client);
    }
}

/// A thread that spins on a port must not keep the blocked one's packets from being served.
#[test]
fn a_blocked_thread_is_written_to_while_another_spins_on_its_port() {
    let written = Barrier::new(2);
    let spinner_may_stop = tokio::sync::Notify::new();
    let server = async |server: Connection| {
        if *message(&server).await == *b"spin" {
            assert!(server.recv().await.unwrap().is_none());
            return;
        }
        let buffer = server.domain().allocate(100_000).unwrap();
        let memory = server.domain().expose(buffer, Access::WRITE).unwrap();
        server.send_slice(&memory.remote().to_bytes()).await.unwrap();
        written.wait();
        assert!(*memory.revoke().unwrap() == *pattern(9, 100_000));
    };
    let roles = std::sync::Mutex::new(vec![&b"block"[..], b"spin"]);
    let client = async |client: Connection| {
        let role = roles.lock().unwrap().pop().unwrap();
        client.send_slice(role).await.unwrap();
        if role == b"spin" {
            spinner_may_stop.notified().await;
            return client.close().await.unwrap();
        }
        let remote = region(&client).await;
        for seed in 0..10 {
            let bytes = filled(client.domain(), &pattern(seed, 100_000));
            client.queue_pair().write(bytes, remote).await.unwrap();
        }
        written.wait();
        spinner_may_stop.notify_one();
    };
    on_own_threads(2, &options().wait(Wait::Spin), server, client);
}
