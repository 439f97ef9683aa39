//! Peers in other processes: dying, crowding and under attack.

mod crowds;
mod failures;
mod floods;
mod load;
mod outages;
mod removal;
mod restarts;
mod shared_memory;

use std::process::Command;
use std::time::{Duration, Instant};

use rdma_async::Connection;
use rdma_tests::{Peer, message, pattern};

/// A timer that never fires in a test, so that only something else can give the answer.
const NEVER: Duration = Duration::from_secs(3600);

/// A peer that the embedded provider reaches only over UDP.
fn peer(keep_alive: Duration, peer_timeout: Duration) -> Peer {
    peer_with("0", keep_alive, peer_timeout)
}

fn peer_with(shared_memory: &str, keep_alive: Duration, peer_timeout: Duration) -> Peer {
    let mut command = Command::new(env!("CARGO_BIN_EXE_echo-peer"));
    Peer::start(command.env("RDMA_SHARED_MEMORY", shared_memory), keep_alive, peer_timeout)
}

async fn round_trip(connection: &Connection, seed: usize) {
    connection.send_slice(&pattern(seed, 5000)).await.unwrap();
    assert!(*message(connection).await == *pattern(seed, 5000));
}

/// Awaits what docs/failures.md promises an answer to in `stated`.
async fn within<T>(stated: Duration, what: &str, waiter: impl Future<Output = T>) -> T {
    /// For a machine that is busy with other things.
    const SCHEDULING: Duration = Duration::from_secs(3);
    let (start, answer) = (Instant::now(), waiter.await);
    let taken = start.elapsed();
    println!("{what}: {taken:.2?}");
    assert!(taken < stated + SCHEDULING, "{what} took {taken:?}, not {stated:?}");
    answer
}
