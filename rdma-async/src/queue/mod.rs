//! Queue pairs and completion queues on tokio: rdma-core's, with a driver task and fair scheduling.

mod completion_queue;
mod pair;
mod shared;

pub use completion_queue::CompletionQueue;
pub use pair::QueuePair;
