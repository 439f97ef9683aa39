//! The part of a session that calls and handlers hold, and through which they give it commands.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use bytes::Bytes;
use rdma_async::{LocalMemory, QueuePair, Storage};
use tokio::sync::Semaphore;

use super::budget::{Budget, Totals};
use super::messages::Greeted;
use super::offer::Offer;
use crate::error::{Error, ErrorKind, Result};
use crate::metrics::Metrics;
use crate::protocol::{CALL_OVERHEAD, CallId, Hello};
use crate::status::Status;
use crate::sync::{lock, register};

/// Large bodies move in READs of this length.
pub(super) const READ_LEN: usize = 256 << 10;
/// How many of those are in flight on a connection. Together they make the slice of 1 MiB for which
/// a small call may have to wait.
pub(super) const READS_IN_FLIGHT: usize = 4;

/// Registering more than this takes an adapter milliseconds, so it is done on a blocking thread.
const MAX_REGISTERED_INLINE: usize = 16 << 20;

pub(crate) struct Shared {
    pub pair: QueuePair,
    pub peer_addr: SocketAddr,
    pub agreed: Hello,
    pub budget: Arc<Budget>,
    pub metrics: Metrics,
    pub(super) reads: Semaphore,
    outbox: Mutex<Outbox>,
}

#[derive(Default)]
struct Outbox {
    /// An id has at most one command of each kind here, which bounds this.
    commands: Vec<Command>,
    driver: Option<Waker>,
    is_closed: bool,
}

pub(crate) enum Command {
    /// A handler has ended.
    Answer(CallId, Answer),
    /// A call has been dropped. `serial` tells it from a later call that has the same id.
    Cancel { id: CallId, serial: u64 },
    /// The peer's body is no longer needed, though READs of it may still be in flight.
    Release { id: CallId, may_be_reading: bool },
}

pub(crate) enum Answer {
    Inline(Bytes),
    Remote(Box<Offer>),
    Status(Status),
}

impl Shared {
    pub(super) fn new(greeted: &Greeted, totals: Option<Arc<Totals>>, metrics: &Metrics) -> Self {
        let Greeted { connection, agreed } = greeted;
        Self {
            pair: connection.queue_pair().clone(),
            peer_addr: connection.peer_addr(),
            agreed: *agreed,
            budget: Budget::new(agreed.max_bytes, totals, metrics.clone()),
            metrics: metrics.clone(),
            reads: Semaphore::new(READS_IN_FLIGHT),
            outbox: Mutex::default(),
        }
    }

    /// The longest body that travels in a message.
    pub fn max_inline(&self) -> usize {
        self.agreed.max_message_size - CALL_OVERHEAD
    }

    /// Refuses a body that is past the agreed limit. `what` is "request" or "reply".
    pub fn check_len(&self, what: &str, len: usize) -> Result<()> {
        check_len(what, len, self.agreed.max_body_size)
    }

    /// Gives the session a command, unless it has ended.
    pub fn push(&self, command: Command) {
        let mut outbox = lock(&self.outbox);
        if !outbox.is_closed {
            outbox.commands.push(command);
            let driver = outbox.driver.take();
            drop(outbox);
            driver.into_iter().for_each(Waker::wake);
        }
    }

    /// Moves the commands to `empty`, and arranges for `waker` to be woken by the next.
    pub(super) fn take_commands(&self, empty: &mut Vec<Command>, waker: &Waker) {
        let mut outbox = lock(&self.outbox);
        // This way the two lists take turns, and both have their capacity after the first few calls.
        if !outbox.commands.is_empty() {
            std::mem::swap(&mut outbox.commands, empty);
        }
        register(&mut outbox.driver, waker);
    }

    pub(super) fn close(&self) {
        let closed = Outbox { is_closed: true, ..Outbox::default() };
        // A command can own a user's memory, whose destructor must not run under the lock.
        let _old = std::mem::replace(&mut *lock(&self.outbox), closed);
    }

    /// Registers `storage`, whose length is `len`.
    pub(super) async fn register<T: Storage>(
        &self,
        storage: T,
        len: usize,
    ) -> Result<LocalMemory<T>> {
        let domain = self.pair.domain().clone();
        let register = move || domain.register(storage).map_err(|it| Error::memory(it.into()));
        if len <= MAX_REGISTERED_INLINE {
            return register();
        }
        let stopped = |_| Err(Error::new(ErrorKind::ConnectionLost, "the runtime has shut down"));
        tokio::task::spawn_blocking(register).await.unwrap_or_else(stopped)
    }

    /// The error for a grant or a READ that has failed, by the connection's fault or the memory's.
    pub(super) fn explain(&self, cause: rdma_async::Error) -> Error {
        self.pair.error().map_or_else(|| Error::memory(cause), Error::connection_lost)
    }
}

/// Refuses a body that is past `limit`. `what` is "request" or "reply".
pub(crate) fn check_len(what: &str, len: usize, limit: usize) -> Result<()> {
    if len <= limit {
        return Ok(());
    }
    let text = format!(
        "a {what} of {len} bytes is past the `max_body_size` of {limit}; raise that at both ends"
    );
    Err(Error::new(ErrorKind::TooLarge, text))
}
