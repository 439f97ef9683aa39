//! Ordered pipelines and sinks, on queue pairs that are connected by hand.

use std::pin::pin;

use futures::{FutureExt, SinkExt, TryStreamExt};
use rdma_async::{
    Access, BufferPool, Error, ErrorKind, ProtectionDomain, QueuePair, QueuePairOptions,
    RemoteRegion, Request, RequestKind, Status, Wait,
};
use rdma_tests::*;

fn pairs(send_depth: usize) -> (QueuePair, QueuePair) {
    queue_pairs(&QueuePairOptions::new().send_depth(send_depth), Wait::default())
}

fn numbered(pool: &BufferPool, number: usize) -> Request {
    let mut buffer = pool.try_take().unwrap();
    buffer.copy_from(&number.to_be_bytes()).unwrap();
    Request::send(buffer)
}

/// Receives `count` messages from `numbered`, which must come in order.
async fn receive_in_order(pair: &QueuePair, count: usize) {
    let pool = BufferPool::new(pair.domain(), 8, 64).unwrap();
    for number in 0..count {
        pair.post_recv_all(std::iter::from_fn(|| pool.try_take().ok())).unwrap();
        assert_eq!(*pair.recv().await.unwrap().into_buffer().unwrap(), number.to_be_bytes());
    }
}

#[test]
fn a_pipeline_sends_and_yields_in_order_while_others_crowd_the_send_queue() {
    on_both_runtimes(async || {
        for send_depth in [1, 3, 16, 64] {
            let ((left, right), count) = (pairs(send_depth), scaled(500));
            let crowd = [(); 3].map(|()| {
                let pair = left.clone();
                tokio::spawn(async move { while pair.execute(Request::probe()).await.is_ok() {} })
            });
            let pool = BufferPool::new(left.domain(), 8, send_depth).unwrap();
            let sending = async {
                let (mut pipeline, mut pushed) = (left.pipeline(), 0);
                let mut random = fastrand::Rng::with_seed(send_depth as u64);
                for number in 0..count {
                    let least = usize::from(pipeline.is_empty());
                    for _ in 0..random.usize(least..=pipeline.room().min(count - pushed)) {
                        pipeline.push(numbered(&pool, pushed)).unwrap();
                        pushed += 1;
                    }
                    // A wait that is cancelled at once loses nothing.
                    let result = match pipeline.next().now_or_never() {
                        Some(result) => result,
                        None => pipeline.next().await,
                    };
                    let buffer = result.unwrap().unwrap().into_buffer().unwrap();
                    assert_eq!(*buffer, number.to_be_bytes());
                }
                assert!(pipeline.next().await.is_none());
            };
            tokio::join!(sending, receive_in_order(&right, count));
            crowd.iter().for_each(|task| task.abort());
        }
    });
}

#[test]
fn a_pipeline_that_waits_for_a_full_send_queue_still_posts_chains() {
    run(async {
        let (left, right) = pairs(8);
        let pool = BufferPool::new(left.domain(), 8, 16).unwrap();
        let eight = |first| Vec::from_iter((first..first + 8).map(|it| numbered(&pool, it)));
        let (mut earlier, mut pipeline) = (pin!(left.execute(eight(0))), left.pipeline());
        assert!((&mut earlier).now_or_never().is_none());
        pipeline.push(eight(8)).unwrap();
        assert!(pipeline.next().now_or_never().is_none());
        // This waits behind the pipeline's first chain, and so ahead of its second.
        let mut later = pin!(left.execute(Vec::from_iter((0..8).map(|_| Request::probe()))));
        assert!((&mut later).now_or_never().is_none());
        tokio::join!(earlier, receive_in_order(&right, 8)).0.unwrap();
        pipeline.post();
        assert_eq!(pipeline.unposted(), 4);
    });
}

#[test]
fn a_pipeline_that_waits_for_room_keeps_its_place_when_more_is_pushed_and_posted() {
    run(async {
        let (left, right) = pairs(2);
        let pool = BufferPool::new(left.domain(), 8, 6).unwrap();
        let two = |first| left.execute(vec![numbered(&pool, first), numbered(&pool, first + 1)]);
        let (mut earlier, mut pipeline, mut later) = (pin!(two(0)), left.pipeline(), pin!(two(3)));
        assert!((&mut earlier).now_or_never().is_none());
        pipeline.push(numbered(&pool, 2)).unwrap();
        assert!(pipeline.next().now_or_never().is_none());
        assert!((&mut later).now_or_never().is_none());
        pipeline.push(numbered(&pool, 5)).unwrap();
        pipeline.post();
        assert_eq!(pipeline.unposted(), 2);
        let sending = async { tokio::try_join!(earlier, later, pipeline.try_collect::<Vec<_>>()) };
        tokio::join!(sending, receive_in_order(&right, 6)).0.unwrap();
    });
}

