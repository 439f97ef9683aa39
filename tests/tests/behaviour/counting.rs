//! Counting writes by their immediate values.

use std::time::Duration;

use rdma_async::{Access, Buffers, Connection, ErrorKind, Request, WriteCounter};
use rdma_tests::*;
use tokio::time::timeout;

async fn counted(counter: &WriteCounter) -> (Connection, Connection) {
    let (near, mut far) = connections(&options().receive_depth(64)).await;
    far.count_writes(counter).unwrap();
    (near, far)
}

async fn notify(connection: &Connection, values: &[u32]) -> rdma_async::Result<()> {
    let target = connection.domain().expose(vec![0], Access::WRITE)?;
    let write = |&value| Request::write(Buffers::default(), target.remote()).with_immediate(value);
    for batch in values.chunks(64) {
        connection.queue_pair().execute(batch.iter().map(write).collect::<Vec<_>>()).await?;
    }
    Ok(())
}

#[test]
fn values_are_counted_apart_and_messages_still_arrive() {
    on_both_runtimes(async || {
        let counter = WriteCounter::new();
        let (near, mut far) = counted(&counter).await;
        assert_fails(far.count_writes(&counter), ErrorKind::InvalidInput, &["already"]);
        let send = Request::send(filled(near.domain(), b"not a write")).with_immediate(1);
        near.queue_pair().execute(send).await.unwrap();
        notify(&near, &[1, 2, 1, u32::MAX, 1, 0]).await.unwrap();

        counter.wait(0, 1).await.unwrap();
        assert!(timeout(Duration::from_millis(10), counter.wait(1, 4)).await.is_err());
        counter.wait(1, 2).await.unwrap();
        counter.wait(3, 0).await.unwrap();
        assert_eq!([0, 1, 2, u32::MAX].map(|value| counter.take(value)), [0, 1, 1, 1]);
        assert_eq!(*message(&far).await, *b"not a write");
        near.close().await.unwrap();
        assert!(far.recv().await.unwrap().is_none());
    });
}

#[test]
fn several_tasks_wait_for_one_value() {
    on_both_runtimes(async || {
        let counter = WriteCounter::new();
        let waiters = [3, 1, 200, 1].map(|count| {
            let counter = counter.clone();
            tokio::spawn(async move { counter.wait(5, count).await.unwrap() })
        });
        let (near, _far) = counted(&counter).await;
        notify(&near, &[5; 205]).await.unwrap();
        futures::future::try_join_all(waiters).await.unwrap();
        assert_eq!(counter.take(5), 0);
    });
}

#[test]
fn a_wait_fails_when_the_last_connection_has_ended() {
    on_both_runtimes(async || {
        let counter = WriteCounter::new();
        let (first, second) = (counted(&counter).await, counted(&counter).await);
        let (waited, ()) = tokio::join!(counter.wait(1, 3), async {
            notify(&first.0, &[1]).await.unwrap();
            first.0.close().await.unwrap();
            assert!(first.1.recv().await.unwrap().is_none());
            notify(&second.0, &[1, 2]).await.unwrap();
            counter.wait(2, 1).await.unwrap();
            drop(second.1);
        });
        assert_fails(waited, ErrorKind::Disconnected, &["2 of 3", "value 1"]);
        counter.wait(1, 2).await.unwrap();
    });
}

#[test]
fn a_runtime_that_shuts_down_ends_a_wait_elsewhere() {
    let (home, counter) = (runtime(), WriteCounter::new());
    let (_near, far) = home.block_on(counted(&counter));
    run(async {
        let (waited, ()) =
            tokio::join!(biased; counter.wait(1, 1), async { home.shutdown_background() });
        assert_fails(waited, ErrorKind::Shutdown, &["runtime"]);
        assert_fails(far.recv().await, ErrorKind::Shutdown, &["runtime"]);
    });
}
