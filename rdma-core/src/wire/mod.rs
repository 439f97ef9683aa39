//! Packet and message formats. Nothing here does I/O, and no input makes it panic.

#![forbid(unsafe_code)]

pub(crate) mod cm;
pub(crate) mod grh;
pub(crate) mod icrc;
pub mod mad;
pub(crate) mod roce;
pub mod vnic;
