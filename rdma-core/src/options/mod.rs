//! The sizes and settings with which queue pairs are made.

#![forbid(unsafe_code)]

mod datagram;
mod frames;
mod queue_pair;
mod shared_memory;

pub use datagram::DatagramOptions;
pub use frames::FrameOptions;
pub use queue_pair::QueuePairOptions;
pub use shared_memory::SharedMemory;

/// The most buffers in one request.
pub(crate) const MAX_SEGMENTS: usize = 16;
