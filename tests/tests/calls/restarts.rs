//! Connecting, draining, and servers that die.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use futures::future::try_join_all;
use rdma_async::RequestListener;
use rdma_rpc::{CallLimits, Client, ErrorKind};
use rdma_tests::calls::*;
use rdma_tests::*;
use tokio::time::Instant;
use tower::service_fn;

use crate::fixture::*;

/// An address at which a server can be stopped and started again. It is below the range from which
/// other tests get free ports, and each test has its own `number`.
fn fixed_address(number: u16) -> SocketAddr {
    (host(), 10_000 + (std::process::id() % 4000) as u16 * 4 + number).into()
}

#[test]
fn a_client_connects_at_its_first_call_and_leaves_when_it_is_dropped() {
    // A client can be made before there is a runtime.
    drop(Client::new("nowhere:1").call(ECHO, ()));
    run(async {
        let server = Server::new().await;
        let client = server.client();
        let call = client.clone().call(ECHO, ());
        pause().await;
        assert_eq!(server.metrics.connections(), 0);
        drop(client);
        call.await.unwrap();
        until(|| server.metrics.open_connections() == 0).await;
        assert_eq!(server.metrics.connections(), 1);
    });
}

#[test]
fn a_malformed_address_fails_the_call_with_the_cause() {
    run(async {
        let error =
            failure(Client::new("no port").call(ECHO, ()).await, ErrorKind::Connect, "no port");
        assert_eq!(error.transport().unwrap().kind(), rdma_async::ErrorKind::InvalidInput);
        assert!(!error.may_have_run());
    });
}

#[test]
fn attempts_to_connect_back_off() {
    run(async {
        let listener = RequestListener::bind_with((host(), 0), &options()).await.unwrap();
        let client = client_with(listener.local_addr(), CallLimits::new());
        let start = Instant::now();
        for _ in 0..7 {
            let (call, _) =
                tokio::join!(client.call(ECHO, ()), async { drop(listener.next().await) });
            assert!(!failure(call, ErrorKind::Connect, "not sent").may_have_run());
        }
        // Six pauses double from 10 ms, and each is at least half as long as that.
        assert!(start.elapsed() >= Duration::from_millis(315));
    });
}

#[test]
fn a_rolling_restart_fails_no_call() {
    on_both_runtimes(async || {
        let mut servers =
            vec![Process::start(fixed_address(0)).await, Process::start(fixed_address(1)).await];
        let options = client_options().max_backoff(Duration::from_millis(50));
        let options = options.restart_timeout(Duration::from_secs(120));
        let connect =
            |server: &Process| Client::with_options(server.address, options.clone()).unwrap();
        let clients = Vec::from_iter(servers.iter().flat_map(|it| [connect(it), connect(it)]));
        let (is_over, next_seed) = (Arc::<AtomicBool>::default(), Arc::<AtomicUsize>::default());
        let callers = Vec::from_iter(clients.iter().cycle().take(12).map(|client| {
            let (client, is_over, next_seed) = (client.clone(), is_over.clone(), next_seed.clone());
            tokio::spawn(async move {
                while !is_over.load(Ordering::SeqCst) {
                    let seed = next_seed.fetch_add(1, Ordering::SeqCst);
                    let (len, reply_len) = ([20, 20, 30_000][seed % 3], [9, 30_000][seed % 2]);
                    let request =
                        checked_request(seed as u32, len, reply_len, seed as u32 % 5 * 500);
                    assert!(
                        client.call(CHECK, request).await.unwrap() == pattern(seed + 1, reply_len)
                    );
                }
            })
        }));
        let all_have_connected = async |count| {
            let has_failed = || callers.iter().any(|caller| caller.is_finished());
            until(|| has_failed() || clients.iter().all(|it| it.metrics().connections() >= count))
                .await;
        };
        for round in 1..=2 {
            all_have_connected(round).await;
            for _ in 0..servers.len() {
                let old = servers.remove(0);
                let address = old.address;
                old.drain().await;
                servers.push(Process::start(address).await);
            }
        }
        all_have_connected(3).await;
        is_over.store(true, Ordering::SeqCst);
        try_join_all(callers).await.unwrap();
        assert!(clients.iter().all(|client| client.metrics().connections() == 3));
    });
}

