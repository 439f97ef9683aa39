//! Dropped calls, and deadlines.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::FutureExt;
use rdma_async::{LocalMemory, RemoteRegion};
use rdma_rpc::{Body, CallLimits, Code, ErrorKind, Incoming, Request, Status};
use rdma_tests::calls::*;
use rdma_tests::*;
use tokio::time::Instant;
use tower::service_fn;

use crate::fixture::*;

#[test]
fn dropping_a_call_drops_its_handler_and_no_other() {
    on_both_runtimes(async || {
        let server = Server::new().await;
        let client = server.client();
        let [dropped, kept] = [(); 2].map(|()| tokio::spawn(client.call(HANG, vec![0; 50_000])));
        until(|| server.metrics.in_flight() == 2).await;
        dropped.abort();
        until(|| server.metrics.cancelled() == 1).await;
        client.call(ECHO, ()).await.unwrap();
        assert_eq!((server.metrics.in_flight(), kept.is_finished()), (1, false));
        kept.abort();
        for metrics in [client.metrics(), server.metrics.clone()] {
            until_idle(&metrics).await;
            assert_eq!((metrics.cancelled(), metrics.connections()), (2, 1));
        }
    });
}

#[test]
fn a_handler_sees_the_deadline() {
    run(async {
        let server = Server::of(service_fn(async |request: Request| {
            assert_eq!(request.peer_addr().unwrap().ip(), host());
            let left = request.deadline().map(|it| (it - Instant::now()).as_secs().div_ceil(600));
            Ok::<_, Status>(format!("{left:?}"))
        }))
        .await;
        let call = || server.client().call(0, ());
        assert_eq!(call().timeout(Duration::from_secs(3600)).await.unwrap(), "Some(6)");
        assert_eq!(call().await.unwrap(), "None");
        call().timeout(Duration::MAX).await.unwrap();
    });
}

#[test]
fn a_deadline_tells_a_call_that_was_sent_from_one_that_waited() {
    run(async {
        let server = Server::with_limits(CallLimits::new().max_calls(1)).await;
        let client = server.client();
        client.call(ECHO, ()).await.unwrap();
        let call = |timeout| client.call(HANG, ()).timeout(timeout);
        assert!(
            !failure(call(Duration::ZERO).await, ErrorKind::TimedOut, "deadline").may_have_run()
        );
        let (sent, waited) =
            tokio::join!(call(Duration::from_secs(2)), call(Duration::from_millis(5)));
        assert!(failure(sent, ErrorKind::TimedOut, "deadline").may_have_run());
        assert!(!failure(waited, ErrorKind::TimedOut, "deadline").may_have_run());
        client.call(ECHO, ()).await.unwrap();
        assert_eq!((client.metrics().timed_out(), server.metrics.calls()), (3, 3));
    });
}

#[test]
fn a_server_keeps_the_deadline_of_a_client_that_does_not_cancel() {
    run(async {
        let server = Server::new().await;
        let client = wire::connect(server.address).await;
        let fields = [&HANG.to_be_bytes()[..], &5000_u64.to_be_bytes()].concat();
        client.send_slice(&wire::frame(wire::CALL, 0, 9, &fields)).await.unwrap();
        let (kind, id, fields) = wire::frames(&client).await.remove(0);
        assert_eq!((kind, id), (wire::STATUS, 9));
        assert_eq!(fields[..4], Code::DEADLINE_EXCEEDED.get().to_be_bytes());
        assert_eq!(server.metrics.timed_out(), 1);
    });
}

#[test]
fn a_large_call_can_be_dropped_at_any_moment() {
    run(async {
        let server = Server::with_limits(CallLimits::new().max_calls(2)).await;
        let (client, body) = (server.client(), rdma_rpc::Bytes::from(pattern(1, 1_300_000)));
        client.call(ECHO, ()).await.unwrap();
        // Each round drops its call later than the one before, until a call finishes.
        for turns in std::iter::successors(Some(0), |turns| Some(turns + 1 + turns / 8)) {
            let mut call = Box::pin(client.call(ECHO, body.clone()));
            for _ in 0..turns {
                if let Some(reply) = (&mut call).now_or_never() {
                    assert!(reply.unwrap() == body);
                    until_idle(&server.metrics).await;
                    until_idle(&client.metrics()).await;
                    return assert_eq!(client.metrics().connections(), 1);
                }
                tokio::task::yield_now().await;
            }
            drop(call);
            assert_eq!(client.call(ECHO, "other").await.unwrap(), "other");
        }
    });
}

