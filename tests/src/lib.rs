//! What the test suites share. They run on the device that `RDMA_DEVICE` names, and on the
//! embedded provider without it.

pub mod allocator;
pub mod calls;
mod ends;
mod fixture;
mod logs;
#[cfg(doctest)]
mod ownership;
pub mod packets;
mod peer;
mod subnet;
pub mod vnic;

pub use ends::two_ended;
pub use fixture::*;
pub use logs::{Warnings, with_panicking_subscriber};
pub use peer::{Peer, Usage};
pub use subnet::{Subnet, Wiring};

/// The manual's samples, as doc tests.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($name:ident: $path:literal,)*) => {$(#[doc = include_str!($path)] mod $name {})*};
    }

    pages! {
        readme: "../../README.md",
        bulk: "../../docs/bulk.md",
        calls: "../../docs/calls.md",
        guide: "../../docs/guide.md",
        mad: "../../docs/mad.md",
        memory: "../../docs/memory.md",
        rails: "../../docs/rails.md",
        resolution: "../../docs/resolution.md",
        vnic: "../../docs/vnic.md",
        queues: "../../docs/queues.md",
        shared_memory: "../../docs/shared-memory.md",
        streams: "../../docs/streams.md",
    }
}
