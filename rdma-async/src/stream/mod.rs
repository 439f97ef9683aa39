//! A byte stream over a connection. `docs/streams.md` has the wire format.
//!
//! ```text
//! WriteHalf --chunk queue--> IoLoop --SENDs--> IoLoop --chunk queue--> ReadHalf
//!                              ^-----credits-----'
//! ```
//!
//! A *chunk* is a buffer that holds the payload of one data message. The I/O loop is a future, and
//! `driver` decides who polls it.

#![forbid(unsafe_code)]

#[cfg(feature = "axum")]
mod axum;
mod byte_stream;
mod chunk_queue;
mod driver;
mod flow_control;
mod flusher;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod io_loop;
mod listener;
mod read;
mod shared;
#[cfg(feature = "tonic")]
mod tonic;
mod write;

pub use byte_stream::ByteStream;
pub use listener::StreamListener;
pub use read::ReadHalf;
pub use write::WriteHalf;

#[cfg(feature = "axum")]
pub use self::axum::StreamInfo;
#[cfg(feature = "tonic")]
pub use self::tonic::StreamConnector;
