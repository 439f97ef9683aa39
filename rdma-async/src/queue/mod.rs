//! Queue pairs and completion queues on tokio: rdma-core's, with a driver task and fair scheduling.

#![forbid(unsafe_code)]

mod completion_queue;
mod datagrams;
mod frames;
mod pair;
mod receives;
mod shared;

pub use completion_queue::CompletionQueue;
pub use datagrams::DatagramPair;
pub use frames::{HashingPair, RawPacketPair};
pub use pair::QueuePair;
pub use receives::{ReceiveQueue, SharedReceiveQueue};