#[test]
fn a_draining_server_answers_what_was_sent_and_gets_nothing_new() {
    run(async {
        let server = Server::new().await;
        let options = client_options().restart_timeout(Duration::from_millis(200));
        let client = Client::with_options(server.address, options).unwrap();
        let unread = client.call(ECHO, pattern(1, 50_000)).incoming().await.unwrap();
        let (metrics, draining) = (server.metrics.clone(), tokio::spawn(server.drain()));
        // Calls succeed until the client has heard, and then wait for a successor in vain.
        let error = loop {
            if let Err(error) = client.call(ECHO, ()).await {
                break error;
            }
        };
        assert_eq!((error.kind(), error.may_have_run()), (ErrorKind::Connect, false));
        assert!(!draining.is_finished());
        assert!(unread.bytes().await.unwrap() == pattern(1, 50_000));
        draining.await.unwrap();
        assert_eq!(metrics.calls(), client.metrics().succeeded());
    });
}

#[test]
fn draining_ends_at_its_timeout() {
    run(async {
        let server =
            Server::with(service_fn(handle), |it| it.drain_timeout(Duration::from_millis(50)))
                .await;
        let (call, metrics) =
            (tokio::spawn(server.client().call(HANG, ())), server.metrics.clone());
        until(|| metrics.in_flight() == 1).await;
        server.drain().await;
        assert!(failure(call.await.unwrap(), ErrorKind::ConnectionLost, "").may_have_run());
        until_idle(&metrics).await;
    });
}

#[test]
fn a_killed_server_fails_the_calls_that_it_had_and_none_is_repeated() {
    run(async {
        let server = Process::start(fixed_address(2)).await;
        let options = client_options().limits(CallLimits::new().max_calls(3));
        let options =
            options.connection(rdma_tests::options().keep_alive(Some(Duration::from_millis(100))));
        let client = Client::with_options(server.address, options).unwrap();
        client.call(ECHO, ()).await.unwrap();
        let sent = [0, 100_000].map(|len| tokio::spawn(client.call(HANG, vec![0; len])));
        let unread = client.call(ECHO, vec![0; 100_000]).incoming().await.unwrap();
        until(|| client.metrics().bytes_held() == 0).await;
        // The unread reply has the last id, so this call has to wait.
        let waiting = tokio::spawn(client.call(ECHO, ()));
        pause().await;
        drop(server);
        for call in sent {
            assert!(failure(call.await.unwrap(), ErrorKind::ConnectionLost, "").may_have_run());
        }
        assert!(failure(unread.bytes().await, ErrorKind::ConnectionLost, "").may_have_run());
        assert!(!failure(waiting.await.unwrap(), ErrorKind::Connect, "").may_have_run());

        let listener =
            rdma_rpc::Listener::bind_with(fixed_address(2), &rdma_tests::options()).await.unwrap();
        let successor =
            Server::start(fixed_address(2), rdma_rpc::serve(listener, service_fn(handle)));
        client.call(ECHO, ()).await.unwrap();
        assert_eq!(successor.metrics.calls(), 1);
        until_idle(&client.metrics()).await;
    });
}

#[test]
fn a_large_call_that_was_never_sent_goes_on_the_next_connection() {
    run(async {
        let listener = listener(&options()).await;
        let limits = CallLimits::new().max_body_size(20_000).max_bytes(20_000);
        let client = client_with(listener.local_addr(), limits);
        let [first, second] =
            [1, 2].map(|method| tokio::spawn(client.call(method, vec![0; 20_000])));
        for method in [1_u32, 2] {
            let server = listener.accept().await.unwrap();
            message(&server).await;
            server.send_slice(&wire::hello(true)).await.unwrap();
            let frames = wire::frames(&server).await;
            assert_eq!((frames.len(), &frames[0].2[..4]), (1, &method.to_be_bytes()[..]));
        }
        for call in [first, second] {
            assert!(failure(call.await.unwrap(), ErrorKind::ConnectionLost, "").may_have_run());
        }
    });
}

#[test]
fn a_client_outlives_the_runtime_that_it_connected_on() {
    run(async {
        let server = Server::new().await;
        let (client, (stop, stopped)) = (server.client(), tokio::sync::oneshot::channel::<()>());
        let first_call = client.call(HANG, ());
        let thread = std::thread::spawn(|| {
            runtime().block_on(futures::future::select(Box::pin(first_call), stopped));
        });
        until(|| server.metrics.in_flight() == 1).await;
        let second_call = tokio::spawn(client.call(HANG, ()));
        until(|| server.metrics.in_flight() == 2).await;
        drop(stop);
        failure(second_call.await.unwrap(), ErrorKind::ConnectionLost, "shut down");
        until(|| thread.is_finished()).await;
        client.call(ECHO, ()).await.unwrap();
    });
}
