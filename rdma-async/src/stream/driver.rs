//! Decides who runs a stream's pump.
//!
//! Usually that is the stream's own task. But flushed bytes must leave even if that task cannot
//! run, so three others take turns as well: `flush` itself, the flusher thread while the runtime is
//! blocked, and the thread that shuts the runtime down.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, TryLockError};
use std::task::{Context, Poll, Waker};

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::task::coop::unconstrained;

use super::pump::Pump;
use super::shared::Shared;
use crate::linger::{Group, Guarded, LINGER_LIMIT, Linger};
use crate::{Error, ErrorKind};

pub(super) struct Driver {
    pub shared: Arc<Shared>,
    /// Nobody waits for this lock while the stream works: whoever holds it is running the pump.
    state: Mutex<State>,
    /// How often the task has run the pump, which shows whether the runtime is responsive.
    pub task_turns: AtomicU64,
    /// Whether the flusher thread has the stream on its list.
    pub is_with_flusher: AtomicBool,
}

struct State {
    /// `None` once the pump has ended.
    pump: Option<BoxFuture<'static, ()>>,
    /// The pump is always polled with its task's waker, so that events go on waking the task.
    task: Waker,
}

impl Driver {
    /// Starts the stream's task.
    pub fn start(shared: Arc<Shared>, pump: Pump) -> Arc<Self> {
        let state = State { pump: Some(pump.run().boxed()), task: Waker::noop().clone() };
        let (task_turns, is_with_flusher) = Default::default();
        let driver = Arc::new(Self { shared, state: state.into(), task_turns, is_with_flusher });
        let task = StreamTask { driver: driver.clone(), group: Group::current() };
        task.group.insert(&driver);
        tokio::spawn(Guarded::new(task.run(), Arc::default()));
        driver
    }

    /// Posts what has been written, without looking for arrivals.
    pub fn send_now(&self) {
        self.turn_for_task(true);
    }

    /// Runs the pump once in place of its task.
    pub fn turn(&self) {
        self.turn_for_task(false);
    }

    fn turn_for_task(&self, only_send: bool) {
        let Ok(mut state) = self.state.try_lock() else { return };
        let State { pump: Some(pump), task } = &mut *state else { return };
        self.shared.only_send.store(only_send, Ordering::Relaxed);
        // The cooperative budget of whichever task is calling has nothing to do with the pump.
        if unconstrained(pump).poll_unpin(&mut Context::from_waker(task)).is_ready() {
            task.wake_by_ref();
            state.pump = None;
        }
    }

    fn poll_in_task(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut state = match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(_)) => return Poll::Ready(()),
            // The other thread's turn may already have passed whatever woke this task.
            Err(TryLockError::WouldBlock) => {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
        };
        self.task_turns.store(self.task_turns.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        self.shared.only_send.store(false, Ordering::Relaxed);
        state.task.clone_from(cx.waker());
        let polled = state.pump.as_mut().map_or(Poll::Ready(()), |pump| pump.poll_unpin(cx));
        polled.map(|()| state.pump = None)
    }

    /// Dropping the pump answers both halves.
    fn stop(&self) {
        let pump = self.state.lock().unwrap_or_else(PoisonError::into_inner).pump.take();
        drop(pump);
    }
}

impl Linger for Driver {
    fn is_unfinished(&self) -> bool {
        let shared = &*self.shared;
        let is_undelivered = shared.delivered() < shared.flushed.load(Ordering::Acquire);
        !shared.has_stopped() && (is_undelivered || shared.written.get().is_some())
    }

    fn linger(&self) -> u64 {
        self.shared.runtime_is_gone.store(true, Ordering::Relaxed);
        self.turn();
        if self.shared.has_stopped() {
            self.shared.connection.disconnect();
        }
        self.shared.delivered()
    }
}

/// However the task ends, the pump ends with it.
struct StreamTask {
    driver: Arc<Driver>,
    group: Arc<Group>,
}

impl StreamTask {
    async fn run(self) {
        let (driver, shared) = (&*self.driver, &*self.driver.shared);
        let mut limit = pin!(None);
        poll_fn(|cx| {
            if driver.poll_in_task(cx).is_ready() {
                return Poll::Ready(());
            }
            if limit.is_none() && shared.is_abandoned() {
                limit.set(Some(tokio::time::sleep(LINGER_LIMIT)));
            }
            limit.as_mut().as_pin_mut().map_or(Poll::Pending, |limit| limit.poll(cx))
        })
        .await;
        // If the pump ended by itself, it has given the queue pair a cause, which stands.
        let gave_up = Error::new(ErrorKind::Disconnected, "the stream gave up on its connection");
        shared.connection.queue_pair().fail(gave_up);
        driver.stop();
        let _ = shared.connection.close().await;
    }
}

impl Drop for StreamTask {
    fn drop(&mut self) {
        self.group.remove(&self.driver);
        self.driver.stop();
    }
}
