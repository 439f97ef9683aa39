//! A body that has been announced, and reading it.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use rdma_async::{LocalMemory, Page, RemoteRegion, Storage, Transfer};
use tokio::time::Instant;

use super::budget::Charge;
use super::shared::{Command, READ_LEN, READS_IN_FLIGHT, Shared};
use super::spare::Block;
use crate::body::within;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{CallId, Payload};

/// A body whose length is known, and whose receiver chooses where it goes. A server gets one by
/// taking a `Request<Incoming>`, and a client from [`Call::incoming`](crate::Call::incoming).
///
/// A large body is still in the sender's memory, which is held until this is read or dropped.
/// Dropping it moves no byte. A client must not wait long: after the server's `stall_timeout`, the
/// server ends the connection.
///
/// # Examples
///
/// ```
/// use rdma_async::{LocalMemory, Mapping};
/// use rdma_rpc::{Client, Result};
///
/// /// Loads a block to `offset` in the cache, and returns its length.
/// async fn load(client: &Client, cache: &LocalMemory<Mapping>, offset: usize) -> Result<usize> {
///     let block = client.call(1, "block 7").incoming().await?;
///     block.read_into(cache, offset..).await
/// }
/// ```
pub struct Incoming {
    place: Place,
    deadline: Option<Instant>,
}

enum Place {
    Here(Bytes),
    Remote(Remote),
}

/// A body in the peer's memory. Dropping this releases it.
struct Remote {
    shared: Arc<Shared>,
    id: CallId,
    region: RemoteRegion,
    may_be_reading: bool,
}

/// The memory that a body is read into. It holds the charge, so that the memory counts for as long
/// as the device has it, even after a cancellation.
struct Destination(Block, Charge);

impl AsMut<[u8]> for Destination {
    fn as_mut(&mut self) -> &mut [u8] {
        self.0.as_mut()
    }
}

impl Incoming {
    /// The caller must check the length against the agreed limit before anybody reads the body.
    pub(crate) fn new(shared: &Arc<Shared>, id: CallId, body: Payload<&[u8]>) -> Self {
        match body {
            Payload::Inline(bytes) => Self::arrived(Bytes::copy_from_slice(bytes)),
            Payload::Remote(region) => {
                let remote = Remote { shared: shared.clone(), id, region, may_be_reading: false };
                Self { place: Place::Remote(remote), deadline: None }
            }
        }
    }

    pub(crate) fn arrived(bytes: Bytes) -> Self {
        Self { place: Place::Here(bytes), deadline: None }
    }

    pub(crate) fn with_deadline(self, deadline: Option<Instant>) -> Self {
        Self { deadline, ..self }
    }

    pub(crate) fn has_arrived(&self) -> bool {
        matches!(self.place, Place::Here(_))
    }

