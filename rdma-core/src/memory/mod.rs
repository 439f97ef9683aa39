//! Protection domains and the registered memory in them.

mod claims;
mod domain;
mod exposed;
mod foreign;
mod lease;
mod local;
mod mapping;
mod pool;
mod reclaim;
mod storage;

pub(crate) use claims::Purpose;
pub use domain::ProtectionDomain;
pub use exposed::ExposedMemory;
pub use foreign::ForeignMemory;
pub(crate) use lease::{Lease, Lender, SharedLease};
pub use local::LocalMemory;
pub use mapping::{HugePages, Mapping};
pub use pool::{BufferPool, TakeBuffer};
pub use storage::Storage;
