//! The embedded provider: RoCE v2 over ordinary UDP sockets.
//!
//! `crate::transport` is the protocol, and does no I/O. `udp` gives an engine a socket, a timer and a
//! standby thread, which together are an adapter. The files beside them fit adapters to the seam.

mod backend;
mod cm_id;
mod completion_queue;
mod datagram_pair;
mod device;
mod frame_queue;
mod host_watch;
mod link;
mod listener;
mod packet;
mod posting;
mod queue_pair;
mod shared_receives;
mod udp;

pub(super) use crate::transport::{KeyTable, Registration};
pub(super) use backend::Soft;
pub(super) use cm_id::Link;
pub(super) use completion_queue::CompletionQueue;
pub(super) use datagram_pair::DatagramPair;
pub(super) use device::Device;
pub(crate) use device::path_mtu;
pub(super) use frame_queue::FrameQueue;
pub(super) use host_watch::HostWatch;
pub(super) use listener::{Incoming, Listener};
pub(super) use queue_pair::QueuePair;
pub(super) use shared_receives::SharedReceiveQueue;

pub(super) const DEVICE_NAME: &str = "soft";
