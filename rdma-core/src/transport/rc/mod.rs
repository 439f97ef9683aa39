//! Reliable connections (IBTA volume 1, 9.7).

pub(super) mod queue_pair;
mod recovery;
pub(super) mod requester;
mod responder;
pub(super) mod scheduler;
mod write_bounds;
