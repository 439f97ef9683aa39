//! One module for each command.

pub mod counters;
pub mod devices;
pub mod discover;
pub mod sa;
