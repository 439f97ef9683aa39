//! Completion queues, their channels, and queue pairs: the completion path.
//!
//! ```text
//! task --takes a permit and a slot----------> post --> device --> CQ
//!   ^                                                              |
//!   +--wake-- slot <--index and generation in the id-- drain <-----+-- channel descriptor
//! ```
//!
//! An operation goes one way through these modules, from the public types down:
//!
//! | Module | Job |
//! |---|---|
//! | `queue_pair`, `receives` | The public queues |
//! | `pipeline`, `sink`, `chain` | Keep requests in order, and post them as batches |
//! | `operation`, `recv` | The futures of a send, a write or a read, and of a receive |
//! | `work_queues` | Admits work after `check` has passed it, posts it, and destroys the queues |
//! | `completion_queue`, `channel` | The public completion queue, and its driver |
//! | `wait`, `busy_poll` | Whether the driver spins, and whether a future may |
//! | `drain`, `caller` | Polls the device, and hands each completion to its slot |
//! | `state`, `slot` | What a queue pair has in flight |

mod busy_poll;
mod caller;
mod chain;
mod channel;
mod check;
mod completion_options;
mod completion_queue;
mod drain;
#[cfg(all(test, rdma_loom))]
mod loom_device;
#[cfg(all(test, rdma_loom))]
mod loom_models;
mod members;
mod operation;
mod pair_type;
mod pipeline;
mod queue_pair;
mod receives;
mod recv;
mod sink;
mod slot;
mod state;
mod wait;
mod waiter;
mod work_queues;

pub use channel::{CompletionChannel, Turn};
pub use completion_options::CompletionQueueOptions;
pub use completion_queue::CompletionQueue;
pub use operation::Operation;
pub(crate) use pair_type::QueuePairType;
pub use pipeline::Pipeline;
pub use queue_pair::QueuePair;
pub(crate) use queue_pair::WeakQueuePair;
pub use receives::{ReceiveQueue, SharedReceiveQueue};
pub use sink::RequestSink;
pub use state::Tagged;
pub use wait::Wait;

// Loom's models put a device of their own under the completion path.
#[cfg(all(test, rdma_loom))]
use self::loom_device::{CompletionQueue as RawCompletionQueue, WorkQueue as RawWorkQueue};
#[cfg(not(all(test, rdma_loom)))]
use crate::provider::{CompletionQueue as RawCompletionQueue, WorkQueue as RawWorkQueue};
