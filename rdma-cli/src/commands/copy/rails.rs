//! Both ends of a copy over several rails. The receiver grants a slot of its window for each chunk.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use rdma_async::{
    Access, ConnectionOptions, ErrorKind, LocalMemory, Mapping, Page, Peer, PeerGrant, Transfer,
};
use tokio::task::spawn_blocking;

use super::files::{Input, Output};
use super::protocol::{self, Reply};
use super::{Progress, Report, Result};
use crate::commands::rails::{self, RailsReport};
use crate::values::address::Endpoint;

/// The window is locked once for each adapter, so it is smaller than that of one connection.
const CHUNK: usize = 512 << 10;
const SLOTS: u64 = 4;

type Window = Arc<LocalMemory<Mapping>>;

fn window(peer: &Peer) -> Result<Window> {
    Ok(peer.domain().register(Mapping::new(SLOTS as usize * CHUNK)?)?.into())
}

/// Where each chunk of a file lies in a window.
fn chunks(file_len: u64) -> impl Iterator<Item = Range<usize>> {
    (0..file_len.div_ceil(CHUNK as u64)).map(move |index| {
        let start = (index % SLOTS) as usize * CHUNK;
        start..start + (file_len - index * CHUNK as u64).min(CHUNK as u64) as usize
    })
}

pub async fn send(path: &Path, servers: &[Endpoint], options: ConnectionOptions) -> Result<Report> {
    let input = Input::open(path)?;
    let peer = rails::connect(servers, &options, &protocol::offer(input.len())).await?;
    let (progress, address) = (Progress::new(input.len())?, rails::address_of(&peer));
    let sent = send_all(&peer, input, &progress).await;
    let checksum = sent.map_err(|cause| progress.explain("sending to", address, cause))?;
    let report = progress.report(address, peer.domain().device(), checksum);
    let report = Report { rails: RailsReport::new(&peer, &[]), ..report };
    // The file is stored, so nothing that goes wrong now matters.
    let _ = peer.close().await;
    Ok(report)
}

async fn send_all(peer: &Peer, input: Input, progress: &Progress) -> Result<u32> {
    let (window, all) = (&window(peer)?, chunks(input.len()));
    // The file goes to the blocking pool for each chunk, one chunk at a time.
    let input = Cell::new(Some(input));
    let take_input = || input.take().expect("no other chunk is being read");
    // A slot is granted again only after its last chunk was reported, so it is free here too.
    let read = async |range: Range<usize>| -> Result<_> {
        let remote = rails::receive_memory(peer).await?;
        let (window, mut file, page) =
            (window.clone(), take_input(), Page::new(range.start, 0, range.len()));
        let reading = move || {
            window.with_bytes_mut(range, |bytes| file.read(bytes)).map(|it| it.map(|()| file))
        };
        input.set(Some(spawn_blocking(reading).await???));
        Ok((remote, page))
    };
    let write = async |(remote, page): (_, Page)| -> rdma_async::Result<_> {
        let mut transfer = Transfer::write_to(window, &remote).pages([page]);
        while let Err(failure) = peer.transfer(transfer).await {
            if failure.kind() != ErrorKind::PeerLost {
                return Err(failure.into());
            }
            peer.connected().await?;
            transfer = failure.resume();
        }
        Ok(page.len())
    };
    let writes = stream::iter(all).then(read).map_ok(|chunk| write(chunk).map(Ok));
    let mut writes = std::pin::pin!(writes.try_buffered(SLOTS as usize));
    while let Some(written) = writes.try_next().await? {
        let report = async {
            progress.advance(written?);
            peer.send(&[]).await
        };
        if let Err(error) = report.await {
            return Err(receivers_reason(peer, error).await);
        }
    }
    let checksum = take_input().finish()?;
    peer.send(&checksum.to_be_bytes()).await?;
    match Reply::parse(&rails::receive(peer).await?)? {
        Reply::Stored => Ok(checksum),
        _ => Err("the receiver answered out of turn".into()),
    }
}

/// Returns the reason that the receiver sent before it closed, or `error` if it has not closed.
async fn receivers_reason(peer: &Peer, error: rdma_async::Error) -> super::Error {
    if error.kind() != ErrorKind::Disconnected {
        return error.into();
    }
    loop {
        if let Err(reason) = rails::receive(peer).await {
            return reason;
        }
    }
}

pub async fn receive(peer: Peer, file_len: u64, output: Output) -> Result<Report> {
    let (progress, address) = (Progress::new(file_len)?, rails::address_of(&peer));
    // The grants outlive a failure, or a refused write would hide the reason from the sender.
    let (after_failure, mut grants) = (output.after_failure(), VecDeque::new());
    match receive_all(&peer, file_len, output, &mut grants, &progress).await {
        Ok(checksum) => {
            let report = progress.report(address, peer.domain().device(), checksum);
            rails::close_with(&peer, &Reply::Stored.encode()).await;
            Ok(report)
        }
        Err(cause) => {
            rails::close_with_reason(&peer, &cause.to_string()).await;
            Err(format!("{}; {after_failure}", progress.explain("receiving from", address, cause))
                .into())
        }
    }
}

async fn receive_all(
    peer: &Peer,
    file_len: u64,
    mut output: Output,
    grants: &mut VecDeque<PeerGrant>,
    progress: &Progress,
) -> Result<u32> {
    let (window, mut ungranted) = (window(peer)?, chunks(file_len));
    let next = async || -> Result<_> { Ok(peer.recv().await?.ok_or("the sender went away")?) };
    for range in chunks(file_len) {
        for range in ungranted.by_ref().take(SLOTS as usize - grants.len()) {
            let grant = peer.grant(&window, range, Access::WRITE).await?;
            peer.send(&grant.remote().to_bytes()).await?;
            grants.push_back(grant);
        }
        if !next().await?.is_empty() {
            return Err("the sender sent something other than a chunk".into());
        }
        grants.pop_front().expect("the chunk was granted").revoke().await?;
        let (window, len) = (window.clone(), range.len());
        let storing = move || {
            window.with_bytes(range, |bytes| output.write(bytes)).map(|it| it.map(|()| output))
        };
        output = spawn_blocking(storing).await???;
        progress.advance(len);
    }
    let checksum =
        u32::from_be_bytes(next().await?.try_into().map_err(|_| "the sender sent no checksum")?);
    spawn_blocking(move || output.commit(checksum)).await??;
    Ok(checksum)
}
