//! The receiving end of a copy.

use std::sync::Arc;
use std::time::Duration;

use rdma_async::{
    Access, Completion, ConnectRequest, Connection, ConnectionOptions, ExposedMemory, Mapping,
    ProtectionDomain,
};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::files::Output;
use super::protocol::{self, CHUNK, Reply, WINDOW};
use super::{Progress, Report, Result};
use crate::commands::listening::{Incoming, Listening};
use crate::commands::network::Program;
use crate::values::address::Endpoint;

/// How long to try to deliver the last reply. The copy has succeeded or failed by then regardless.
const LAST_REPLY_TIMEOUT: Duration = Duration::from_secs(5);

/// The memory into which the sender writes. It stays exposed until the last reply has been sent,
/// because a WRITE to revoked memory would end the connection before the sender hears the reason.
type Window = Arc<ExposedMemory<Mapping>>;

pub async fn run(
    addresses: &[Endpoint],
    output: Output,
    options: ConnectionOptions,
) -> Result<Report> {
    let after_failure = output.after_failure();
    let mut listening = Listening::new(addresses, &options).await?;
    let (sender, file_len) = next_sender(&mut listening).await?;
    let (connection, window) = match sender {
        Incoming::Request(request) => accept(*request, options).await?,
        Incoming::Peer(peer, _) => {
            drop(listening);
            return super::rails::receive(peer, file_len, output).await;
        }
    };
    drop(listening);
    let progress = Progress::new(file_len)?;
    let (reply, outcome) =
        match receive(&connection, window.clone(), output, file_len, &progress).await {
            Ok(checksum) => (
                Reply::Stored,
                Ok(progress.report(connection.peer_addr(), connection.device(), checksum)),
            ),
            Err(cause) => {
                let text = progress.explain("receiving from", connection.peer_addr(), &cause);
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

/// Waits for a sender, and refuses clients that are not `rdmactl copy`. Returns the file's length too.
async fn next_sender(listening: &mut Listening) -> Result<(Incoming, u64)> {
    loop {
        let client = listening.next().await?;
        if let Some(file_len) = protocol::parse_offer(client.greeting()) {
            return Ok((client, file_len));
        }
        let reason = (Program::Copy.check_client(client.greeting()).err())
            .unwrap_or_else(|| "the client is another version of `rdmactl copy`".into());
        client.refuse(&reason);
    }
}

async fn accept(
    request: ConnectRequest,
    options: ConnectionOptions,
) -> Result<(Connection, Window)> {
    let domain = ProtectionDomain::new(request.device())?;
    let window = domain.expose(Mapping::new(WINDOW)?, Access::WRITE)?;
    let options = options.domain(&domain).private_data(protocol::answer(window.remote()));
    Ok((request.accept(&options).await?, Arc::new(window)))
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
