//! What the test suites share. They run on the device that `RDMA_DEVICE` names, and on the
//! embedded provider without it.

mod ends;
mod fixture;

pub use ends::two_ended;
pub use fixture::*;
