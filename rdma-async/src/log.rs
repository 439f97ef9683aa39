//! The `tracing` macros, changed so that a subscriber's panic does not reach the code that logs.
//!
//! Much of that code runs in background tasks, on which many connections depend.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs a user's code, and carries on if it panics. The panic hook has already reported that.
pub(crate) fn contain_panic(code: impl FnOnce()) {
    if let Err(payload) = catch_unwind(AssertUnwindSafe(code)) {
        // The payload's destructor is the user's code too.
        let _ = catch_unwind(AssertUnwindSafe(|| drop(payload))).map_err(std::mem::forget);
    }
}

macro_rules! debug {
    ($($arguments:tt)*) => { $crate::log::contain_panic(|| tracing::debug!($($arguments)*)) };
}

// The name `warn` alone would be ambiguous with the built-in attribute.
macro_rules! warning {
    ($($arguments:tt)*) => { $crate::log::contain_panic(|| tracing::warn!($($arguments)*)) };
}

macro_rules! error {
    ($($arguments:tt)*) => { $crate::log::contain_panic(|| tracing::error!($($arguments)*)) };
}

pub(crate) use {debug, error, warning as warn};
