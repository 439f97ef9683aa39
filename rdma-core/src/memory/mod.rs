//! Protection domains and the registered memory in them.

mod buffer;
mod buffers;
mod domain;
mod exposed;
mod pool;
mod remote;
mod span;

pub use buffer::Buffer;
pub(crate) use buffer::Store;
pub use buffers::Buffers;
pub(crate) use domain::DomainShared;
pub use domain::ProtectionDomain;
pub use exposed::{Access, ExposedMemory};
pub use pool::{BufferPool, TakeBuffer};
pub use remote::RemoteRegion;
pub(crate) use span::Span;

/// The longest buffer, and the longest message that InfiniBand carries.
pub(crate) const MAX_LEN: usize = 1 << 31;
