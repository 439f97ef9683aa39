//! The `tracing` macros, changed so that a subscriber's panic does not reach the code that logs.
//!
//! Much of that code runs on behalf of other tasks, or inside `Drop`.

macro_rules! event {
    ($level:ident, $($arguments:tt)*) => {
        $crate::sync::contain_panic(|| tracing::event!(tracing::Level::$level, $($arguments)*))
    };
}

macro_rules! trace {
    ($($arguments:tt)*) => { $crate::log::event!(TRACE, $($arguments)*) };
}

macro_rules! debug {
    ($($arguments:tt)*) => { $crate::log::event!(DEBUG, $($arguments)*) };
}

macro_rules! info {
    ($($arguments:tt)*) => { $crate::log::event!(INFO, $($arguments)*) };
}

// The name `warn` alone would be ambiguous with the built-in attribute.
macro_rules! warning {
    ($($arguments:tt)*) => { $crate::log::event!(WARN, $($arguments)*) };
}

macro_rules! error {
    ($($arguments:tt)*) => { $crate::log::event!(ERROR, $($arguments)*) };
}

pub(crate) use {debug, error, event, info, trace, warning as warn};
