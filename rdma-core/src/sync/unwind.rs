//! Keeps a panic in a waker, a log subscriber or a destructor away from unrelated work.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::Waker;

/// Runs someone else's code, and carries on if it panics. The panic hook has reported that.
#[inline]
pub(crate) fn contain_panic(code: impl FnOnce()) {
    if let Err(payload) = catch_unwind(AssertUnwindSafe(code)) {
        // The payload's destructor is someone else's code too.
        let _ = catch_unwind(AssertUnwindSafe(|| drop(payload))).map_err(std::mem::forget);
    }
}

/// Wakes a task on behalf of a caller that has more to wake, or that must not panic.
#[inline]
pub(crate) fn wake(waker: impl Into<Option<Waker>>) {
    if let Some(waker) = waker.into() {
        contain_panic(|| waker.wake());
    }
}
