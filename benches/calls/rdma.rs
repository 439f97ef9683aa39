//! rdma-rpc, and the bare messages and transfers that it is built on.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rdma_async::{Access, Connection, Listener, LocalMemory, RemoteRegion, Transfer};
use rdma_rpc::{Client, Request};

use crate::{Echo, Result};

pub const TRANSFER_LEN: usize = 16 << 20;

pub async fn serve_calls() -> Result<SocketAddr> {
    let listener = Listener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr();
    let echo = tower::service_fn(async |call: Request| Ok::<_, Infallible>(call.into_body()));
    tokio::spawn(rdma_rpc::serve(listener, echo).into_future());
    Ok(address)
}

/// A client, and the timeout of its calls.
#[derive(Clone)]
pub struct Calls(pub Client, pub Option<Duration>);

impl Echo for Calls {
    async fn echo(&mut self, body: &Bytes) -> Result<()> {
        let deadline = self.1.map(|timeout| tokio::time::Instant::now() + timeout);
        let call = self.0.call(0, body.clone()).deadline(deadline);
        assert_eq!(call.await?.len(), body.len());
        Ok(())
    }
}

/// Tells one client of some exposed memory, and then echoes its messages.
pub async fn serve_messages() -> Result<SocketAddr> {
    let listener = Listener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr();
    tokio::spawn(async move {
        let connection = listener.accept().await?;
        let memory = connection.domain().expose(vec![7; TRANSFER_LEN], Access::READ)?;
        connection.send_slice(&memory.remote().to_bytes()).await?;
        while let Some(message) = connection.recv().await? {
            connection.send(message).await?;
        }
        Ok::<_, rdma_async::Error>(())
    });
    Ok(address)
}

#[derive(Clone)]
pub struct Messages(Arc<Connection>);

#[derive(Clone)]
pub struct Transfers(Arc<Connection>, Arc<LocalMemory<Vec<u8>>>, RemoteRegion);

pub async fn connect(address: &str) -> Result<(Messages, Transfers)> {
    let connection = Arc::new(Connection::connect(address).await?);
    let remote = RemoteRegion::from_bytes(&connection.recv().await?.ok_or("the server left")?)?;
    let memory = connection.domain().register(vec![0; TRANSFER_LEN])?;
    Ok((Messages(connection.clone()), Transfers(connection, memory.into(), remote)))
}

impl Echo for Messages {
    async fn echo(&mut self, body: &Bytes) -> Result<()> {
        self.0.send_slice(body).await?;
        assert_eq!(self.0.recv().await?.ok_or("the server left")?.len(), body.len());
        Ok(())
    }
}

/// An echo moves its body twice, so this reads twice, between memories that stay registered.
impl Echo for Transfers {
    async fn echo(&mut self, _: &Bytes) -> Result<()> {
        for _ in 0..2 {
            Transfer::read(&self.1, self.2).over([&self.0]).await?;
        }
        Ok(())
    }
}
