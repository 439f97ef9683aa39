//! A byte stream over a connection. `docs/streams.md` has the wire format.
//!
//! ```text
//! WriteHalf --conduit--> pump --SENDs--> pump --conduit--> ReadHalf
//!                          ^----credits----'
//! ```

#![forbid(unsafe_code)]

mod byte_stream;
mod conduit;
mod driver;
mod flow;
mod flusher;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod listener;
mod pump;
mod read;
mod shared;
mod write;

pub use byte_stream::ByteStream;
pub use listener::StreamListener;
pub use read::ReadHalf;
pub use write::WriteHalf;
