//! Limits of size and number, and ends whose options differ.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use rdma_rpc::{CallLimits, Client, Code, ErrorKind, Request, Status, serve};
use rdma_tests::calls::*;
use rdma_tests::*;
use tokio::sync::Semaphore;
use tower::service_fn;

use crate::fixture::*;

#[test]
fn a_body_past_either_ends_limit_is_refused_and_the_connection_goes_on() {
    let (tight, loose) = (CallLimits::new().max_body_size(10_000), CallLimits::new());
    run(async {
        for (near, far) in [(&tight, &loose), (&loose, &tight)] {
            let server = Server::with_limits(far.clone()).await;
            let client = client_with(server.address, near.clone());
            let refused = client.call(ECHO, vec![0; 10_001]).await;
            assert!(
                !failure(refused, ErrorKind::TooLarge, "`max_body_size` of 10000").may_have_run()
            );
            let refused = client.call(CHECK, checked_request(1, 0, 10_001, 0)).await;
            let error = failure(refused, ErrorKind::Status, "a reply of 10001 bytes");
            assert_eq!(
                (error.code(), error.may_have_run()),
                (Some(Code::RESOURCE_EXHAUSTED), true)
            );
            assert_eq!(client.call(ECHO, vec![0; 10_000]).await.unwrap().len(), 10_000);
            assert_eq!((server.metrics.calls(), server.metrics.connections()), (2, 1));
        }
    });
}

#[test]
fn ends_with_different_options_work_together() {
    let least = options().max_message_size(64).receive_depth(1).send_depth(1).max_held_buffers(1);
    let shared = options().shared_receives(4);
    let most = options().max_message_size(64 << 10).receive_depth(64);
    run(async {
        for (near, far) in [(&least, &most), (&most, &least), (&least, &least), (&most, &shared)] {
            let listener = listener(far).await;
            let server = Server::start(listener.local_addr(), serve(listener, service_fn(handle)));
            let options = client_options().connection(near.clone());
            let client = Client::with_options(server.address, options).unwrap();
            let echo = async |len| {
                assert!(client.call(ECHO, pattern(len, len)).await.unwrap() == pattern(len, len))
            };
            join_all((0..60).chain([9000, 300_000]).map(echo)).await;
            failure(client.call(u32::MAX, ()).await, ErrorKind::Status, "no method 4294967295");
        }
    });
}

/// Counts the handlers that have started, and lets one finish for each permit.
#[derive(Clone)]
struct Gate(Arc<(AtomicUsize, Semaphore)>);

impl Gate {
    fn new() -> Self {
        Self(Arc::new((0.into(), Semaphore::new(0))))
    }

    fn service(&self) -> impl TestService<rdma_rpc::Bytes> + use<> {
        let gate = self.0.clone();
        service_fn(move |_: Request| {
            let gate = gate.clone();
            async move {
                gate.0.fetch_add(1, Ordering::SeqCst);
                gate.1.acquire().await.unwrap().forget();
                Ok::<_, Status>(())
            }
        })
    }

    /// Makes four calls with `len` bytes on each client. Checks that only `limit` handlers start,
    /// that one more does when one ends, and that all succeed in the end.
    async fn admits(&self, limit: usize, clients: &[Client], len: usize) {
        let four = |client: &Client| [(); 4].map(|()| tokio::spawn(client.call(0, vec![0; len])));
        let calls = Vec::from_iter(clients.iter().flat_map(four));
        let (started, permits) = &*self.0;
        for expected in [limit, limit + 1] {
            until(|| started.load(Ordering::SeqCst) >= expected).await;
            pause().await;
            assert_eq!(started.load(Ordering::SeqCst), expected);
            permits.add_permits(1);
        }
        permits.add_permits(calls.len());
        try_join_all(calls).await.unwrap().into_iter().for_each(|reply| drop(reply.unwrap()));
    }
}

