//! What the test suites share. They run on the device that `RDMA_DEVICE` names, and on the
//! embedded provider without it.

mod ends;
mod fixture;
mod subnet;

pub use ends::two_ended;
pub use fixture::*;
pub use subnet::{Subnet, Wiring};
