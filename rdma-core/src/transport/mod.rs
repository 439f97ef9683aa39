//! The protocols of the embedded device: reliable connections, unreliable datagrams and the
//! connection manager, as RoCE v2 carries them.
//!
//! Nothing here does I/O, reads a clock, logs or calls back. An [`Engine`] is given packets, work
//! requests and the time. Its caller takes out packets, completions, events and the next deadline.
//!
//! ```text
//! Packet ----> Engine::receive --+--> rc/  ud  cm --+--> Engine::transmit --> SendBatch
//! requests --> Engine::post_* ---'                  '--> Output: completions and events
//! ```

#![forbid(unsafe_code)]

mod cm;
mod deadline;
mod engine;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod local_settings;
mod output;
mod packet;
mod rc;
mod receive_queue;
mod regions;
mod scatter_gather;
#[cfg(any(test, fuzzing))]
mod script;
mod send_batch;
pub(crate) mod shm;
#[cfg(test)]
mod simulation;
mod stats;
mod tables;
mod ud;

pub(crate) use cm::{ManagerEvent, SessionEvent};
pub(crate) use deadline::earliest;
pub(crate) use engine::Engine;
pub(crate) use local_settings::LocalSettings;
pub(crate) use packet::{Arrival, Flow, Packet, SocketBuffers};
pub(crate) use rc::{Fault, PairSettings, Retries, SendRequest};
pub(crate) use receive_queue::{ReceiveQueue, SharedReceiveQueue};
pub(crate) use regions::{KeyTable, Region};
pub(crate) use send_batch::{GsoGroup, SendBatch};
pub(crate) use stats::{Counter, TransportStats};
pub(crate) use tables::shrink_if_sparse;
pub(crate) use ud::{DatagramRequest, DatagramSettings};