#[test]
fn a_pipeline_carries_every_kind_of_operation() {
    run(async {
        let (left, right) = pairs(64);
        let (domain, access) = (left.domain(), Access::READ | Access::WRITE | Access::ATOMIC);
        let memory = right.domain().expose(domain.allocate(8).unwrap(), access).unwrap();
        let (word, remote) = (|| domain.allocate(8).unwrap(), memory.remote());
        right.post_recv(word()).unwrap();
        let mut pipeline = left.pipeline();
        pipeline.push(Request::write(filled(domain, &5_u64.to_ne_bytes()), remote)).unwrap();
        let atomics = vec![
            Request::fetch_add(word(), remote, 2),
            Request::compare_swap(word(), remote, 7, 9),
        ];
        pipeline.push(atomics).unwrap();
        pipeline.push(Request::read(word(), remote).with_fence()).unwrap();
        pipeline.push(Request::send(word()).with_immediate(4)).unwrap();
        assert_eq!((pipeline.len(), pipeline.room()), (5, 59));

        let results: Vec<_> = pipeline.try_collect().await.unwrap();
        let fetched = Vec::from_iter(results.iter().map(|result| result.fetched()));
        assert_eq!(fetched, [None, Some(5), Some(7), None, None]);
        assert_eq!(*results[3].requests()[0].buffers()[0], 9_u64.to_ne_bytes());
        assert_eq!(results[4].requests()[0].kind(), RequestKind::Send);
        assert_eq!(right.recv().await.unwrap().immediate(), Some(4));
        assert_eq!((left.counters().operations(), left.counters().doorbells()), (5, 1));
    });
}

#[test]
fn a_pipeline_refuses_what_it_cannot_post_and_goes_on() {
    run(async {
        let (left, right) = pairs(2);
        let memory = right.domain().expose(vec![0; 8], Access::WRITE).unwrap();
        let write = |domain: &ProtectionDomain| {
            Request::write(domain.allocate(8).unwrap(), memory.remote())
        };
        let (mut pipeline, own) = (left.pipeline(), || write(left.domain()));
        let foreign = write(&ProtectionDomain::new(&device()).unwrap());
        assert_fails(pipeline.push(foreign), ErrorKind::InvalidInput, &["protection domain"]);
        let too_many = pipeline.push(vec![own(), own(), own()]);
        assert_fails(too_many, ErrorKind::InvalidInput, &["`send_depth`"]);
        pipeline.push(vec![own(), own()]).unwrap();
        let full = pipeline.push(own()).unwrap_err();
        assert_eq!(full.kind(), ErrorKind::WouldBlock);
        pipeline.next().await.unwrap().unwrap();
        pipeline.push(full.into_inner().unwrap()).unwrap();
        assert_eq!(pipeline.try_collect::<Vec<_>>().await.unwrap().len(), 2);
    });
}

#[test]
fn a_failure_in_a_pipeline_is_reported_for_that_request_and_those_after_it() {
    run(async {
        let (left, right) = pairs(64);
        let memory = right.domain().expose(vec![0; 1], Access::WRITE).unwrap();
        let good = memory.remote();
        let bad = RemoteRegion::new(good.address(), 1, !good.key());
        let mut pipeline = left.pipeline();
        let write = |number| {
            Request::write(filled(left.domain(), &[number]), if number == 3 { bad } else { good })
        };
        // The first chain holds the bad request, and the second has not been posted when that fails.
        pipeline.push(Vec::from_iter((0..8).map(write))).unwrap();
        pipeline.push(Vec::from_iter((8..10).map(write))).unwrap();
        for number in 0..10 {
            let work = match pipeline.next().await.unwrap() {
                Ok(completion) if number < 3 => completion.into_work(),
                Ok(_) => panic!("request {number} succeeded"),
                Err(failure) => {
                    assert_eq!((number >= 3, failure.kind()), (true, ErrorKind::RemoteAccess));
                    let is_culprit = failure.status() == Some(Status::REMOTE_ACCESS_ERROR);
                    assert_eq!(is_culprit, number == 3);
                    failure.into_inner().unwrap()
                }
            };
            assert_eq!(*work.into_buffer().unwrap(), [number]);
        }
        assert!(pipeline.next().await.is_none());
        assert_fails(pipeline.push(write(0)), ErrorKind::RemoteAccess, &[]);
        assert_eq!(memory.revoke().unwrap(), [2]);
    });
}

