//! Queue pairs connected by hand: batches, scatter/gather, tags, and sharing between tasks.

use futures::StreamExt;
use rdma_async::{
    Access, BufferPool, Endpoint, ErrorKind, ProtectionDomain, QueuePair, QueuePairOptions,
    RemoteRegion, Request, Status, Wait,
};
use rdma_tests::*;
use tokio::task::JoinSet;

fn pairs() -> (QueuePair, QueuePair) {
    queue_pairs(&QueuePairOptions::new(), Wait::default())
}

#[test]
fn endpoints_travel_as_json_and_receives_can_be_posted_first() {
    run(async {
        let domain = ProtectionDomain::new(&device()).unwrap();
        let make = || QueuePair::new(&domain, &QueuePairOptions::new()).unwrap();
        let (left, right) = (make(), make());
        right.post_recv(domain.allocate(8).unwrap()).unwrap();
        assert_fails(left.send(filled(&domain, b"x")).await, ErrorKind::NotConnected, &[]);
        for (pair, peer) in [(&left, &right), (&right, &left)] {
            let json = serde_json::to_string(&peer.endpoint().unwrap()).unwrap();
            pair.connect(&serde_json::from_str::<Endpoint>(&json).unwrap()).unwrap();
        }
        left.send(filled(&domain, b"by hand")).await.unwrap();
        assert_eq!(*right.recv().await.unwrap().into_buffer().unwrap(), *b"by hand");
        assert_fails(left.connect(&right.endpoint().unwrap()), ErrorKind::InvalidInput, &["once"]);
    });
}

#[test]
fn a_message_is_gathered_and_scattered() {
    run(async {
        let (left, right) = queue_pairs(&QueuePairOptions::new().max_segments(3), Wait::default());
        let (domain, bytes) = (left.domain(), pattern(0, 9000));
        right
            .post_recv(
                [10, 5000, 5000]
                    .map(|len| domain.allocate(len).unwrap())
                    .into_iter()
                    .collect::<Vec<_>>(),
            )
            .unwrap();
        let parts = [&bytes[..4100], &[], &bytes[4100..]].map(|part| filled(domain, part));
        left.execute(Request::send(Vec::from(parts))).await.unwrap();
        let received = right.recv().await.unwrap();
        let buffers = received.requests()[0].buffers();
        assert_eq!(buffers.iter().map(|part| part.len()).collect::<Vec<_>>(), [10, 5000, 3990]);
        assert!(buffers.iter().flat_map(|part| part.iter()).eq(&bytes));
    });
}

#[test]
fn an_empty_buffer_reads_as_much_as_it_has_room_for() {
    run(async {
        let (left, right) = pairs();
        let memory = right.domain().expose(pattern(0, 100), Access::READ).unwrap();
        let pool = BufferPool::new(left.domain(), 64, 1).unwrap();
        for (offered, expected) in [(0, 0), (5, 5), (100, 64)] {
            let remote = memory.remote().slice(0, offered).unwrap();
            let buffer = left.read(pool.try_take().unwrap(), remote).await.unwrap();
            assert_eq!(*buffer, pattern(0, 100)[..expected]);
        }
    });
}

#[test]
fn inline_limits_change_nothing_that_a_peer_sees() {
    run(async {
        for max_inline in [0, 64, 1 << 20] {
            let (left, right) =
                queue_pairs(&QueuePairOptions::new().max_inline(max_inline), Wait::Sleep);
            for len in [1, 64, 65] {
                right.post_recv(right.domain().allocate(100).unwrap()).unwrap();
                left.send(filled(left.domain(), &pattern(len, len))).await.unwrap();
                assert_eq!(*right.recv().await.unwrap().into_buffer().unwrap(), *pattern(len, len));
            }
        }
    });
}

#[test]
fn many_tasks_share_a_small_send_queue() {
    on_both_runtimes(async || {
        let (left, _right) = queue_pairs(&QueuePairOptions::new().send_depth(4), Wait::default());
        let domain = left.domain();
        let memory =
            domain.expose(domain.allocate(32 * 8).unwrap(), Access::READ | Access::WRITE).unwrap();
        let (pool, mut tasks) = (BufferPool::new(domain, 8, 64).unwrap(), JoinSet::new());
        for task in 0..32 {
            let (pair, pool, cell) =
                (left.clone(), pool.clone(), memory.remote().slice(task * 8, 8).unwrap());
            tasks.spawn(async move {
                for round in 0..scaled(300) as u64 {
                    let value = (task << 32 | round).to_be_bytes();
                    let [mut out, mut back] = [(); 2].map(|()| pool.try_take().unwrap());
                    out.copy_from(&value).unwrap();
                    back.set_len(8).unwrap();
                    // Every other round is a batch, which takes its two places together.
                    let back = if round % 2 == 0 {
                        pair.write(out, cell).await.unwrap();
                        pair.read(back, cell).await.unwrap()
                    } else {
                        let batch = vec![Request::write(out, cell), Request::read(back, cell)];
                        let mut done =
                            pair.execute(batch).await.unwrap().into_work().into_requests();
                        done.pop().unwrap().into_buffers().into_first().unwrap()
                    };
                    assert_eq!(*back, value);
                }
            });
        }
        tasks.join_all().await;
    });
}

