//! A value that is set once, and that any number of tasks can wait for.

use std::future::poll_fn;
use std::task::Poll;

use super::Notify;
use super::primitive::OnceLock;

pub(crate) struct Latch<T> {
    value: OnceLock<T>,
    was_set: Notify,
}

impl<T> Latch<T> {
    pub fn new() -> Self {
        Self { value: OnceLock::new(), was_set: Notify::default() }
    }

    #[inline]
    pub fn get(&self) -> Option<&T> {
        self.value.get()
    }

    /// Sets the value, unless it has been set before. Returns whether this call set it.
    pub fn set(&self, value: T) -> bool {
        let is_first = self.value.set(value).is_ok();
        self.was_set.notify_all();
        is_first
    }

    /// Waits for the value. Cancelling changes nothing.
    pub async fn wait(&self) -> &T {
        let mut notified = self.was_set.notified();
        poll_fn(|cx| {
            notified.register(cx.waker());
            self.get().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
