//! Reliable connections (IBTA volume 1, 9.7).
//!
//! ```text
//! Scheduler                 which queue pair sends next, and the timers
//!   SendBuffer              shares the link's send buffer among the paths
//!   Path                    what the queue pairs towards one peer share
//!     RttEstimator          the round trip, and whether a queue shows in it
//!     Controller, Pacer     how much may be in flight, and how fast it leaves
//!   QueuePair               the error state
//!     Requester             sends requests, and takes their acknowledgements and responses
//!       SendQueue           what has been posted, sent and acknowledged
//!       Scoreboard          which packets have arrived, and which are lost
//!       LossRecovery        when to probe, and when to give up
//!     Responder             checks sequence numbers, and acknowledges
//!       ReorderBuffer       holds the packets beyond a gap
//!       Placement           carries out each request, in order, on local memory
//! ```

mod congestion;
mod entry;
mod fault;
mod pacer;
mod path;
mod placement;
mod queue_pair;
mod recovery;
mod reorder;
mod requester;
mod responder;
mod rtt;
mod scheduler;
mod scoreboard;
mod send_buffer;
mod send_queue;
mod settings;
mod write_bounds;

pub(crate) use fault::Fault;
pub(crate) use scheduler::Scheduler;
pub(crate) use send_queue::SendRequest;
pub(crate) use settings::{PairSettings, Retries};
