//! Serves `rdma_tests::calls` at the address that it is given, and prints the address that it got.
//! When its input ends it drains, and fails if anything is left held.

use std::error::Error;
use std::time::Duration;

use rdma_rpc::{CallLimits, Listener, serve};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let address = std::env::args().nth(1).ok_or("usage: call-peer ADDRESS:PORT")?;
    let options = rdma_tests::options().backlog(256).peer_timeout(Duration::from_secs(60));
    let listener = Listener::bind_with(address, &options).await?;
    println!("{}", listener.local_addr());
    let end_of_input = tokio::task::spawn_blocking(|| std::io::stdin().lines().count());
    let server = serve(listener, tower::service_fn(rdma_tests::calls::handle))
        .limits(CallLimits::new().stall_timeout(Duration::from_secs(120)));
    let metrics = server.metrics();
    server.with_graceful_shutdown(end_of_input).await?;
    // The handlers of a client that has just left have been aborted, but may not have been dropped.
    let is_empty = || metrics.in_flight() == 0 && metrics.bytes_held() == 0;
    let emptied = async {
        while !is_empty() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    let emptied = tokio::time::timeout(Duration::from_secs(60), emptied).await;
    Ok(emptied.map_err(|_| format!("something is still held: {metrics:?}"))?)
}
