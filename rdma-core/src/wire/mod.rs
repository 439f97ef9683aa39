//! Packet and message formats. Nothing here does I/O, and no input makes it panic.

pub mod mad;
