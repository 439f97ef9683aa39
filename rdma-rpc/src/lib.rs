//! Calls over RDMA, with bodies from empty to 1 GiB. A call is a method number and a body of
//! bytes, and its reply is a body or a [`Status`]. Both ends are tower services.
//!
//! # Examples
//!
//! ```
//! use std::time::Duration;
//!
//! use rdma_rpc::{Client, Code, Listener, Request, Status, serve};
//!
//! const SHOUT: u32 = 1;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let listener = Listener::bind("127.0.0.1:0").await?;
//! let client = Client::new(listener.local_addr());
//! let service = tower::service_fn(async |request: Request| match request.method() {
//!     SHOUT => Ok(request.body().to_ascii_uppercase()),
//!     _ => Err(Status::new(Code::UNIMPLEMENTED, "no such method")),
//! });
//! tokio::spawn(serve(listener, service).into_future());
//!
//! let reply = client.call(SHOUT, "hello").timeout(Duration::from_secs(60)).await?;
//! assert_eq!(reply, "HELLO");
//! # Ok(()) }
//! ```
//!
//! # Where to start
//!
//! | To | Use |
//! |---|---|
//! | Make calls | [`Client`], [`Call`], [`ClientOptions`] |
//! | Answer them | [`serve`], [`serve_connection`], [`Serve`], [`Request`], [`Status`], [`Code`] |
//! | Send from registered memory, and receive into it | [`Body`], [`Incoming`] |
//! | Bound what a peer can cost | [`CallLimits`] |
//! | Handle failures, and monitor | [`Error`], [`ErrorKind`], [`Metrics`] |
//!
//! # Cancel safety
//!
//! Dropping a [`Call`] cancels it: the server drops its handler, and other calls go on. The
//! library keeps a large body until the peer has said that it will not read it any more, or the
//! connection has ended.

#![forbid(unsafe_code)]

mod body;
mod client;
mod error;
mod limits;
mod log;
mod metrics;
mod protocol;
mod request;
mod server;
mod session;
mod status;
mod sync;
mod time;

pub use body::Body;
pub use bytes::Bytes;
pub use client::{Call, Client, ClientOptions};
pub use error::{Error, ErrorKind, Result};
pub use limits::CallLimits;
pub use metrics::Metrics;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub use protocol::fuzzing::messages as fuzz_messages;
pub use rdma_async::{ConnectionOptions, Listener};
pub use request::Request;
pub use server::{RequestBody, Serve, serve, serve_connection};
pub use session::Incoming;
pub use status::{Code, Status};
