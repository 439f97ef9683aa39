//! Completion queues, their channels, and queue pairs.
//!
//! ```text
//! task --takes a slot, moves its buffer in--> post --> device --> CQ
//!   ^                                                              |
//!   +--wake-- slot <--index and generation in the id-- drain <-----+-- channel descriptor
//! ```

mod channel;
mod completion_queue;
mod drain;
mod ledger;
mod operations;
mod options;
mod pair;
mod post;
mod wait;
mod work_id;

pub use channel::{CompletionChannel, Turn};
pub use completion_queue::{CompletionQueue, Tagged};
pub use operations::Operation;
pub use options::QueuePairOptions;
pub use pair::QueuePair;
pub use wait::Wait;
pub(crate) use work_id::WorkId;
