//! Connections by IP address and port, through the standard connection manager.

#![forbid(unsafe_code)]

mod handshake;
mod inbox;
mod listener;
mod messages;
mod options;
mod request;
mod sorter;
mod supervisor;

pub use listener::Listener;
pub use messages::Connection;
pub use options::ConnectionOptions;
pub use request::{ConnectRequest, RequestListener};
