//! The answering end.
//!
//! `accept` gives each connection a task. That task, in its `role`, gives each call a `handler`
//! task of its own.

mod accept;
mod handler;
mod role;

pub use accept::{Serve, serve, serve_connection};
pub use handler::RequestBody;