#[test]
fn memory_that_a_cancelled_reply_was_read_into_settles() {
    run(async {
        let server = Server::new().await;
        let (client, target) = (server.client(), domain().register(vec![0; 4 << 20]).unwrap());
        let reply = client.call(ECHO, vec![1; 4 << 20]).incoming().await.unwrap();
        assert!(reply.read_into(&target, ..).now_or_never().is_none());
        target.settled().await.unwrap();
        target.with_bytes_mut(.., |bytes| bytes.fill(9)).unwrap();
        until_idle(&server.metrics).await;
        client.call(ECHO, ()).await.unwrap();
        assert!(target.release().await.unwrap() == vec![9; 4 << 20]);
        assert_eq!(client.metrics().connections(), 1);
    });
}

/// Registered memory that says when the library has let go of it.
struct Lent(LocalMemory<Vec<u8>>, Arc<AtomicBool>);

impl Deref for Lent {
    type Target = LocalMemory<Vec<u8>>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.1.store(self.0.with_bytes_mut(.., |bytes| bytes.fill(0)).is_ok(), Ordering::SeqCst);
    }
}

#[test]
fn a_dropped_calls_body_stays_until_the_server_releases_it_and_no_longer() {
    run(async {
        let listener = listener(&options()).await;
        let client = client_with(listener.local_addr(), CallLimits::new());
        let is_back = Arc::<AtomicBool>::default();
        let lent = Lent(domain().register(pattern(1, 20_000)).unwrap(), is_back.clone());
        let call = tokio::spawn(client.call(ECHO, Body::registered(lent, ..).unwrap()));
        let server = wire::accept(&listener).await;
        let (_, id, fields) = wire::frames(&server).await.remove(0);
        call.abort();
        assert_eq!(wire::frames(&server).await, [(wire::CANCEL, id, vec![])]);
        server.send_slice(&wire::frame(wire::STATUS, 0, id, &[0, 0, 0, 1])).await.unwrap();
        pause().await;

        let region = RemoteRegion::from_bytes(&fields[12..]).unwrap();
        let read = || server.queue_pair().read(domain().allocate(20_000).unwrap(), region);
        assert!(*read().await.unwrap() == *pattern(1, 20_000) && !is_back.load(Ordering::SeqCst));
        server.send_slice(&wire::frame(wire::RELEASE, 0, id, &[])).await.unwrap();
        until(|| is_back.load(Ordering::SeqCst)).await;
        assert_fails(read().await, rdma_async::ErrorKind::RemoteAccess, &[]);
    });
}

#[test]
fn a_handler_can_refuse_a_large_body_unread_or_keep_it_for_later() {
    run(async {
        let (keep, mut kept) = tokio::sync::mpsc::unbounded_channel();
        let server = Server::of(service_fn(move |request: Request<Incoming>| {
            if request.method() == 1 {
                keep.send(request.into_body()).unwrap();
            }
            std::future::ready(Ok::<_, Status>(()))
        }))
        .await;
        let client = server.client();
        client.call(0, pattern(0, 30_000)).await.unwrap();
        assert_eq!(client.metrics().bytes_held(), 0);
        client.call(1, pattern(1, 30_000)).await.unwrap();
        client.call(0, pattern(2, 30_000)).await.unwrap();
        assert_eq!(client.metrics().bytes_held(), 30_000);
        assert!(kept.recv().await.unwrap().bytes().await.unwrap() == pattern(1, 30_000));
        until_idle(&client.metrics()).await;
    });
}

#[test]
fn deadlines_can_be_tested_on_a_paused_clock() {
    run(async {
        tokio::time::pause();
        let server = Server::new().await;
        let (client, hour) = (server.client(), Duration::from_secs(3600));
        assert_eq!(client.call(ECHO, vec![0; 50_000]).await.unwrap().len(), 50_000);
        let unread = client.call(ECHO, vec![0; 50_000]).incoming().await.unwrap();
        let start = Instant::now();
        failure(client.call(HANG, ()).timeout(hour).await, ErrorKind::TimedOut, "deadline");
        assert!(start.elapsed() >= hour);
        let (read, ()) = tokio::join!(unread.bytes(), server.drain());
        assert_eq!((read.unwrap().len(), client.metrics().connections()), (50_000, 1));
    });
}
