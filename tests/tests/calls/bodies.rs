//! Bodies of every size, and the memory that they move between.

use std::sync::Arc;

use futures::future::join_all;
use rdma_async::{ProtectionDomain, RemoteRegion};
use rdma_rpc::{Body, Bytes, CallLimits, Client, ErrorKind, Incoming, Request};
use rdma_tests::calls::*;
use rdma_tests::*;
use tower::service_fn;

use crate::fixture::*;

#[test]
fn bodies_arrive_intact_at_every_boundary() {
    const READ: usize = 256 << 10;
    on_both_runtimes(async || {
        let server = Server::new().await;
        let client = server.client();
        let sizes = [0, 1, 8171, 8172, 8173, 8192, READ - 1, READ, READ + 1, 5 * READ + 7];
        let echo = async |len| {
            assert!(client.call(ECHO, pattern(len, len)).await.unwrap() == pattern(len, len))
        };
        for len in sizes {
            echo(len).await;
        }
        join_all(sizes.map(echo)).await;
        for metrics in [client.metrics(), server.metrics.clone()] {
            until_idle(&metrics).await;
            assert_eq!((metrics.calls(), metrics.succeeded(), metrics.connections()), (20, 20, 1));
        }
    });
}

#[test]
#[ignore = "needs 4 GiB of memory, and an optimised build to be quick"]
fn a_body_of_a_gibibyte_arrives_intact() {
    run(async {
        let limits = CallLimits::new().max_body_size(1 << 30);
        let server = Server::with_limits(limits.clone()).await;
        let body = Bytes::from(pattern(1, 1 << 30));
        assert!(
            client_with(server.address, limits).call(ECHO, body.clone()).await.unwrap() == body
        );
    });
}

#[test]
fn small_calls_that_wait_share_a_message() {
    run(async {
        let listener = listener(&options()).await;
        let client = client_with(listener.local_addr(), CallLimits::new());
        let _calls = Vec::from_iter((0..30).map(|_| tokio::spawn(client.call(ECHO, vec![7; 100]))));
        let server = wire::accept(&listener).await;
        assert_eq!(wire::frames(&server).await.len(), 30);
    });
}

#[test]
fn a_large_body_is_read_where_it_lies() {
    run(async {
        let listener = listener(&options()).await;
        let client = client_with(listener.local_addr(), CallLimits::new());
        let shared = Arc::<[u8]>::from(pattern(1, 100_000));
        let arena = Arc::new(domain().register(pattern(2, 100_000)).unwrap());
        let in_arena = arena.with_bytes(5.., |bytes| bytes.as_ptr()).unwrap();
        let _first = tokio::spawn(client.call(ECHO, shared.clone()));
        let server = wire::accept(&listener).await;
        let address = async || {
            let (_, _, fields) = wire::frames(&server).await.remove(0);
            RemoteRegion::from_bytes(&fields[12..]).unwrap().address() as usize
        };
        assert_eq!(address().await, shared.as_ptr().addr());
        let _second = tokio::spawn(client.call(ECHO, Body::registered(arena, 5..).unwrap()));
        assert_eq!(address().await, in_arena.addr());
    });
}

#[test]
fn both_ends_choose_the_memory_that_bodies_go_to() {
    const LEN: usize = 600_000;
    run(async {
        let store = Arc::new(domain().register(vec![0; LEN + 9]).unwrap());
        let server = Server::of(service_fn(move |request: Request<Incoming>| {
            let store = store.clone();
            async move {
                let len = request.into_body().read_into(&store, 9..).await?;
                Body::registered(store, 9..9 + len)
            }
        }))
        .await;
        let client = server.client();
        let source = Arc::new(domain().register(pattern(1, LEN)).unwrap());
        for len in [0, 10, LEN] {
            let target = domain().register(vec![7; LEN + 6]).unwrap();
            let body = Body::registered(source.clone(), ..len).unwrap();
            let reply = client.call(0, body).incoming().await.unwrap();
            assert_eq!((reply.len(), reply.read_into(&target, 3..).await.unwrap()), (len, len));
            let expected = [&[7; 3], &pattern(1, LEN)[..len], &vec![7; LEN + 3 - len]].concat();
            assert!(target.release().await.unwrap() == expected);
            // The server read the request before it replied, so the source is free again.
            source.with_bytes_mut(.., |_| ()).unwrap();
        }
    });
}

#[test]
fn a_reply_can_be_read_after_its_client_has_been_dropped() {
    run(async {
        let server = Server::new().await;
        let reply = server.client().call(ECHO, pattern(1, 50_000)).incoming().await.unwrap();
        pause().await;
        assert!(reply.bytes().await.unwrap() == pattern(1, 50_000));
        until(|| server.metrics.open_connections() == 0).await;
    });
}

#[test]
fn a_mistake_with_memory_fails_its_own_call_and_holds_nothing() {
    run(async {
        let server = Server::new().await;
        let client = server.client();
        let register =
            |domain: ProtectionDomain| Arc::new(domain.register(vec![0; 20_000]).unwrap());
        let (own, foreign) =
            (register(domain()), register(ProtectionDomain::new(&device()).unwrap()));
        failure(Body::registered(own.clone(), ..20_001), ErrorKind::Memory, "not within");
        let sent = client.call(ECHO, Body::registered(foreign.clone(), ..).unwrap()).await;
        assert!(!failure(sent, ErrorKind::Memory, "another protection domain").may_have_run());

        let reply = async || client.call(ECHO, vec![1; 20_000]).incoming().await.unwrap();
        failure(reply().await.read_into(&own, 1..).await, ErrorKind::TooLarge, "does not fit");
        failure(
            reply().await.read_into(&foreign, ..).await,
            ErrorKind::Memory,
            "protection domain",
        );
        drop(reply().await);
        until_idle(&server.metrics).await;
        assert_eq!(client.call(ECHO, "fine").await.unwrap(), "fine");
        assert_eq!(client.metrics().connections(), 1);
    });
}

/// Counts the small calls that finish, one after another, while `large` runs.
async fn small_calls_during(client: &Client, large: impl Future<Output = ()>) -> usize {
    let mut count = 0;
    let small = async {
        loop {
            client.call(ECHO, "small").await.unwrap();
            count += 1;
        }
    };
    tokio::select! {
        () = large => count,
        () = small => unreachable!(),
    }
}

#[test]
fn small_calls_go_on_between_the_slices_of_a_large_body() {
    const SLICES: usize = 16;
    run(async {
        let server = Server::of(service_fn(async |request: Request<Incoming>| {
            let is_large = request.method() != ECHO;
            let body = request.into_body().bytes().await?;
            Ok::<_, rdma_rpc::Error>(if is_large { Bytes::new() } else { body })
        }))
        .await;
        let client = server.client();
        client.call(ECHO, ()).await.unwrap();
        let upload = async { drop(client.call(CHECK, vec![0; SLICES << 20]).await.unwrap()) };
        // A call has two messages, and each may wait for a slice.
        let count = small_calls_during(&client, upload).await;
        assert!(count >= SLICES / 2 - 1, "{count} during the request");

        let reply = client.call(ECHO, vec![0; SLICES << 20]).incoming().await.unwrap();
        let count = small_calls_during(&client, async { drop(reply.bytes().await.unwrap()) }).await;
        assert!(count >= SLICES / 2 - 1, "{count} during the reply");
    });
}
