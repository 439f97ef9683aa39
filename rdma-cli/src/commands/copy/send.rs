//! The sending end of a copy.

use std::path::Path;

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

/// Sends the file, reading each chunk from disk while the previous one is on the network.
async fn send(
    connection: &Connection,
    window: RemoteRegion,
    input: Input,
    progress: &Progress,
) -> Result<u32> {
    let (file_len, domain) = (input.len(), connection.domain());
    let count = protocol::chunk_count(file_len);
    let mut spare = domain.register(Mapping::new(CHUNK)?)?;
    let mut reading = read(input, domain.register(Mapping::new(CHUNK)?)?, 0);
    for index in 0..count {
        let (input, chunk) = reading.await??;
        reading = read(input, spare, index + 1);
        if index >= SLOTS {
            expect(connection, Reply::Freed).await?;
        }
        let (offset, len) = protocol::chunk(file_len, index);
        let transfer = Transfer::write(&chunk, window).pages([Page::new(0, offset as u64, len)]);
        if let Err(failure) = transfer.with_immediate(index as u32).over([connection]).await {
            return Err(receivers_reason(connection, failure.into()).await);
        }
        progress.advance(len);
        spare = chunk;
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
