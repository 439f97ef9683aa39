//! Packet and message formats. Nothing here does I/O, and no input makes it panic.

#![forbid(unsafe_code)]

pub(crate) mod cm;
pub(crate) mod extensions;
pub(crate) mod grh;
pub(crate) mod icrc;
// Shared with rdma-mad, which is released together with this crate. Not for users.
#[doc(hidden)]
pub mod mad;
pub(crate) mod roce;
pub(crate) mod shm;
pub mod vnic;
