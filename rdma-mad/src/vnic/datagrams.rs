//! The agent on a datagram queue pair, for fabrics whose queue pair 1 takes no Omni-Path datagrams.

use std::convert::Infallible;

use rdma_core::{
    AddressHandle, Buffer, BufferPool, DatagramAddress, DatagramPair, Error, ErrorKind, Failure,
    Gid, Request, Result,
};

use super::EthernetAgent;

/// Requests that may wait. A manager sends again what is lost.
const MAX_WAITING: usize = 16;

impl EthernetAgent {
    /// Answers the requests that `pair` gets from the GID `manager`, until the queue pair stops.
    /// Others' are ignored; an address can be forged, so this keeps out only mistakes.
    ///
    /// Each request and reply is one datagram, so with an MTU of 1024 it holds 61 table rows.
    ///
    /// Cancelled, it may have applied a Set without answering it.
    pub async fn serve(mut self, pair: &DatagramPair, manager: Gid) -> Result<Infallible> {
        let (mtu, waiting) = (pair.mtu().bytes(), pair.receive_room().min(MAX_WAITING));
        let pool = BufferPool::new(pair.domain(), mtu, waiting + 1)?;
        for _ in 0..waiting {
            pair.post_recv(pool.try_take()?)?;
        }
        let mut way_back = None;
        loop {
            tokio::task::consume_budget().await;
            let buffer = match pair.recv().await {
                Ok(datagram) => {
                    let sender = datagram.sender();
                    if sender.gid() == Some(manager)
                        && let Some(reply) = self
                            .answer_datagram(datagram.payload(), pair.mtu_towards(&sender).bytes())
                        && let Err(error) = send(pair, &pool, &mut way_back, sender, &reply).await
                    {
                        tracing::debug!(%error, "cannot answer the Ethernet Manager");
                    }
                    datagram.into_buffer()
                }
                Err(failure) => recover(failure)?,
            };
            // This gives the cause if the queue pair has stopped.
            pair.post_recv(buffer)?;
        }
    }
}

fn recover(failure: Failure<Buffer>) -> Result<Buffer> {
    let error = failure.error().clone();
    failure.into_inner().ok_or(error)
}

async fn send(
    pair: &DatagramPair,
    pool: &BufferPool,
    latest: &mut Option<AddressHandle>,
    to: DatagramAddress,
    reply: &[u8],
) -> Result<()> {
    let handle = match latest.take().filter(|handle| *handle.address() == to) {
        Some(handle) => handle,
        None => {
            // An adapter's driver waits for the neighbour while it makes a handle.
            let pair = pair.clone();
            let making = tokio::task::spawn_blocking(move || pair.address_handle(&to));
            making.await.map_err(|error| Error::new(ErrorKind::Shutdown, error.to_string()))??
        }
    };
    let mut buffer = pool.try_take()?;
    buffer.copy_from(reply)?;
    pair.execute(Request::send(buffer).to(latest.insert(handle))).await?;
    Ok(())
}
