//! The network fails between this process and an echo server, with the default timers.
//!
//! `RDMA_TEST_SERVER` is its address. `RDMA_TEST_CUT` and `RDMA_TEST_MEND` are shell commands.

use std::time::Duration;

use futures::FutureExt;
use rdma_async::{Connection, ErrorKind};
use rdma_tests::*;

use crate::{round_trip, within};

async fn network(change: &str) {
    let mut shell = std::process::Command::new("bash");
    shell.arg("-ec").arg(std::env::var(format!("RDMA_TEST_{change}")).unwrap());
    assert!(tokio::task::spawn_blocking(move || shell.status()).await.unwrap().unwrap().success());
}

async fn connect() -> rdma_async::Result<Connection> {
    Connection::connect_with(std::env::var("RDMA_TEST_SERVER").unwrap(), &options()).await
}

#[test]
#[ignore = "needs a network to break"]
fn a_short_outage_loses_nothing() {
    run(async {
        let client = connect().await.unwrap();
        round_trip(&client, 0).await;
        network("CUT").await;
        let mut during = std::pin::pin!(round_trip(&client, 1));
        assert!(tokio::time::timeout(Duration::from_millis(300), &mut during).await.is_err());
        tokio::join!(during, network("MEND"));
        round_trip(&client, 2).await;
    });
}

#[test]
#[ignore = "needs a network to break"]
fn a_long_outage_answers_every_waiter_and_leaves_the_connection_failed() {
    everything_fails_with(ErrorKind::PeerLost);
    run(async { round_trip(&connect().await.unwrap(), 0).await });
}

/// Afterwards the kernel connects nobody, not even on this host, until the device is made anew.
#[test]
#[ignore = "needs the Soft-RoCE guest, and a link to take down"]
fn soft_roce_fails_its_connections_when_its_own_link_goes_down() {
    everything_fails_with(ErrorKind::QueuePairFailed);
}

fn everything_fails_with(kind: ErrorKind) {
    run(async {
        let (idle, busy) = (connect().await.unwrap(), connect().await.unwrap());
        network("CUT").await;
        let (received, sent, closed, connected) = tokio::join!(
            biased;
            within(Duration::from_secs(10), "an idle connection", idle.recv()),
            within(Duration::from_secs(5), "a send", busy.send(filled(busy.domain(), b"unheard"))),
            within(Duration::from_secs(7), "a close", busy.close()),
            within(Duration::from_secs(10), "a new connection", connect()),
        );
        // A connection that has failed already posts nothing, so `close` has no loss to report.
        let was_posted = sent.as_ref().is_err_and(|failure| failure.status().is_some());
        assert_eq!(closed.err().map(|error| error.kind()), was_posted.then_some(kind));
        assert_fails(received, kind, &[]);
        assert_fails(sent, kind, &[]);
        let error = connected.unwrap_err();
        assert!([ErrorKind::TimedOut, ErrorKind::Unreachable].contains(&error.kind()), "{error:?}");

        network("MEND").await;
        assert_fails(idle.send_slice(b"late").now_or_never().unwrap(), kind, &[]);
    });
}
