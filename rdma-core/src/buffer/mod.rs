//! Bytes that a device may touch: who owns them, where they are, and how a peer names them.
//!
//! Nothing here calls a device. Registering is the job of `memory`, which is built on this.

mod buffers;
#[cfg(feature = "bytes")]
mod bytes_interop;
mod crc_copy;
mod location;
mod owned;
mod remote;
mod remote_memory;
mod span;
mod store;

pub use buffers::Buffers;
pub use location::Access;
pub(crate) use location::{Location, Medium};
pub use owned::Buffer;
pub(crate) use owned::{Owner, TakeBack};
pub use remote::RemoteRegion;
pub use remote_memory::RemoteMemory;
pub(crate) use span::Span;
pub(crate) use store::{Block, BufferStore, Take};

/// The longest buffer, and the longest message that InfiniBand carries.
pub(crate) const MAX_LEN: usize = 1 << 31;
