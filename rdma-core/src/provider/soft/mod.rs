//! The embedded provider: RoCE v2 over ordinary UDP sockets.
//!
//! `engine` is the protocol, and does no I/O. `net` gives an engine a socket, a timer and a
//! standby thread, which together are an adapter. The files beside them fit adapters to the seam.

mod completion_queue;
mod datagram_pair;
mod device;
mod engine;
mod frame_queue;
mod host_watch;
mod keys;
mod link;
mod listener;
mod net;
mod posting;
mod queue_pair;
mod shared_receives;

pub(super) use completion_queue::CompletionQueue;
pub(super) use datagram_pair::DatagramPair;
pub(super) use device::Device;
pub(crate) use device::path_mtu;
#[cfg(any(test, fuzzing))]
pub(crate) use engine::fuzzing::run as fuzz_engine;
pub(super) use frame_queue::FrameQueue;
pub(super) use host_watch::HostWatch;
pub(super) use keys::{KeyTable, Registration};
pub(super) use link::Link;
pub(super) use listener::{Incoming, Listener};
pub(super) use queue_pair::QueuePair;
pub(super) use shared_receives::SharedReceiveQueue;
