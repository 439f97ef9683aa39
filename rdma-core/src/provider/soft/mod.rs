//! The embedded provider: RoCE v2 over ordinary UDP sockets.
//!
//! `engine` is the protocol, and does no I/O. `net` gives an engine a socket, a timer and a
//! standby thread, which together are an adapter. The files beside them fit adapters to the seam.

mod completion_queue;
mod device;
mod engine;
mod keys;
mod link;
mod listener;
mod net;
mod queue_pair;

pub(super) use completion_queue::CompletionQueue;
pub(super) use device::Device;
pub(super) use keys::{KeyTable, Registration};
pub(super) use link::Link;
pub(super) use listener::{Incoming, Listener};
pub(super) use queue_pair::QueuePair;
