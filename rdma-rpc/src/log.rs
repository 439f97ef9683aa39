//! Events and spans, changed so that a subscriber's panic does not reach the code that logs.
//!
//! Much of that code runs in a connection's task, on which many calls depend.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tracing::span::EnteredSpan;

/// Runs a user's code, and carries on if it panics. The panic hook has already reported that.
pub(crate) fn contain_panic<T>(code: impl FnOnce() -> T) -> Option<T> {
    let drop_payload = |payload| {
        // The payload's destructor is the user's code too.
        let _ = catch_unwind(AssertUnwindSafe(|| drop(payload))).map_err(std::mem::forget);
    };
    catch_unwind(AssertUnwindSafe(code)).map_err(drop_payload).ok()
}

/// The span of one call.
pub(crate) struct Span(Option<tracing::Span>);

impl Span {
    pub fn new(make: impl FnOnce() -> tracing::Span) -> Self {
        Self(contain_panic(make).filter(|span| !span.is_disabled()))
    }

    #[inline]
    pub fn in_scope<T>(&self, code: impl FnOnce() -> T) -> T {
        let Some(span) = &self.0 else { return code() };
        let _scope = Scope(contain_panic(|| span.clone().entered()));
        code()
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        contain_panic(|| drop(self.0.take()));
    }
}

struct Scope(Option<EnteredSpan>);

impl Drop for Scope {
    fn drop(&mut self) {
        contain_panic(|| drop(self.0.take()));
    }
}

macro_rules! debug {
    ($($arguments:tt)*) => { _ = $crate::log::contain_panic(|| tracing::debug!($($arguments)*)) };
}

// The name `warn` alone would be ambiguous with the built-in attribute.
macro_rules! warning {
    ($($arguments:tt)*) => { _ = $crate::log::contain_panic(|| tracing::warn!($($arguments)*)) };
}

macro_rules! span {
    ($($arguments:tt)*) => { $crate::log::Span::new(|| tracing::debug_span!($($arguments)*)) };
}

pub(crate) use {debug, span, warning as warn};