#[test]
fn calls_wait_at_either_ends_count() {
    run(async {
        for (near, far) in [(2, 256), (256, 2)] {
            let (gate, limits) = (Gate::new(), |count| CallLimits::new().max_calls(count));
            let server = Server::with(gate.service(), |it| it.limits(limits(far))).await;
            gate.admits(2, &[client_with(server.address, limits(near))], 0).await;
        }
    });
}

#[test]
fn calls_wait_at_the_count_for_all_clients() {
    run(async {
        let gate = Gate::new();
        let server = Server::with(gate.service(), |it| it.max_total_calls(5)).await;
        gate.admits(5, &[server.client(), server.client()], 0).await;
    });
}

#[test]
fn large_requests_wait_at_the_bytes_for_one_client_and_for_all() {
    let limits = CallLimits::new().max_body_size(20_000).max_bytes(50_000);
    run(async {
        for (clients, admitted) in [(1, 2), (3, 3)] {
            let gate = Gate::new();
            let server = Server::with(gate.service(), |it| {
                it.limits(limits.clone()).max_total_bytes(70_000)
            })
            .await;
            gate.admits(admitted, &Vec::from_iter((0..clients).map(|_| server.client())), 20_000)
                .await;
            until_idle(&server.metrics).await;
        }
    });
}

#[test]
fn unread_replies_hold_back_their_own_client_alone() {
    let limits = CallLimits::new().max_body_size(20_000);
    run(async {
        for (own, total) in [(40_000, 1 << 30), (1 << 30, 40_000)] {
            let limits = limits.clone().max_bytes(own);
            let server =
                Server::with(service_fn(handle), |it| it.limits(limits).max_total_bytes(total))
                    .await;
            let (slow, other) = (server.client(), server.client());
            let get = |client: &Client| client.call(CHECK, checked_request(1, 0, 20_000, 0));
            let unread =
                [get(&slow).incoming().await.unwrap(), get(&slow).incoming().await.unwrap()];
            let waiting = tokio::spawn(get(&slow));
            get(&other).await.unwrap();
            until(|| server.metrics.bytes_held() == 40_000).await;
            pause().await;
            assert!(!waiting.is_finished());
            drop(unread);
            waiting.await.unwrap().unwrap();
        }
    });
}

#[test]
fn a_client_past_the_count_waits_for_another_to_leave() {
    run(async {
        let server = Server::with(service_fn(handle), |it| it.max_clients(1)).await;
        let first = server.client();
        first.call(ECHO, ()).await.unwrap();
        let second = tokio::spawn(server.client().call(ECHO, ()));
        pause().await;
        assert!(!second.is_finished());
        drop(first);
        second.await.unwrap().unwrap();
    });
}

#[test]
fn an_option_out_of_range_is_refused_by_name() {
    let limits = CallLimits::new;
    run(async {
        for (limits, name) in [
            (limits().max_calls(0), "max_calls"),
            (limits().max_calls(65_537), "max_calls"),
            (limits().max_body_size((1 << 30) + 1), "max_body_size"),
            (limits().max_bytes(1 << 20), "max_bytes"),
            (limits().max_bytes(usize::MAX), "max_bytes"),
            (limits().stall_timeout(Duration::ZERO), "stall_timeout"),
        ] {
            let client = Client::with_options("", client_options().limits(limits.clone()));
            failure(client, ErrorKind::InvalidInput, name);
            let served = Server::with_limits(limits).await.task.await.unwrap();
            failure(served, ErrorKind::InvalidInput, name);
        }
        let server = Server::with(service_fn(handle), |it| it.max_total_bytes(1)).await;
        failure(server.task.await.unwrap(), ErrorKind::InvalidInput, "max_total_bytes");

        let server = Server::new().await;
        let tiny = client_options().connection(options().max_message_size(63));
        let refused = Client::with_options(server.address, tiny).unwrap().call(ECHO, ()).await;
        failure(refused, ErrorKind::Connect, "`max_message_size` of 64 or more");
    });
}
