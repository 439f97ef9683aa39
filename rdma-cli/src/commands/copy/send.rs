//! The sending end of a copy.

use std::path::Path;
use std::task::Poll;

use futures::StreamExt;
use futures::future::Either;
use futures::stream::FuturesOrdered;
use rdma_async::{
    Connection, ConnectionOptions, LocalMemory, Mapping, Page, RemoteRegion, Transfer,
};
use tokio::task::{JoinHandle, spawn_blocking};

use super::files::Input;
use super::protocol::{self, CHUNK, Reply, SLOTS};
use super::{Error, Progress, Report, Result};
use crate::commands::network;
use crate::output::escape;
use crate::values::address::Endpoint;

/// The most chunks that are on the network at once, so that a long path is not idle while one is
/// acknowledged. One more is being read.
const IN_FLIGHT: usize = 3;

type Chunk = LocalMemory<Mapping>;

pub async fn run(path: &Path, address: &Endpoint, options: ConnectionOptions) -> Result<Report> {
    let input = Input::open(path)?;
    let options = options.private_data(protocol::offer(input.len()));
    let connection = network::connect(address, &options).await?;
    let window = protocol::parse_answer(connection.private_data()).ok_or_else(|| {
        format!("{address} is not `rdmactl copy --listen`, or is another version")
    })?;
    let progress = Progress::new(input.len())?;
    let sent = send(&connection, window, input, &progress).await;
    let checksum =
        sent.map_err(|cause| progress.explain("sending to", connection.peer_addr(), cause))?;
    let report = progress.report(connection.peer_addr(), connection.device(), checksum);
    // The file is stored, so nothing that goes wrong now matters.
    let _ = connection.close().await;
    Ok(report)
}

/// Sends the file, reading each chunk from disk while earlier ones are on the network.
async fn send(
    connection: &Connection,
    window: RemoteRegion,
    input: Input,
    progress: &Progress,
) -> Result<u32> {
    let (file_len, domain) = (input.len(), connection.domain());
    let count = protocol::chunk_count(file_len);
    let new_chunk = || Ok::<_, Error>(domain.register(Mapping::new(CHUNK)?)?);
    let write = async |chunk: Chunk, index: u64| {
        let (offset, len) = protocol::chunk(file_len, index);
        let transfer = Transfer::write(&chunk, window).pages([Page::new(0, offset as u64, len)]);
        transfer.with_immediate(index as u32).over([connection]).await?;
        progress.advance(len);
        Ok::<_, rdma_async::Error>(chunk)
    };
    let (mut reading, mut spare) = (read(input, new_chunk()?, 0), Vec::new());
    let mut writes = FuturesOrdered::new();
    for index in 0..=count {
        // After the last chunk, this waits for all of them.
        let most = if index < count { IN_FLIGHT - 1 } else { 0 };
        while writes.len() > most
            && let Some(written) = writes.next().await
        {
            match written {
                Ok(chunk) => spare.push(chunk),
                Err(error) => return Err(receivers_reason(connection, error).await),
            }
        }
        if index == count {
            break;
        }
        let (input, chunk) = reading.await??;
        reading = read(input, spare.pop().map_or_else(new_chunk, Ok)?, index + 1);
        if index >= SLOTS {
            expect(connection, Reply::Freed).await?;
        }
        // The first poll posts the chunk and its notice, which keeps the notices in order.
        let mut writing = Box::pin(write(chunk, index));
        writes.push_back(match futures::poll!(&mut writing) {
            Poll::Ready(written) => Either::Left(std::future::ready(written)),
            Poll::Pending => Either::Right(writing),
        });
    }
    let checksum = reading.await??.0.finish()?;
    if let Err(error) = connection.send_slice(&checksum.to_be_bytes()).await {
        return Err(receivers_reason(connection, error).await);
    }
    for _ in 0..count.min(SLOTS) {
        expect(connection, Reply::Freed).await?;
    }
    expect(connection, Reply::Stored).await?;
    Ok(checksum)
}

fn read(mut input: Input, chunk: Chunk, index: u64) -> JoinHandle<Result<(Input, Chunk)>> {
    spawn_blocking(move || {
        let (_, len) = protocol::chunk(input.len(), index);
        chunk.with_bytes_mut(..len, |bytes| input.read(bytes))??;
        Ok((input, chunk))
    })
}

async fn expect(connection: &Connection, expected: Reply) -> Result<()> {
    let message = connection.recv().await?.ok_or("the receiver went away")?;
    match Reply::parse(&message)? {
        Reply::Failed(why) => Err(quote(&why).into()),
        reply if reply == expected => Ok(()),
        _ => Err("the receiver answered out of turn".into()),
    }
}

/// Returns the reason that the receiver sent before it disconnected, or `error` if it sent none.
async fn receivers_reason(connection: &Connection, error: rdma_async::Error) -> Error {
    connection.queue_pair().fail(error.clone());
    while let Ok(Some(message)) = connection.recv().await {
        if let Ok(Reply::Failed(why)) = Reply::parse(&message) {
            return quote(&why).into();
        }
    }
    error.into()
}

fn quote(why: &str) -> String {
    format!("the receiver says: {}", escape(why))
}
