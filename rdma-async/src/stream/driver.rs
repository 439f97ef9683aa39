//! Decides who polls a stream's I/O loop.
//!
//! Usually that is the stream's own task. But flushed bytes must be sent even if that task cannot
//! run, so three others may poll it as well: `flush` itself, the flusher thread while the runtime
//! is blocked, and the thread that shuts the runtime down.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, TryLockError};
use std::task::{Context, Poll, Waker};

use futures::FutureExt;
use futures::future::BoxFuture;
use rdma_core::{Error, ErrorKind};
use tokio::task::coop::unconstrained;

use super::io_loop::IoLoop;
use super::shared::Shared;
use crate::linger::{LINGER_LIMIT, Linger, LingerGuard, RuntimeStreams};
use crate::time::sleep;

pub(super) struct Driver {
    pub shared: Arc<Shared>,
    /// Whoever holds this lock is polling the I/O loop. So while the stream works, nobody needs to
    /// wait for it, and it is only ever tried.
    state: Mutex<State>,
    /// How often the task has polled the I/O loop, which shows whether the runtime is responsive.
    pub task_polls: AtomicU64,
    /// Whether the flusher thread has the stream on its list.
    pub is_registered: AtomicBool,
}

struct State {
    /// `None` once the I/O loop has ended.
    io_loop: Option<BoxFuture<'static, ()>>,
    /// The I/O loop is always polled with its task's waker, whoever polls it, so that later events
    /// still wake the task.
    task: Waker,
}

impl Driver {
    /// Starts the stream's task.
    pub fn start(shared: Arc<Shared>, io_loop: IoLoop) -> Arc<Self> {
        let state = State { io_loop: Some(io_loop.run().boxed()), task: Waker::noop().clone() };
        let (task_polls, is_registered) = Default::default();
        let driver = Arc::new(Self { shared, state: state.into(), task_polls, is_registered });
        let task = StreamTask { driver: driver.clone(), streams: RuntimeStreams::current() };
        task.streams.insert(&driver);
        tokio::spawn(LingerGuard::new(task.run(), Arc::default()));
        driver
    }

    /// Posts what has been written, without polling for receives.
    pub fn send_now(&self) {
        self.poll_outside_task(true);
    }

    /// Polls the I/O loop once on behalf of its task.
    pub fn poll_once(&self) {
        self.poll_outside_task(false);
    }

    fn poll_outside_task(&self, only_send: bool) {
        let Ok(mut state) = self.state.try_lock() else { return };
        let State { io_loop: Some(io_loop), task } = &mut *state else { return };
        self.shared.only_send.store(only_send, Ordering::Relaxed);
        // The I/O loop must not be stopped by the cooperative budget of whichever task is calling.
        if unconstrained(io_loop).poll_unpin(&mut Context::from_waker(task)).is_ready() {
            task.wake_by_ref();
            state.io_loop = None;
        }
    }

    fn poll_in_task(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut state = match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(_)) => return Poll::Ready(()),
            // Another thread is polling, but may already have missed the event that woke this task.
            // So try again.
            Err(TryLockError::WouldBlock) => {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
        };
        self.task_polls.store(self.task_polls.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        self.shared.only_send.store(false, Ordering::Relaxed);
        state.task.clone_from(cx.waker());
        let polled =
            state.io_loop.as_mut().map_or(Poll::Ready(()), |io_loop| io_loop.poll_unpin(cx));
        polled.map(|()| state.io_loop = None)
    }

    /// Drops the I/O loop, which ends both directions and wakes both halves.
    fn stop(&self) {
        let io_loop = self.state.lock().unwrap_or_else(PoisonError::into_inner).io_loop.take();
        drop(io_loop);
    }
}

impl Linger for Driver {
    fn is_unfinished(&self) -> bool {
        let shared = &*self.shared;
        let is_undelivered = shared.delivered() < shared.flushed.load(Ordering::Acquire);
        !shared.has_stopped() && (is_undelivered || shared.written.get().is_some())
    }

    fn linger(&self) -> u64 {
        self.shared.is_shutting_down.store(true, Ordering::Relaxed);
        self.poll_once();
        if self.shared.has_stopped() {
            self.shared.connection.disconnect();
        }
        self.shared.delivered()
    }
}

/// The stream's task. Dropping it stops the I/O loop, even if the task panicked or was aborted.
struct StreamTask {
    driver: Arc<Driver>,
    streams: Arc<RuntimeStreams>,
}

impl StreamTask {
    async fn run(self) {
        let (driver, shared) = (&*self.driver, &*self.driver.shared);
        let mut limit = pin!(None);
        poll_fn(|cx| {
            if driver.poll_in_task(cx).is_ready() {
                return Poll::Ready(());
            }
            if limit.is_none() && shared.is_orphaned() {
                limit.set(Some(sleep(LINGER_LIMIT)));
            }
            limit.as_mut().as_pin_mut().map_or(Poll::Pending, |limit| limit.poll(cx))
        })
        .await;
        // This error is seen only if the linger limit has passed. If the I/O loop ended by itself,
        // the queue pair keeps the cause that it already has.
        let gave_up = Error::new(ErrorKind::Disconnected, "the stream gave up on its connection");
        shared.connection.queue_pair().fail(gave_up);
        driver.stop();
        let _ = shared.connection.close().await;
    }
}

impl Drop for StreamTask {
    fn drop(&mut self) {
        self.streams.remove(&self.driver);
        self.driver.stop();
    }
}