#[test]
fn a_pipeline_makes_do_with_the_room_that_paused_futures_leave() {
    run(async {
        let (left, right) = pairs(8);
        let pool = BufferPool::new(left.domain(), 8, 10).unwrap();
        let mut paused = [0, 1, 2, 3].map(|number| Box::pin(left.execute(numbered(&pool, number))));
        assert!(paused.iter_mut().all(|send| send.now_or_never().is_none()));
        let mut pipeline = left.pipeline();
        (4..10).for_each(|number| pipeline.push(numbered(&pool, number)).unwrap());
        let (sent, ()) =
            tokio::join!(pipeline.try_collect::<Vec<_>>(), receive_in_order(&right, 10));
        assert_eq!(sent.unwrap().len(), 6);
        assert_eq!((left.counters().operations(), left.counters().bytes()), (10, 80));
    });
}

#[test]
fn a_pipeline_and_a_sink_that_wait_for_room_hear_of_a_failure() {
    run(async {
        let (left, _right) = pairs(1);
        let pool = BufferPool::new(left.domain(), 8, 3).unwrap();
        left.submit(0, numbered(&pool, 0)).await.unwrap();
        let (mut pipeline, mut sink) = (left.pipeline(), left.sink());
        pipeline.push(numbered(&pool, 1)).unwrap();
        let (pair, request) = (left.clone(), numbered(&pool, 2));
        let sending = tokio::spawn(async move { sink.send(request).await });
        tokio::spawn(async move { pair.fail(Error::new(ErrorKind::Other, "given up")) });
        assert_fails(pipeline.next().await.unwrap(), ErrorKind::Other, &["given up"]);
        assert_fails(sending.await.unwrap(), ErrorKind::Other, &["given up"]);
    });
}

#[test]
fn a_dropped_pipeline_sends_what_it_had_posted_and_frees_everything() {
    run(async {
        let (left, right) = pairs(64);
        let pool = BufferPool::new(left.domain(), 8, 5).unwrap();
        let mut pipeline = left.pipeline();
        (0..3).for_each(|number| pipeline.push(numbered(&pool, number)).unwrap());
        pipeline.post();
        (3..5).for_each(|number| pipeline.push(numbered(&pool, number)).unwrap());
        drop(pipeline);
        receive_in_order(&right, 3).await;
        futures::future::try_join_all((0..5).map(|_| pool.take())).await.unwrap();
        assert_eq!((left.counters().operations(), left.counters().send_slots_in_use()), (3, 0));
    });
}

#[test]
fn a_sink_sends_in_order_and_holds_nothing_when_idle() {
    on_both_runtimes(async || {
        for send_depth in [1, 3, 64] {
            let ((left, right), count) = (pairs(send_depth), scaled(1000));
            let pool = BufferPool::new(left.domain(), 8, 128).unwrap();
            let (mut sink, mut random) = (left.sink(), fastrand::Rng::with_seed(1));
            let sending = async {
                for number in 0..count {
                    let mut buffer = pool.take().await.unwrap();
                    buffer.copy_from(&number.to_be_bytes()).unwrap();
                    sink.feed(Request::send(buffer)).await.unwrap();
                    // A flush that is cancelled keeps its place, and loses nothing.
                    if random.u8(..) < 16 {
                        sink.flush().now_or_never().transpose().unwrap();
                    }
                }
                sink.flush().await.unwrap();
            };
            tokio::join!(sending, receive_in_order(&right, count));
            futures::future::try_join_all((0..128).map(|_| pool.take())).await.unwrap();
            let probes = Vec::from_iter((0..send_depth).map(|_| Request::probe()));
            left.execute(probes).await.unwrap();
        }
    });
}

#[test]
fn a_sink_that_is_dropped_while_it_waits_gives_its_place_up() {
    run(async {
        let (left, right) = pairs(1);
        let (pool, mut sink) = (BufferPool::new(left.domain(), 8, 2).unwrap(), left.sink());
        sink.send(numbered(&pool, 0)).await.unwrap();
        assert!(sink.send(numbered(&pool, 9)).now_or_never().is_none());
        let early = sink.start_send_unpin(Request::probe());
        assert_fails(early, ErrorKind::WouldBlock, &["`poll_ready`"]);
        drop(sink);
        let next = left.execute(numbered(&pool, 1));
        tokio::join!(next, receive_in_order(&right, 2)).0.unwrap();
    });
}

#[test]
fn a_chain_of_receives_takes_only_what_has_room_and_refuses_foreign_buffers() {
    run(async {
        let (pair, _peer) = pairs(1);
        let foreign = ProtectionDomain::new(&device()).unwrap().allocate(8).unwrap();
        let mixed = pair.post_recv_all([pair.domain().allocate(8).unwrap(), foreign]);
        assert_fails(mixed, ErrorKind::InvalidInput, &["protection domain"]);
        let pool = BufferPool::new(pair.domain(), 8, 100).unwrap();
        let mut buffers = Vec::from_iter((0..100).map(|_| pool.try_take().unwrap())).into_iter();
        pair.post_recv_all(&mut buffers).unwrap();
        assert_eq!((pair.receive_room(), buffers.len()), (0, 100 - 63));
    });
}
