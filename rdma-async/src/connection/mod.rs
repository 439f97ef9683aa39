//! Connections by IP address and port, through the standard connection manager.

mod handshake;
mod listener;
mod messages;
mod options;
mod request;
mod supervisor;

pub use listener::Listener;
pub use messages::Connection;
pub use options::ConnectionOptions;
pub use request::{ConnectRequest, RequestListener};
