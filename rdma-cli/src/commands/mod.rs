//! One module for each command.

pub mod bench;
pub mod capture;
pub mod copy;
pub mod counters;
pub mod devices;
pub mod discover;
pub mod doctor;
mod listening;
mod lookup;
pub mod managers;
mod network;
pub mod ping;
mod rails;
mod reason;
pub mod resolve;
pub mod sa;
mod server;
pub mod trace;
pub mod vnic;
