//! The agent on a datagram queue pair, for fabrics whose queue pair 1 takes no Omni-Path datagrams.

use std::convert::Infallible;

use rdma_core::{
    AddressHandle, Buffer, BufferPool, DatagramAddress, DatagramPair, Error, ErrorKind, Failure,
    Gid, Request, Result,
};

use super::EthernetAgent;
use crate::log;

/// How many receives are posted. Requests beyond that are lost, and the manager retries them.
const MAX_WAITING: usize = 16;

impl EthernetAgent {
    /// Answers the requests that `pair` receives from the GID `manager`. Requests from other
    /// addresses are ignored. An address can be forged, so that guards against mistakes and not
    /// against attacks.
    ///
    /// Each request and reply is one datagram, so with an MTU of 1024 it holds 61 table rows.
    ///
    /// # Errors
    ///
    /// This returns only with an error: the queue pair has failed, or its buffers could not be
    /// registered.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, it may have applied a Set without answering it.
    pub async fn serve(mut self, pair: &DatagramPair, manager: Gid) -> Result<Infallible> {
        let (mtu, waiting) = (pair.mtu().bytes(), pair.receive_room().min(MAX_WAITING));
        let pool = BufferPool::new(pair.domain(), mtu, waiting + 1)?;
        for _ in 0..waiting {
            pair.post_recv(pool.try_take()?)?;
        }
        let mut cached_handle = None;
        loop {
            tokio::task::consume_budget().await;
            let buffer = match pair.recv().await {
                Ok(datagram) => {
                    let sender = datagram.sender();
                    if sender.gid() == Some(manager)
                        && let Some(reply) = self
                            .answer_datagram(datagram.payload(), pair.mtu_towards(&sender).bytes())
                        && let Err(error) =
                            send(pair, &pool, &mut cached_handle, sender, &reply).await
                    {
                        log::debug!(%error, "cannot answer the Ethernet Manager");
                    }
                    datagram.into_buffer()
                }
                Err(failure) => recover(failure)?,
            };
            // If the queue pair has failed, this returns the cause.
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
    cached_handle: &mut Option<AddressHandle>,
    to: DatagramAddress,
    reply: &[u8],
) -> Result<()> {
    let handle = match cached_handle.take().filter(|handle| *handle.address() == to) {
        Some(handle) => handle,
        None => {
            // Making a handle can block, because an adapter's driver resolves the neighbour first.
            let pair = pair.clone();
            let making = tokio::task::spawn_blocking(move || pair.address_handle(&to));
            making.await.map_err(|error| Error::new(ErrorKind::Shutdown, error.to_string()))??
        }
    };
    let mut buffer = pool.try_take()?;
    buffer.copy_from(reply)?;
    pair.execute(Request::send(buffer).to(cached_handle.insert(handle))).await?;
    Ok(())
}
