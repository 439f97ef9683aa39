//! The one suite that every provider passes, which is what keeps them interchangeable.

mod atomics;
mod bad_input;
mod cancellation;
mod connecting;
mod counters;
mod counting;
mod datagrams;
mod endings;
mod fields;
mod grants;
mod notices;
mod options;
mod own_memory;
mod queue_pairs;
mod shared_receives;
mod size_classes;
mod stalls;
mod stream_flushing;
mod streams;
mod threads;
mod tokio_habits;
mod transfers;
mod two_ended;
mod vnic;
mod waiting;
