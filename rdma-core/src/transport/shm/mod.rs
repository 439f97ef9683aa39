//! Reliable connections between two processes of one host, through two rings in shared memory.
//!
//! A ring loses, repeats and reorders nothing, so there are no checksums, sequence numbers or
//! retransmissions. All connections between two completion queues share the rings, each as a
//! *channel*. The reader never leaves a record in the ring, so no channel can hold up another.

mod channel;
mod engine;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
#[cfg(all(test, rdma_loom))]
mod loom_models;
mod requester;
mod responder;
mod ring;
mod settings;
mod starved;
#[cfg(any(test, fuzzing))]
mod test_memory;
#[cfg(all(test, not(rdma_loom)))]
mod tests;

pub(crate) use engine::{Engine, Handshake};
pub(crate) use ring::{RingMemory, Violation};
pub(crate) use settings::PairSettings;
