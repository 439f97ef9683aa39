//! Cases whose two ends talk only through their connection, and so can run on different machines.
//!
//! With `RDMA_TEST_LISTEN=IP` a process runs only the servers, and with `RDMA_TEST_CONNECT=IP`
//! only the clients. Both must run the same cases in the same order, one at a time.
//! `RDMA_TEST_PATH` names the data path that the clients must find themselves on.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rdma_async::{Connection, ConnectionOptions, ErrorKind, Listener};

use crate::{connections, on_both_runtimes, run};

/// Runs the two ends of one connection.
pub fn two_ended(
    options: &ConnectionOptions,
    server: impl AsyncFn(Connection),
    client: impl AsyncFn(Connection),
) {
    if let Some(address) = meeting_point("RDMA_TEST_LISTEN") {
        run(async {
            let listener = Listener::bind_with(address, options).await.unwrap();
            server(listener.accept().await.unwrap()).await;
        });
    } else if let Some(address) = meeting_point("RDMA_TEST_CONNECT") {
        run(async {
            let connection = connect_once_listening(address, options).await;
            if let Ok(expected) = std::env::var("RDMA_TEST_PATH") {
                assert_eq!(connection.data_path().to_string(), expected);
            }
            client(connection).await;
        });
    } else {
        on_both_runtimes(async || {
            let (near, far) = connections(options).await;
            tokio::join!(server(far), client(near));
        });
    }
}

/// Each case has a port of its own, so that a client never meets the previous case's server.
fn meeting_point(variable: &str) -> Option<SocketAddr> {
    let host: IpAddr = std::env::var(variable).ok()?.parse().unwrap();
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(std::thread::current().name());
    Some(SocketAddr::new(host, 10_000 + (hash % 20_000) as u16))
}

async fn connect_once_listening(address: SocketAddr, options: &ConnectionOptions) -> Connection {
    loop {
        match Connection::connect_with(address, options).await {
            Err(error) if matches!(error.kind(), ErrorKind::Refused | ErrorKind::TimedOut) => {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            result => return result.unwrap(),
        }
    }
}
