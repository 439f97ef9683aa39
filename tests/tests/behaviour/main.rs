//! The one suite that every provider passes, which is what keeps them interchangeable.

mod bad_input;
mod cancellation;
mod connecting;
mod endings;
mod queue_pairs;
mod two_ended;
mod waiting;