    /// The body must have arrived.
    pub(crate) fn into_arrived(self) -> Bytes {
        match self.place {
            Place::Here(bytes) => bytes,
            Place::Remote(_) => unreachable!("a remote body is read before it is handed on"),
        }
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        match &self.place {
            Place::Here(bytes) => bytes.len(),
            Place::Remote(remote) => remote.len(),
        }
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Reads the body into new memory, waiting its turn while `max_bytes` are being read.
    ///
    /// # Errors
    ///
    /// [`Memory`](ErrorKind::Memory) if that memory cannot be registered,
    /// [`TimedOut`](ErrorKind::TimedOut) at the call's deadline, and
    /// [`ConnectionLost`](ErrorKind::ConnectionLost).
    ///
    /// # Cancel safety
    ///
    /// Cancelling discards the body, and harms no other call.
    pub async fn bytes(self) -> Result<Bytes> {
        Ok(self.charged_bytes().await?.0)
    }

    /// Like [`bytes`](Self::bytes), but a large body counts as held until its charge is dropped.
    pub(crate) async fn charged_bytes(self) -> Result<(Bytes, Option<Charge>)> {
        let mut remote = match self.place {
            Place::Here(bytes) => return Ok((bytes, None)),
            Place::Remote(remote) => remote,
        };
        let read = async move {
            let len = remote.len();
            let charge = remote.shared.budget.reserve_reading(len).await;
            let memory = remote.shared.register(Destination(Block::new(len), charge), len).await?;
            remote.read(&memory, 0).await?;
            let released = memory.release().await.map_err(|it| Error::memory(it.into()));
            released.map(|Destination(block, charge)| (Bytes::from_owner(block), Some(charge)))
        };
        until(self.deadline, Box::pin(read)).await
    }

    /// Reads the body to the start of `range` in `memory`, and returns its length. A large body
    /// goes there without a copy. The memory must be in the connection's protection domain.
    ///
    /// # Errors
    ///
    /// [`TooLarge`](ErrorKind::TooLarge) if the body is longer than the range.
    /// [`Memory`](ErrorKind::Memory) if the range is not within the memory or is in use, or if the
    /// memory is a GPU's and the body came in a message. Otherwise as for [`bytes`](Self::bytes).
    ///
    /// # Cancel safety
    ///
    /// Part of the body may have been written, and up to 1 MiB more may follow. Those bytes refuse
    /// any other use until the memory has [settled](LocalMemory::settled).
    pub async fn read_into<T: Storage>(
        self,
        memory: &LocalMemory<T>,
        range: impl RangeBounds<usize>,
    ) -> Result<usize> {
        let (range, len) = (within(range, memory.len())?, self.len());
        if len > range.len() {
            let text = format!("a body of {len} bytes does not fit a range of {}", range.len());
            return Err(Error::new(ErrorKind::TooLarge, text));
        }
        match self.place {
            Place::Here(bytes) if bytes.is_empty() => {}
            Place::Here(bytes) => memory
                .with_bytes_mut(range.start..range.start + len, |it| it.copy_from_slice(&bytes))
                .map_err(Error::memory)?,
            Place::Remote(mut remote) => {
                until(self.deadline, remote.read(memory, range.start)).await?;
            }
        }
        Ok(len)
    }
}

async fn until<T>(deadline: Option<Instant>, read: impl Future<Output = Result<T>>) -> Result<T> {
    let Some(deadline) = deadline else { return read.await };
    tokio::time::timeout_at(deadline, read).await.unwrap_or_else(|_| Err(Error::timed_out()))
}

impl Remote {
    fn len(&self) -> usize {
        self.region.len().try_into().unwrap_or(usize::MAX)
    }

    /// The connection's bodies take turns READ by READ, since the semaphore is fair.
    async fn read<T: Storage>(&mut self, memory: &LocalMemory<T>, start: usize) -> Result<()> {
        self.may_be_reading = true;
        let (shared, region, len) = (&*self.shared, self.region, self.len());
        let read_at = |offset: usize| async move {
            let turn = shared.reads.acquire().await;
            let page = Page::new(start + offset, offset as u64, READ_LEN.min(len - offset));
            let read = Transfer::read(memory, region).pages([page]).over([&shared.pair]).await;
            drop(turn);
            // On a fast link, READs can finish as quickly as they are posted. Without this, the
            // whole body could then move in one poll, while the thread's other tasks waited.
            if len - offset > READS_IN_FLIGHT * READ_LEN {
                tokio::task::yield_now().await;
            }
            read
        };
        let offsets = stream::iter((0..len).step_by(READ_LEN)).map(Ok);
        let read = offsets.try_for_each_concurrent(READS_IN_FLIGHT, read_at).await;
        read.map_err(|failure| shared.explain(failure.into()))?;
        self.may_be_reading = false;
        Ok(())
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.shared.push(Command::Release { id: self.id, may_be_reading: self.may_be_reading });
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Incoming").field("len", &self.len()).finish()
    }
}
