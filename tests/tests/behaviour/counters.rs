//! The counters of connections and devices.

use std::time::Duration;

use rdma_async::{
    Access, Counters, Error, ErrorKind, Provider, QueuePairOptions, Request, SharedMemory, Wait,
};
use rdma_tests::*;
use tokio::time::{sleep, timeout};

async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        sleep(Duration::from_millis(2)).await;
    }
}

fn work(counters: Counters) -> [u64; 3] {
    [counters.operations(), counters.bytes(), counters.failures()]
}

#[test]
fn operations_and_bytes_are_exact() {
    on_both_runtimes(async || {
        let (near, far) = connections(&options()).await;
        let target = far.domain().expose(vec![0; 100], Access::READ | Access::WRITE).unwrap();
        let (buffer, remote) = (|len| near.domain().allocate(len).unwrap(), target.remote());
        near.send(buffer(5)).await.unwrap();
        let batch = vec![
            Request::write(buffer(100), remote),
            Request::read(buffer(20), remote),
            Request::write(buffer(3), remote).with_immediate(1),
        ];
        near.queue_pair().execute(batch).await.unwrap();
        assert_eq!(work(near.counters()), [4, 128, 0]);
        message(&far).await;
        message(&far).await;
        let counters = far.counters();
        assert_eq!([counters.receives(), counters.received_bytes()], [2, 8]);
        assert_eq!(work(counters), [0; 3]);
        assert_eq!([counters.send_slots_in_use(), counters.receive_slots_in_use()], [0, 8]);

        drop(target);
        let refused = [1, 2].map(|len| Request::write(buffer(len), remote));
        near.queue_pair().execute(Vec::from(refused)).await.unwrap_err();
        assert_eq!(work(near.counters()), [4, 128, 2]);
        assert_eq!(serde_json::to_value(near.counters()).unwrap()["bytes"], 128);
    });
}

#[test]
fn a_device_keeps_the_counts_of_dropped_connections() {
    // Other tests add to the same device.
    let (device, before) = (device(), device().counters());
    run(async {
        let (near, far) = connections(&options()).await;
        near.send_slice(&[0; 8000]).await.unwrap();
        message(&far).await;
        assert!(device.counters().receive_slots_in_use() >= 16);
    });
    let after = device.counters();
    assert!(after.bytes() >= before.bytes() + 8000);
    assert!(after.received_bytes() >= before.received_bytes() + 8000);
}

#[test]
fn a_receiver_that_is_not_ready_shows_in_the_waits_and_the_slots() {
    run(async {
        let (left, right) = queue_pairs(&QueuePairOptions::new(), Wait::Sleep);
        let waits = || device().counters().rnr_waits().unwrap();
        let (before, mut sending) = (waits(), Box::pin(left.send(filled(left.domain(), b"x"))));
        assert!(timeout(Duration::from_millis(20), &mut sending).await.is_err());
        if device().provider() == Provider::Soft {
            until(|| left.counters().rnr_waits().unwrap() > 0).await;
            assert_eq!(right.counters().rnr_waits(), Some(0));
        } else {
            assert_eq!(left.counters().rnr_waits(), None);
        }
        until(|| waits() > before).await;
        assert_eq!(
            [left.counters().send_slots_in_use(), right.counters().send_slots_in_use()],
            [1, 0]
        );

        right.post_recv(filled(right.domain(), b"y")).unwrap();
        sending.await.unwrap();
        assert_eq!(left.counters().send_slots_in_use(), 0);
    });
}

#[test]
fn a_sleeping_queue_counts_the_message_that_wakes_it() {
    run(async {
        let (left, right) = queue_pairs(&QueuePairOptions::new(), Wait::Sleep);
        let wake_ups = || left.counters().wake_ups() + right.counters().wake_ups();
        // Nothing shows when the queue has gone to sleep, so a message may come too soon.
        while wake_ups() == 0 {
            right.post_recv(filled(right.domain(), b"y")).unwrap();
            let mut receiving = Box::pin(right.recv());
            assert!(timeout(Duration::from_millis(5), &mut receiving).await.is_err());
            let sending = left.execute(Request::send(filled(left.domain(), b"x")));
            tokio::try_join!(receiving, sending).unwrap();
        }
        assert!(wake_ups() <= 2, "one for each completion, at most");
    });
}

#[test]
fn a_spinning_queue_is_never_woken() {
    run(async {
        let (left, right) = queue_pairs(&QueuePairOptions::new(), Wait::Spin);
        right.post_recv(filled(right.domain(), b"y")).unwrap();
        tokio::try_join!(right.recv(), left.execute(Request::send(filled(left.domain(), b"x"))))
            .unwrap();
        assert_eq!([left.counters().wake_ups(), right.counters().wake_ups()], [0, 0]);
    });
}

#[test]
fn a_silent_peer_shows_in_the_retransmissions() {
    run(async {
        let impatient = QueuePairOptions::new().peer_timeout(Duration::from_millis(100));
        let (left, right) = queue_pairs(&impatient.shared_memory(SharedMemory::Off), Wait::Sleep);
        let retransmissions = || device().counters().retransmissions().unwrap();
        let before = retransmissions();
        right.fail(Error::new(ErrorKind::Other, "stops answering"));
        assert_fails(left.send(filled(left.domain(), b"x")).await, ErrorKind::PeerLost, &[]);
        until(|| retransmissions() > before).await;
        let is_told = device().provider() == Provider::Soft;
        assert_eq!(
            left.counters().retransmissions().map(|count| count > 0),
            is_told.then_some(true)
        );
    });
}

#[test]
fn keep_alives_go_out_only_if_asked_for_and_the_peer_never_sees_them() {
    run(async {
        let (quiet, _far) = connections(&options().keep_alive(None)).await;
        let (slow, _far) =
            connections(&options().keep_alive(Some(Duration::from_secs(3600)))).await;
        let (keen, far) = connections(&options().keep_alive(Some(Duration::from_millis(5)))).await;
        until(|| keen.counters().probes() >= 10).await;
        assert_eq!([quiet.counters().probes(), slow.counters().probes()], [0, 0]);
        assert_eq!([keen.counters().operations(), far.counters().receives()], [0, 0]);
    });
}
