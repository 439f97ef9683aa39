//! Lets byte streams deliver their last bytes when their runtime shuts down.
//!
//! Tokio drops a runtime's tasks in no fixed order, and on several threads at once. Dropping the
//! task that drives a completion queue, or the one that supervises a connection, stops the streams
//! that depend on it. So every task of this crate is [`Guarded`]: the first that the runtime drops
//! serves all of the runtime's streams until they are done, and the others wait for it.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::runtime::{Handle, Id};

use crate::log;

/// Lingering ends when no stream has made progress for this long.
const STALL_LIMIT: Duration = Duration::from_secs(5);
/// The longest that a stream goes on delivering after it was dropped, or its runtime shut down.
pub(crate) const LINGER_LIMIT: Duration = Duration::from_secs(30);
/// The runtime's reactor is no longer running, so the streams are polled at this interval.
const POLL_INTERVAL: Duration = Duration::from_micros(200);

/// Something that may owe its peer messages when its runtime shuts down.
pub(crate) trait Linger: Send + Sync {
    /// Whether shutting down now would lose something.
    fn is_unfinished(&self) -> bool;

    /// Sends and receives what it can without blocking. Returns a count that grows with progress.
    fn linger(&self) -> u64;
}

/// The streams of one runtime.
pub(crate) struct Group {
    /// The keys are the members' addresses.
    members: Mutex<HashMap<usize, Arc<dyn Linger>>>,
    lingered: Once,
}

impl Group {
    /// The group of the current runtime.
    pub fn current() -> Arc<Self> {
        static GROUPS: Mutex<Vec<(Id, Weak<Group>)>> = Mutex::new(Vec::new());
        let runtime = Handle::current().id();
        let mut groups = lock(&GROUPS);
        groups.retain(|(_, group)| group.strong_count() > 0);
        let known = groups.iter().find(|(id, _)| *id == runtime);
        known.and_then(|(_, group)| group.upgrade()).unwrap_or_else(|| {
            let group = Arc::new(Self { members: Mutex::default(), lingered: Once::new() });
            groups.push((runtime, Arc::downgrade(&group)));
            group
        })
    }

    pub fn insert(&self, member: &Arc<impl Linger + 'static>) {
        lock(&self.members).insert(Arc::as_ptr(member).addr(), member.clone());
    }

    pub fn remove(&self, member: &Arc<impl Linger>) {
        lock(&self.members).remove(&Arc::as_ptr(member).addr());
    }

    fn linger(&self) {
        let members = Vec::from_iter(lock(&self.members).values().cloned());
        let start = Instant::now();
        let (mut progress, mut last_progress) = (0, start);
        while members.iter().any(|member| member.is_unfinished()) {
            if last_progress.elapsed() > STALL_LIMIT || start.elapsed() > LINGER_LIMIT {
                log::warn!("the runtime shut down before a byte stream's peer had taken it all");
                return;
            }
            // Finished members are polled too, since they may be the peers of unfinished ones.
            let total = members.iter().map(|member| member.linger()).sum();
            if std::mem::replace(&mut progress, total) != total {
                last_progress = Instant::now();
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}

/// A task that is dropped by a runtime's shutdown only after the runtime's streams have lingered.
pub(crate) struct Guarded {
    task: Pin<Box<dyn Future<Output = ()> + Send>>,
    group: Arc<Group>,
    /// False once the task has returned or panicked.
    is_pending: bool,
    /// Set by the task's owner before it aborts the task, which is not a shutdown.
    is_aborted: Arc<AtomicBool>,
}

impl Guarded {
    pub fn new(
        task: impl Future<Output = ()> + Send + 'static,
        is_aborted: Arc<AtomicBool>,
    ) -> Self {
        Self { task: Box::pin(task), group: Group::current(), is_pending: true, is_aborted }
    }
}

impl Future for Guarded {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.is_pending = false;
        let polled = self.task.as_mut().poll(cx);
        self.is_pending = polled.is_pending();
        polled
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        if self.is_pending && !self.is_aborted.load(Ordering::Acquire) {
            self.group.lingered.call_once_force(|_| self.group.linger());
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
