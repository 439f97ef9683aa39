//! Lets byte streams deliver their last bytes when their runtime shuts down.
//!
//! Tokio drops a runtime's tasks in no fixed order, and on several threads at once. Dropping a
//! completion queue's task, or a connection's, stops the streams that depend on it. So every task
//! of this crate is wrapped in a [`LingerGuard`]. The first guard that the runtime drops polls all
//! of the runtime's streams until they are done, and the others wait for it.

use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::runtime::{Handle, Id};
use tokio::task::coop::unconstrained;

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
pub(crate) struct RuntimeStreams {
    /// The keys are the streams' addresses in memory.
    streams: Mutex<HashMap<usize, Arc<dyn Linger>>>,
    lingered: Once,
}

impl RuntimeStreams {
    /// The streams of the current runtime.
    pub fn current() -> Arc<Self> {
        static RUNTIMES: Mutex<Vec<(Id, Weak<RuntimeStreams>)>> = Mutex::new(Vec::new());
        let runtime = Handle::current().id();
        let mut runtimes = lock(&RUNTIMES);
        runtimes.retain(|(_, streams)| streams.strong_count() > 0);
        let known = runtimes.iter().find(|(id, _)| *id == runtime);
        known.and_then(|(_, streams)| streams.upgrade()).unwrap_or_else(|| {
            let streams = Arc::new(Self { streams: Mutex::default(), lingered: Once::new() });
            runtimes.push((runtime, Arc::downgrade(&streams)));
            streams
        })
    }

    pub fn insert(&self, stream: &Arc<impl Linger + 'static>) {
        lock(&self.streams).insert(Arc::as_ptr(stream).addr(), stream.clone());
    }

    pub fn remove(&self, stream: &Arc<impl Linger>) {
        lock(&self.streams).remove(&Arc::as_ptr(stream).addr());
    }

    fn linger(&self) {
        let streams = Vec::from_iter(lock(&self.streams).values().cloned());
        let start = Instant::now();
        let (mut progress, mut last_progress) = (0, start);
        while streams.iter().any(|stream| stream.is_unfinished()) {
            if last_progress.elapsed() > STALL_LIMIT || start.elapsed() > LINGER_LIMIT {
                log::warn!("the runtime shut down before a byte stream's peer had taken it all");
                return;
            }
            // Finished streams are polled too, since they may be the peers of unfinished ones.
            let total = streams.iter().map(|stream| stream.linger()).sum();
            if std::mem::replace(&mut progress, total) != total {
                last_progress = Instant::now();
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}

/// A task that is dropped by a runtime's shutdown only after the runtime's streams have lingered.
pub(crate) struct LingerGuard {
    task: Pin<Box<dyn Future<Output = ()> + Send>>,
    streams: Arc<RuntimeStreams>,
    /// False once the task has returned or panicked.
    is_pending: bool,
    /// Set by the task's owner before it aborts the task, which is not a shutdown.
    is_aborted: Arc<AtomicBool>,
}

impl LingerGuard {
    pub fn new(
        task: impl Future<Output = ()> + Send + 'static,
        is_aborted: Arc<AtomicBool>,
    ) -> Self {
        let streams = RuntimeStreams::current();
        Self { task: Box::pin(task), streams, is_pending: true, is_aborted }
    }
}

impl Future for LingerGuard {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.is_pending = false;
        let polled = self.task.as_mut().poll(cx);
        self.is_pending = polled.is_pending();
        polled
    }
}

impl Drop for LingerGuard {
    fn drop(&mut self) {
        if self.is_pending && !self.is_aborted.load(Ordering::Acquire) {
            self.streams.lingered.call_once_force(|_| self.streams.linger());
        }
    }
}

/// Runs `task`, which streams may depend on for their messages, and has it polled while they
/// linger. It must not use tokio's timers or reactor, which have stopped by then.
pub(crate) async fn alongside_streams(task: impl Future<Output = ()> + Send + 'static) {
    struct Helper(Mutex<Option<BoxFuture<'static, ()>>>);

    impl Helper {
        fn poll(&self, cx: &mut Context<'_>) -> Poll<()> {
            let mut task = lock(&self.0);
            task.as_mut().map_or(Poll::Ready(()), |it| it.poll_unpin(cx)).map(|()| *task = None)
        }
    }

    impl Linger for Helper {
        fn is_unfinished(&self) -> bool {
            false
        }

        fn linger(&self) -> u64 {
            let _ = self.poll(&mut Context::from_waker(Waker::noop()));
            0
        }
    }

    struct Registration(Arc<RuntimeStreams>, Arc<Helper>);

    impl Drop for Registration {
        fn drop(&mut self) {
            self.0.remove(&self.1);
        }
    }

    let helper = Arc::new(Helper(Mutex::new(Some(unconstrained(task).boxed()))));
    let registration = Registration(RuntimeStreams::current(), helper);
    registration.0.insert(&registration.1);
    poll_fn(|cx| registration.1.poll(cx)).await;
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
