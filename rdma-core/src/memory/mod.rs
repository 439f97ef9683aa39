//! Protection domains and the registered memory in them.

mod buffer;
mod buffers;
mod claims;
mod domain;
mod exposed;
mod foreign;
mod lease;
mod local;
mod mapping;
mod pool;
mod reclaim;
mod remote;
mod span;
mod storage;

pub use buffer::Buffer;
pub(crate) use buffer::Store;
pub use buffers::Buffers;
pub(crate) use claims::Purpose;
pub(crate) use domain::DomainShared;
pub use domain::ProtectionDomain;
pub use exposed::{Access, ExposedMemory};
pub use foreign::ForeignMemory;
pub(crate) use lease::{Lease, Lender};
pub use local::LocalMemory;
pub use mapping::{HugePages, Mapping};
pub use pool::{BufferPool, TakeBuffer};
pub use remote::RemoteRegion;
pub(crate) use span::Span;
pub use storage::Storage;
pub(crate) use storage::{Location, Medium};

/// The longest buffer, and the longest message that InfiniBand carries.
pub(crate) const MAX_LEN: usize = 1 << 31;
