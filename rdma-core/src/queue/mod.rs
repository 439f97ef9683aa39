//! Completion queues, their channels, and queue pairs.
//!
//! ```text
//! task --takes a credit and a slot----------> post --> device --> CQ
//!   ^                                                              |
//!   +--wake-- slot <--index and generation in the id-- drain <-----+-- channel descriptor
//! ```

mod channel;
mod check;
mod completion_options;
mod completion_queue;
mod drain;
mod ledger;
mod operation;
mod operations;
mod options;
mod pair;
mod post;
mod receives;
mod shape;
mod strand_watch;
mod tally;
mod wait;
mod work_id;

pub use channel::{CompletionChannel, Turn};
pub use completion_options::CompletionQueueOptions;
pub use completion_queue::{CompletionQueue, Tagged};
pub use operation::Operation;
pub use options::QueuePairOptions;
pub use pair::QueuePair;
pub use receives::{ReceiveQueue, SharedReceiveQueue};
pub(crate) use shape::Shape;
pub(crate) use strand_watch::StrandWatch;
pub(crate) use tally::Census;
pub use wait::Wait;
pub(crate) use work_id::WorkId;
