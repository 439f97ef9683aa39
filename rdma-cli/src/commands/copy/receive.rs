//! The receiving end of a copy.

use std::sync::Arc;
use std::time::Duration;

use rdma_async::{
    Access, Completion, Connection, ConnectionOptions, ExposedMemory, Mapping, ProtectionDomain,
};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::files::Output;
use super::protocol::{self, CHUNK, Reply, WINDOW};
use super::{Progress, Report, Result};
use crate::commands::network::{self, Program};
use crate::values::address::Endpoint;

/// How long to try to deliver the last reply. The copy has succeeded or failed by then regardless.
const LAST_REPLY_TIMEOUT: Duration = Duration::from_secs(5);

/// The memory into which the sender writes. It stays exposed until the last reply has been sent,
/// because a WRITE to revoked memory would end the connection before the sender hears the reason.
type Window = Arc<ExposedMemory<Mapping>>;

pub async fn run(address: &Endpoint, output: Output, options: ConnectionOptions) -> Result<Report> {
    let after_failure = output.after_failure();
    let (connection, window, file_len) = accept(address, options).await?;
    let progress = Progress::new(file_len)?;
    let (reply, outcome) =
        match receive(&connection, window.clone(), output, file_len, &progress).await {
            Ok(checksum) => (Reply::Stored, Ok(progress.report(&connection, checksum))),
            Err(cause) => {
                let text = progress.explain("receiving from", &connection, &cause);
                (Reply::Failed(cause.to_string()), Err(format!("{text}; {after_failure}").into()))
            }
        };
    let last_reply = async {
        connection.send_slice(&reply.encode()).await?;
        connection.close().await
    };
    let _ = timeout(LAST_REPLY_TIMEOUT, last_reply).await;
    outcome
}

/// Waits for a sender, and rejects clients that are not `rdmactl copy`.
async fn accept(
    address: &Endpoint,
    options: ConnectionOptions,
) -> Result<(Connection, Window, u64)> {
    let listener = network::listen(address, &options).await?;
    loop {
        let request = listener.next().await?;
        let Some(file_len) = protocol::parse_offer(request.private_data()) else {
            let reason = (Program::Copy.check_client(request.private_data()).err())
                .unwrap_or_else(|| "the client is another version of `rdmactl copy`".into());
            network::refuse(request, &reason);
            continue;
        };
        let domain = ProtectionDomain::new(request.device())?;
        let window = domain.expose(Mapping::new(WINDOW)?, Access::WRITE)?;
        let options = options.domain(&domain).private_data(protocol::answer(window.remote()));
        return Ok((request.accept(&options).await?, Arc::new(window), file_len));
    }
}

async fn receive(
    connection: &Connection,
    mut window: Window,
    mut output: Output,
    file_len: u64,
    progress: &Progress,
) -> Result<u32> {
    let mut copy = vec![0; CHUNK];
    for index in 0..protocol::chunk_count(file_len) {
        let notice = next(connection).await?;
        if !notice.is_remote_write() || notice.immediate() != Some(index as u32) {
            return Err(format!("the sender sent something other than chunk {index}").into());
        }
        let (offset, len) = protocol::chunk(file_len, index);
        let storing = spawn_blocking(move || -> Result<_> {
            window.read_at(offset, &mut copy[..len])?;
            output.write(&copy[..len])?;
            Ok((window, output, copy))
        });
        (window, output, copy) = storing.await??;
        progress.advance(len);
        connection.send_slice(&Reply::Freed.encode()).await?;
    }
    let last = next(connection).await?.into_buffer();
    let checksum = last.and_then(|bytes| <[u8; 4]>::try_from(&*bytes).ok());
    let checksum = u32::from_be_bytes(checksum.ok_or("the sender sent no checksum")?);
    spawn_blocking(move || output.commit(checksum)).await??;
    Ok(checksum)
}

async fn next(connection: &Connection) -> Result<Completion> {
    Ok(connection.recv_completion().await?.ok_or("the sender went away")?)
}
