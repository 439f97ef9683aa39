//! The two ends of `bench call`, which echoes bodies through rdma-rpc.

use std::convert::Infallible;
use std::future::ready;
use std::sync::{Arc, Mutex, PoisonError};

use rdma_async::{Connection, ConnectionOptions, Device, Error, ErrorKind, Listener};
use rdma_rpc::{CallLimits, Client, ClientOptions, Request};

use super::peer::GONE;
use super::plan::Plan;
use crate::Outcome;
use crate::failure::Result;

/// Limits at which no call of the run has to wait.
fn limits(plan: Plan) -> CallLimits {
    let (calls, size) = (plan.depth as usize, plan.size as usize);
    CallLimits::new().max_calls(calls).max_body_size(size).max_bytes(calls * size)
}

/// A client that uses `connection` and no other, since a run does not survive its loss.
pub fn client(connection: Connection, plan: Plan) -> Result<Client> {
    let unused = Mutex::new(Some(connection));
    let connect = move |_| {
        let connection = unused.lock().unwrap_or_else(PoisonError::into_inner).take();
        ready(connection.ok_or_else(|| Error::new(ErrorKind::Disconnected, GONE)))
    };
    Ok(Client::with_connector(connect, ClientOptions::new().limits(limits(plan)))?)
}

pub async fn serve(connection: Arc<Connection>, plan: Plan) -> Outcome {
    let echo = tower::service_fn(async |call: Request| Ok::<_, Infallible>(call.into_body()));
    Ok(rdma_rpc::serve_connection(connection, echo).limits(limits(plan)).await?)
}

/// Connects to a server that runs in this thread.
pub async fn loopback(
    device: &Device,
    options: &ConnectionOptions,
    plan: Plan,
) -> Result<Connection> {
    device.check_connections()?;
    let host = *device.addresses()?.first().ok_or("the device has no IP address")?;
    let options = options.clone().device(device.clone());
    let listener = Listener::bind_with((host, 0), &options).await?;
    let connection = Connection::connect_with(listener.local_addr(), &options).await?;
    // The result can be ignored, because any failure also fails the client's calls.
    tokio::spawn(serve(listener.accept().await?.into(), plan));
    Ok(connection)
}