#[test]
fn full_batches_never_overflow_the_send_queue() {
    run(async {
        let (left, _right) = pairs();
        let domain = left.domain();
        let memory = domain.expose(domain.allocate(64).unwrap(), Access::WRITE).unwrap();
        let pool = BufferPool::new(domain, 1, 128).unwrap();
        let batch = || -> Vec<_> {
            let write = |offset: u8| {
                let mut buffer = pool.try_take().unwrap();
                buffer.copy_from(&[offset]).unwrap();
                Request::write(buffer, memory.remote().slice(offset.into(), 1).unwrap())
            };
            (0..64).map(write).collect()
        };
        for _ in 0..20 {
            tokio::try_join!(left.execute(batch()), left.execute(batch())).unwrap();
        }
        assert!(memory.revoke().unwrap().iter().copied().eq(0..64));
    });
}

#[test]
fn a_failed_batch_gives_the_cause_how_far_it_got_and_every_buffer() {
    run(async {
        let (left, _right) = pairs();
        let domain = left.domain();
        let memory = domain.expose(domain.allocate(1).unwrap(), Access::WRITE).unwrap();
        let (good, bad) = (memory.remote(), RemoteRegion::new(8, 1, memory.remote().key()));
        let batch =
            [good, good, bad, good].map(|remote| Request::write(filled(domain, b"x"), remote));
        let later = left.write(filled(domain, b"y"), good);
        let (failure, later) = tokio::join!(left.execute(Vec::from(batch)), later);
        let failure = failure.unwrap_err();
        assert_eq!((failure.status(), failure.completed()), (Some(Status::REMOTE_ACCESS_ERROR), 2));
        assert_eq!(failure.into_inner().unwrap().requests().len(), 4);
        assert_fails(later, ErrorKind::RemoteAccess, &[]);
        assert_eq!(*memory.revoke().unwrap(), *b"x");
    });
}

#[test]
fn tagged_operations_come_out_of_the_stream() {
    on_both_runtimes(async || {
        let (left, right) =
            queue_pairs(&QueuePairOptions::new().send_depth(2).receive_depth(100), Wait::Sleep);
        let (domain, completions) = (left.domain().clone(), left.completion_queue().completions());
        let taking = tokio::spawn(completions.take(200).collect::<Vec<_>>());
        for number in 0..100 {
            right.submit_recv(1000 + number, domain.allocate(1).unwrap()).unwrap();
            left.submit(number, Request::send(filled(&domain, &[number as u8]))).await.unwrap();
        }
        let mut results = taking.await.unwrap();
        results.sort_by_key(|(tag, _)| *tag);
        for ((tag, result), expected) in results.into_iter().zip((0..100).chain(1000..1100)) {
            assert_eq!(tag, expected);
            assert_eq!(*result.unwrap().into_buffer().unwrap(), [(tag % 1000) as u8]);
        }
    });
}

#[test]
fn a_write_after_revocation_fails_and_changes_nothing() {
    run(async {
        let (left, _right) = pairs();
        let memory = left.domain().expose(filled(left.domain(), b"old"), Access::WRITE).unwrap();
        let (remote, buffer) = (memory.remote(), memory.revoke().unwrap());
        let write = left.write(filled(left.domain(), b"new"), remote);
        assert_fails(write.await, ErrorKind::RemoteAccess, &["revoked"]);
        assert_eq!(*buffer, *b"old");
    });
}

#[test]
fn resources_can_be_dropped_in_any_order() {
    run(async {
        for seed in 0..scaled(200) as u64 + 5 {
            let (left, right) = pairs();
            let (domain, queue) = (left.domain().clone(), left.completion_queue().clone());
            let pool = BufferPool::new(&domain, 64, 4).unwrap();
            let memory = domain.expose(domain.allocate(64).unwrap(), Access::WRITE).unwrap();
            right.post_recv(pool.try_take().unwrap()).unwrap();
            left.submit(0, Request::write(filled(&domain, b"x"), memory.remote())).await.unwrap();
            let mut survivor = pool.try_take().unwrap();
            let mut all: Vec<Box<dyn Send>> = vec![
                Box::new(left),
                Box::new(right),
                Box::new(domain),
                Box::new(queue),
                Box::new(pool),
                Box::new(memory),
            ];
            fastrand::Rng::with_seed(seed).shuffle(&mut all);
            drop(all);
            tokio::task::yield_now().await;
            survivor.copy_from(b"still mapped").unwrap();
            assert_eq!(*survivor, *b"still mapped");
        }
    });
}
