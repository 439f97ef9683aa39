//! Protection domains and the registered memory in them.

mod affinity;
mod buddy;
mod claims;
mod domain;
mod exposed;
mod foreign;
mod lease;
mod local;
mod mapping;
mod pool;
mod quota;
mod read_only;
mod reclaim;
mod size_classes;
mod storage;

pub use affinity::Affinity;
pub(crate) use claims::{Conflict, Purpose};
pub use domain::ProtectionDomain;
pub use exposed::ExposedMemory;
pub use foreign::ForeignMemory;
pub(crate) use lease::{Lease, Lender, SharedLease};
pub use local::LocalMemory;
pub use mapping::{HugePages, Mapping};
pub use pool::{BufferPool, TakeBuffer};
pub use quota::{BufferQuota, QuotaPermit};
pub use read_only::ReadOnly;
pub use size_classes::SizeClassPool;
pub use storage::Storage;
