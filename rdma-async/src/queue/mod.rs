//! Queue pairs and completion queues on tokio. They wrap rdma-core's, and add a driver task for
//! each completion queue and cooperative scheduling for each operation.

#![forbid(unsafe_code)]

mod completion_queue;
mod datagrams;
mod default_queues;
mod frames;
mod pair;
mod pipeline;
mod receives;
mod wrapper;

pub use completion_queue::CompletionQueue;
pub use datagrams::DatagramPair;
pub(crate) use default_queues::default_capacity;
pub use frames::{HashingPair, RawPacketPair};
pub use pair::QueuePair;
pub use pipeline::Pipeline;
pub(crate) use receives::post_receives;
pub use receives::{ReceiveQueue, SharedReceiveQueue};
pub(crate) use wrapper::returning_buffer;
