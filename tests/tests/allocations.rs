//! The steady state allocates nothing, on any thread. Alone in its process, since the count is.

use futures::{SinkExt, StreamExt};
use rdma_async::{Access, BufferPool, Mac, Request, Wait, Work};
use rdma_tests::allocator::{Counting, allocations};
use rdma_tests::*;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn the_steady_state_allocates_nothing() {
    messages_reads_writes_and_batches();
    halves_and_pipelines();
    vnic_frames();
    small_calls();
}

/// A call allocates its handler's task, and a body at each end unless that is empty.
fn small_calls() {
    run(async {
        let options = options().keep_alive(None);
        let listener = listener(&options).await;
        let client_options = rdma_rpc::ClientOptions::new().connection(options);
        let client = rdma_rpc::Client::with_options(listener.local_addr(), client_options).unwrap();
        tokio::spawn(rdma_rpc::serve(listener, tower::service_fn(calls::handle)).into_future());
        let rounds = async |count, body: &'static [u8]| {
            let before = allocations();
            for _ in 0..count {
                let call = || client.call(calls::ECHO, body);
                let timeout = std::time::Duration::from_secs(3600);
                tokio::try_join!(call(), call().timeout(timeout)).unwrap();
            }
            allocations() - before
        };
        // How many messages await their acknowledgements at once depends on timing. A burst grows the
        // pools and lists past all that two calls can need.
        let burst = (0..64).map(|_| client.call(calls::ECHO, vec![7; 4000]).into_future());
        futures::future::try_join_all(burst).await.unwrap();
        let count = scaled(1000);
        rounds(count, b"").await;
        assert_eq!(rounds(count, b"").await, 2 * count);
        assert_eq!(rounds(count, &[7; 64]).await, 3 * 2 * count);
    });
}

fn halves_and_pipelines() {
    for options in [options().receive_depth(64), options().shared_receives(64)] {
        run(async {
            let (client, server) = connections(&options.keep_alive(None)).await;
            let ((mut sender, mut receiver), (mut replies, mut requests)) =
                (client.into_split(), server.into_split());
            // The bursts are all alike, so the pools and the lists stop growing.
            tokio::spawn(async move {
                for count in 1.. {
                    let Some(Ok(request)) = requests.next().await else { return };
                    replies.feed(request).await.unwrap();
                    if count % 16 == 0 {
                        replies.flush().await.unwrap();
                    }
                }
            });
            let pair = sender.connection().queue_pair().clone();
            let mut pipeline = pair.pipeline();
            let mut rounds = async |count| {
                let before = allocations();
                for _ in 0..count {
                    for _ in 0..16 {
                        sender.feed_slice(&[1; 64]).await.unwrap();
                    }
                    sender.flush().await.unwrap();
                    for _ in 0..16 {
                        receiver.recv().await.unwrap().unwrap();
                    }
                    (0..16).for_each(|_| pipeline.push(Request::probe()).unwrap());
                    assert_eq!(pipeline.by_ref().count().await, 16);
                }
                allocations() - before
            };
            rounds(scaled(300)).await;
            assert_eq!(rounds(scaled(300)).await, 0);
        });
    }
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
