//! Datagrams of any class, and where they go. Nothing here does I/O.

#![forbid(unsafe_code)]

mod address;
mod class;
mod received;
mod reply;
mod request;
mod route;
mod status;
#[cfg(test)]
mod tests;

pub(crate) use address::Ingress;
pub use address::{Address, Destination};
pub use class::{Class, Method};
pub use received::Message;
pub use reply::Reply;
pub use request::Request;
pub use route::DirectedRoute;
pub(crate) use status::ReplyStatus;

const HEADER_LEN: usize = size_of::<rdma_core::wire::mad::MadHeader>();

/// Offsets and flags in the header of the reliable multi-packet protocol (RMPP), which follows the
/// common header (13.6.2.1).
mod rmpp {
    pub const VERSION_AT: usize = 24;
    pub const TYPE_AT: usize = 25;
    pub const FLAGS_AT: usize = 26;
    pub const END: usize = 36;
    pub const ACTIVE: u8 = 1;
}

/// Offsets in the subnet administration header, which follows RMPP's (15.2.1.1).
mod sa {
    use std::ops::Range;

    pub const SM_KEY: Range<usize> = 36..44;
    /// The distance between a table's records, in words of 8 bytes.
    pub const STRIDE: Range<usize> = 44..46;
    pub const COMPONENT_MASK: Range<usize> = 48..56;
}
