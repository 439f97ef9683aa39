//! Fetch-and-add and compare-and-swap.

use futures::future::join_all;
use rdma_async::{Access, ErrorKind, ExposedMemory, QueuePairOptions, Request, Wait};
use rdma_tests::{
    assert_fails, filled, message, options, queue_pairs, region, run, scaled, send_region,
    two_ended,
};

fn word(memory: &ExposedMemory) -> u64 {
    let mut bytes = [0; 8];
    memory.read_at(0, &mut bytes).unwrap();
    u64::from_ne_bytes(bytes)
}

#[test]
fn two_ended_atomics_each_take_effect_once() {
    const START: u64 = 0x0102_0304_0506_0708;
    two_ended(
        &options(),
        async |server| {
            let counter = filled(server.domain(), &START.to_ne_bytes());
            let counter = server.domain().expose(counter, Access::ATOMIC).unwrap();
            send_region(&server, counter.remote()).await;
            assert_eq!(*message(&server).await, *b"done");
            assert_eq!(word(&counter), 41);
            assert!(server.recv().await.unwrap().is_none());
        },
        async |client| {
            let (pair, counter) = (client.queue_pair(), region(&client).await);
            let found = join_all((0..200).map(|_| pair.fetch_add(counter, 3))).await;
            let mut found: Vec<_> = found.into_iter().map(Result::unwrap).collect();
            found.sort_unstable();
            assert!(found.into_iter().eq((0..200).map(|step| START + 3 * step)));
            assert_eq!(pair.compare_swap(counter, START, 1).await.unwrap(), START + 600);
            assert_eq!(pair.compare_swap(counter, START + 600, 42).await.unwrap(), START + 600);
            assert_eq!(pair.fetch_add(counter, u64::MAX).await.unwrap(), 42);
            client.send_slice(b"done").await.unwrap();
            client.close().await.unwrap();
        },
    );
}

#[test]
fn atomics_keep_their_order_in_a_batch() {
    run(async {
        let (pair, _peer) = queue_pairs(&QueuePairOptions::new(), Wait::default());
        let domain = pair.domain();
        let memory = domain.expose(domain.allocate(8).unwrap(), Access::all()).unwrap();
        let (remote, result) = (memory.remote(), || domain.allocate(8).unwrap());
        for round in 0..scaled(100) as u64 {
            let batch = vec![
                Request::write(filled(domain, &round.to_ne_bytes()), remote),
                Request::fetch_add(result(), remote, 5),
                Request::compare_swap(result(), remote, round + 5, 99),
            ];
            assert_eq!(pair.execute(batch).await.unwrap().fetched(), Some(round + 5));
            assert_eq!(word(&memory), 99);
        }
    });
}

#[test]
fn an_atomic_needs_alignment_and_its_own_access() {
    run(async {
        let (pair, _peer) = queue_pairs(&QueuePairOptions::new(), Wait::default());
        let domain = pair.domain();
        let memory =
            domain.expose(domain.allocate(16).unwrap(), Access::READ | Access::WRITE).unwrap();
        let askew = memory.remote().slice(4, 8).unwrap();
        assert_fails(pair.fetch_add(askew, 1).await, ErrorKind::InvalidInput, &["aligned"]);
        let short = Request::fetch_add(domain.allocate(4).unwrap(), memory.remote(), 1);
        assert_fails(pair.execute(short).await, ErrorKind::InvalidInput, &["8 bytes"]);
        assert_fails(
            pair.fetch_add(memory.remote(), 1).await,
            ErrorKind::RemoteAccess,
            &["not granted"],
        );
        assert_eq!(word(&memory), 0);
    });
}
