//! How a future waits for something that a drain brings about.

use std::task::Poll;

use super::drain::CompletionQueueState;

/// Counts a future as a waiter of the driver, from when it first has to wait until it is dropped.
pub(super) struct Waiter<'a> {
    queue: &'a CompletionQueueState,
    is_counted: bool,
}

impl<'a> Waiter<'a> {
    #[inline]
    pub fn new(queue: &'a CompletionQueueState) -> Self {
        Self { queue, is_counted: false }
    }

    /// Tries `check` at once, again after draining, and again after `register` has stored a waker.
    /// Only then does it ask the driver to watch the queue.
    #[inline]
    pub fn poll<T>(&mut self, check: impl Fn() -> Option<T>, register: impl FnOnce()) -> Poll<T> {
        if let Some(value) = check() {
            return Poll::Ready(value);
        }
        self.queue.drain_or_kick();
        if let Some(value) = check() {
            return Poll::Ready(value);
        }
        register();
        if let Some(value) = check() {
            return Poll::Ready(value);
        }
        self.sleep();
        Poll::Pending
    }

    /// [Starts waiting](Self::start_waiting), and tells the driver that a task is held up by it.
    #[inline]
    pub fn sleep(&mut self) {
        if !self.is_counted {
            self.queue.busy_poll.on_sleep();
        }
        self.start_waiting();
    }

    #[inline]
    pub fn start_waiting(&mut self) {
        if !std::mem::replace(&mut self.is_counted, true) {
            self.queue.driver.add_waiter();
        }
    }
}

impl Drop for Waiter<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.is_counted {
            self.queue.driver.remove_waiter();
        }
    }
}
