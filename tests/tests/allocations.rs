//! The steady state allocates nothing, on any thread. Alone in its process, since the count is.

use rdma_async::{Access, BufferPool, Mac, Request, Wait, Work};
use rdma_tests::allocator::{Counting, allocations};
use rdma_tests::*;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn the_steady_state_allocates_nothing() {
    messages_reads_writes_and_batches();
    vnic_frames();
}

fn vnic_frames() {
    run(async {
        let vnics = vnic::fabric(&[&[1], &[1], &[1]]).await;
        let [near, far, other] = [0, 1, 2].map(|index| &vnics[index].ports()[0]);
        let (to_far, to_all) =
            (vnic::bytes(far.config().mac(), None, 900), vnic::bytes(Mac::BROADCAST, None, 60));
        let rounds = async |count| {
            let before = allocations();
            for _ in 0..count {
                let frames = [vnic::frame(near, &to_far).await, vnic::frame(near, &to_all).await];
                near.send_all(frames.into_iter()).await.unwrap();
                for port in [far, far, other] {
                    port.recv().await.unwrap();
                }
            }
            allocations() - before
        };
        rounds(scaled(1000)).await;
        assert_eq!(rounds(scaled(3000)).await, 0);
    });
}

fn messages_reads_writes_and_batches() {
    for wait in [Wait::Sleep, Wait::default(), Wait::Spin] {
        run(async {
            let (client, server) = connections(&options().wait(wait).keep_alive(None)).await;
            tokio::spawn(echo(server));
            let (pair, domain) = (client.queue_pair(), client.domain());
            let memory = domain
                .expose(domain.allocate(8000).unwrap(), Access::READ | Access::WRITE)
                .unwrap();
            let (pool, remote) = (BufferPool::new(domain, 8000, 16).unwrap(), memory.remote());
            let buffer = || {
                let mut buffer = pool.try_take().unwrap();
                buffer.set_len(8000).unwrap();
                buffer
            };
            let batch: Vec<_> = (0..8).map(|_| Request::write(buffer(), remote)).collect();
            let mut batch = Some(Work::from(batch));
            let mut rounds = async |count| {
                let before = allocations();
                for _ in 0..count {
                    client.send_slice(&[1; 64]).await.unwrap();
                    client.send(message(&client).await).await.unwrap();
                    message(&client).await;
                    tokio::try_join!(pair.write(buffer(), remote), pair.read(buffer(), remote))
                        .unwrap();
                    batch = Some(pair.execute(batch.take().unwrap()).await.unwrap().into_work());
                }
                allocations() - before
            };
            assert!(rounds(scaled(1000)).await > 0, "the first buffer of a pool is counted");
            assert_eq!(rounds(scaled(3000)).await, 0, "{wait:?}");
            client.close().await.unwrap();
        });
    }
}
