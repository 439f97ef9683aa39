//! The embedded provider: an RDMA device in software, on ordinary sockets.
//!
//! The files here implement the seam's traits. The protocols are in [`crate::transport`], and the
//! folders are the links that carry traffic: `udp`, `shm` and `packet`, with `link` for what they share.

mod activation;
mod backend;
mod cm_id;
mod completion_queue;
mod datagram_pair;
mod device;
mod events;
mod link;
mod listener;
mod packet;
mod posting;
mod queue_pair;
mod raw_packet_pair;
mod registration;
mod shared_receives;
mod shm;
mod source_port;
mod udp;

pub(super) use backend::Soft;
pub(super) use device::Device;

pub(super) const DEVICE_NAME: &str = "soft";
