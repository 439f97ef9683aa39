//! Connections that share a receive queue and their buffers.
//!
//! ```text
//! shared receive queue --> dispatcher task --by queue pair number--> a connection's inbox --> recv
//!          ^                     |
//!          +-- reposts from the group's pool
//! ```

mod dispatcher;
mod inbox;

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use rdma_core::{
    BufferPool, CompletionQueueOptions, Error, ErrorKind, ProtectionDomain, QueuePairOptions,
    Result, Wait,
};
use tokio::runtime::{Handle, Id};
use tokio::sync::{mpsc, oneshot};

use self::dispatcher::{Join, dispatch};
pub(crate) use self::inbox::Inbox;
use crate::linger::alongside_streams;
use crate::queue::{CompletionQueue, QueuePair, SharedReceiveQueue, default_capacity};
use crate::task::{Task, shutdown_error};

/// What all clones of options with `shared_receives` have in common.
pub(crate) struct SharedReceives {
    pub depth: usize,
    groups: Mutex<Vec<Arc<Group>>>,
}

/// The connections of one shared receive queue. They are also on one completion queue, so a further
/// group is made when that has no room left.
pub(crate) struct Group {
    runtime: Id,
    sharing: Sharing,
    queue: CompletionQueue,
    receives: SharedReceiveQueue,
    pub outgoing: BufferPool,
    joins: mpsc::UnboundedSender<Join>,
    _dispatcher: Task,
}

/// What connections must agree on to be in one group.
#[derive(PartialEq)]
pub(crate) struct Sharing {
    pub domain: ProtectionDomain,
    pub queue: Option<CompletionQueue>,
    pub wait: Wait,
    pub max_message_size: usize,
    pub buffer_limit: usize,
}

/// A connection's place in its group. Dropping it ends the connection, and so frees the place.
pub(crate) struct Member {
    pub inbox: Arc<Inbox>,
    pub group: Arc<Group>,
}

impl SharedReceives {
    pub fn new(depth: usize) -> Self {
        Self { depth, groups: Mutex::default() }
    }

    /// Makes a queue pair, and waits until its messages will be dispatched to it.
    pub async fn join(
        &self,
        sharing: Sharing,
        settings: QueuePairOptions,
    ) -> Result<(QueuePair, Member)> {
        let (pair, group) = self.queue_pair(sharing, settings.receive_depth(self.depth))?;
        let inbox = Arc::new(Inbox::new(pair.as_ref().clone(), group.sharing.buffer_limit));
        let (member, (done, has_joined)) = (Member { inbox, group }, oneshot::channel());
        let _ = member.group.joins.send(Join { inbox: member.inbox.clone(), done });
        match has_joined.await {
            Ok(()) => Ok((pair, member)),
            Err(_) => Err(member.group.receives.error().unwrap_or_else(shutdown_error)),
        }
    }

    fn queue_pair(
        &self,
        sharing: Sharing,
        settings: QueuePairOptions,
    ) -> Result<(QueuePair, Arc<Group>)> {
        let (runtime, room) = (Handle::current().id(), settings.clone().receive_depth(0).room());
        // The lock is held until the queue pair exists, so that nobody else takes its room.
        let mut groups = self.groups.lock().unwrap_or_else(PoisonError::into_inner);
        groups.retain(|group| !group.joins.is_closed());
        let alike = || groups.iter().filter(|it| it.runtime == runtime && it.sharing == sharing);
        let group = match alike().find(|it| sharing.queue.is_some() || it.queue.room() >= room) {
            Some(group) => group.clone(),
            None => {
                let queue = self.completion_queue(&sharing, alike().count(), room)?;
                groups.push_mut(Arc::new(Group::start(sharing, queue, self.depth)?)).clone()
            }
        };
        Ok((group.receives.queue_pair(&settings)?, group))
    }

    /// The completion queue for a group that comes after `earlier` full ones.
    fn completion_queue(
        &self,
        sharing: &Sharing,
        earlier: usize,
        room: usize,
    ) -> Result<CompletionQueue> {
        let device = sharing.domain.device();
        // Each group posts receives of its own, so this skips the smallest of the usual sizes.
        let capacity = default_capacity(device, earlier + 1, 2 * (self.depth + room));
        let options = CompletionQueueOptions::new().capacity(capacity).wait(sharing.wait);
        sharing.queue.clone().map_or_else(|| CompletionQueue::new(device, &options), Ok)
    }
}

impl fmt::Debug for SharedReceives {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.depth.fmt(f)
    }
}

impl Group {
    fn start(sharing: Sharing, queue: CompletionQueue, depth: usize) -> Result<Self> {
        let (domain, size) = (&sharing.domain, sharing.max_message_size);
        // A pool's limit allows a few buffers for each connection that the completion queue has
        // room for, and beyond those, for several connections that use all that they may.
        let limit = (queue.room() / 4 + 8 * (sharing.buffer_limit + depth)).min(1 << 20);
        let incoming = BufferPool::growing(domain, size, depth, limit)?;
        let outgoing = BufferPool::growing(domain, size, 0, limit)?;
        let settings = QueuePairOptions::new().receive_depth(depth);
        let receives = SharedReceiveQueue::with_queue(domain, &queue, &settings)?;
        let (joins, joining) = mpsc::unbounded_channel();
        let dispatcher = dispatch(rdma_core::ReceiveQueue::clone(&receives), incoming, joining);
        let _dispatcher = Task::spawn(alongside_streams(dispatcher));
        let runtime = Handle::current().id();
        Ok(Self { runtime, sharing, queue, receives, outgoing, joins, _dispatcher })
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let message = "the connection was closed at this end";
        self.inbox.pair.fail(Error::new(ErrorKind::Disconnected, message));
    }
}
