//! The part of a completion queue that links fill.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::time::SystemTime;

use crossbeam_queue::ArrayQueue;

use crate::error::Result;
use crate::event_fd::EventFd;
use crate::work::{Fields, RawCompletion};

/// Reads the clock that the kernel stamps packets with, in nanoseconds.
pub(crate) fn read_clock() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

/// A link adds completions in three steps, so that only the lock-free [`push`](Self::push) runs
/// under the lock that keeps them in order: [`time`](Self::time) comes before it locks, and
/// [`notify`](Self::notify) after it unlocks.
pub(crate) struct CompletionRing {
    completions: ArrayQueue<RawCompletion>,
    pub fields: Fields,
    /// The next completion is to make `event` readable.
    is_armed: AtomicBool,
    /// The queue is being polled, and its poller will find what is added without an event.
    is_polling: AtomicBool,
    is_signalled: AtomicBool,
    event: EventFd,
}

impl CompletionRing {
    pub fn new(capacity: usize, fields: Fields) -> Result<Self> {
        let (completions, event) = (ArrayQueue::new(capacity), EventFd::new()?);
        let [is_armed, is_polling, is_signalled] = Default::default();
        Ok(Self { completions, fields, is_armed, is_polling, is_signalled, event })
    }

    #[inline]
    pub fn wants_times(&self) -> bool {
        self.fields.intersects(Fields::TIMESTAMP | Fields::WALL_CLOCK)
    }

    /// The time for completions that have none from the kernel, if the queue wants times.
    #[inline]
    pub fn time(&self) -> Option<u64> {
        self.wants_times().then(read_clock)
    }

    #[inline]
    pub fn push(&self, mut completion: RawCompletion, time: Option<u64>) {
        let report = &mut completion.report;
        if let Some(time) = time.map(|time| report.ticks().unwrap_or(time)) {
            report.set_ticks(time);
            report.set_wall_clock(time);
        }
        report.keep_only(self.fields);
        // This cannot fail: each queue pair has reserved room for all that it can have in flight.
        let _ = self.completions.push(completion);
    }

    /// Wakes a sleeper for the completions that have been pushed.
    #[inline]
    pub fn notify(&self) {
        // This pairs with the fences in `arm` and `while_polling`: either this thread sees their
        // change to a flag, or their next look at the ring sees the completions.
        fence(Ordering::SeqCst);
        if !self.is_polling.load(Ordering::Relaxed) {
            self.signal_if_armed();
        }
    }

    /// Pushes and notifies, for a caller that holds no lock.
    pub fn complete(&self, completion: RawCompletion) {
        self.push(completion, self.time());
        self.notify();
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.completions.len()
    }

    #[inline]
    pub fn pop(&self) -> Option<RawCompletion> {
        self.completions.pop()
    }

    /// Runs `poll`, during which completions raise no event. The caller must pop afterwards.
    #[inline]
    pub fn while_polling<T>(&self, poll: impl FnOnce() -> T) -> T {
        self.is_polling.store(true, Ordering::Relaxed);
        let result = poll();
        self.is_polling.store(false, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        result
    }

    pub fn arm(&self) {
        if self.is_signalled.swap(false, Ordering::Acquire) {
            self.event.clear();
        }
        self.is_armed.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    pub fn disarm(&self) {
        self.is_armed.store(false, Ordering::Relaxed);
    }

    pub fn signal_if_armed(&self) {
        if self.is_armed.load(Ordering::Relaxed) && self.is_armed.swap(false, Ordering::Relaxed) {
            self.signal();
        }
    }

    pub fn signal(&self) {
        self.event.signal();
        self.is_signalled.store(true, Ordering::Release);
    }
}

impl AsFd for CompletionRing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}
