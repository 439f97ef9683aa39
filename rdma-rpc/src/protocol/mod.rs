//! The wire format, and the rules for call ids. Nothing here does I/O.
//!
//! docs/calls.md describes the format for those who implement it.

mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod hello;
mod table;

pub(crate) use frame::{CALL_OVERHEAD, Frame, Payload};
pub(crate) use hello::{Hello, Side};
use rdma_async::{Error, ErrorKind};
pub(crate) use table::CallTable;

/// Names a call on one connection, until nothing more can be said about that call.
pub(crate) type CallId = u16;

/// The error for a peer that has broken the protocol. `what` completes "the peer ...".
#[cold]
pub(crate) fn violation(what: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, format!("the peer {what}"))
}
