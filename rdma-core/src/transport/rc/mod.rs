//! Reliable connections (IBTA volume 1, 9.7).
//!
//! ```text
//! Scheduler                 which queue pair sends next, and the timers
//!   QueuePair               the error state
//!     Requester             sends requests, and takes their acknowledgements and responses
//!       SendQueue           what has been posted, sent and acknowledged
//!       LossRecovery        when to send again, and when to give up
//!       Reno                the congestion controller: how much may be in flight
//!     Responder             checks sequence numbers, and acknowledges
//!       Placement           carries out each request, in order, on local memory
//! ```

mod congestion;
mod fault;
mod placement;
mod queue_pair;
mod recovery;
mod requester;
mod responder;
mod scheduler;
mod send_queue;
mod settings;
mod write_bounds;

pub(crate) use fault::Fault;
pub(crate) use scheduler::Scheduler;
pub(crate) use send_queue::SendRequest;
pub(crate) use settings::{PairSettings, Retries};
