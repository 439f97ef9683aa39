//! `rdma link delete` takes Soft-RoCE away. Each test needs a process, and the device, anew.

use std::process::{Child, Command};
use std::time::Duration;

use rdma_async::{Device, ErrorKind, QueuePairOptions, Wait};
use rdma_tests::*;
use tokio::time::{sleep, timeout};

use crate::within;

/// Returns once the kernel has begun. It finishes only when every user has let go of the device.
async fn remove() -> Child {
    let removal = Command::new("rdma").args(["link", "delete", "rxe0"]).spawn().unwrap();
    while Device::list().iter().any(|device| device.name() == "rxe0") {
        sleep(Duration::from_millis(20)).await;
    }
    removal
}

#[test]
#[ignore = "needs the Soft-RoCE guest, whose device it removes"]
fn users_of_the_connection_manager_are_told() {
    run(async {
        let options = options().receive_depth(1).keep_alive(None);
        let (listener, (client, server)) = (listener(&options).await, connections(&options).await);
        client.send_slice(b"fills the queue").await.unwrap();
        let _removal = remove().await;
        let waiters =
            async { tokio::join!(client.send_slice(b"stuck"), client.recv(), listener.accept()) };
        let (sent, received, accepted) = within(Duration::ZERO, "a removal", waiters).await;
        for outcome in [sent, received.map(drop), accepted.map(drop)] {
            assert_fails(outcome, ErrorKind::DeviceLost, &["removed"]);
        }
        assert_eq!(*message(&server).await, *b"fills the queue");
        within(Duration::ZERO, "dropping", async { drop((listener, client, server)) }).await;
    });
}

#[test]
#[ignore = "needs the Soft-RoCE guest, whose device it removes"]
fn queue_pairs_that_were_connected_by_hand_hear_nothing_and_hold_the_removal_up() {
    let mut removal = run(async {
        let (left, right) = queue_pairs(&QueuePairOptions::new(), Wait::Sleep);
        right.post_recv(right.domain().allocate(8).unwrap()).unwrap();
        let mut removal = remove().await;
        assert!(timeout(Duration::from_secs(1), right.recv()).await.is_err());
        left.send(filled(left.domain(), b"as ever")).await.unwrap();
        assert_eq!(*right.recv().await.unwrap().into_buffer().unwrap(), *b"as ever");
        assert!(removal.try_wait().unwrap().is_none());
        removal
    });
    assert!(run(async { removal.wait() }).unwrap().success());
}
