//! What connects an engine to the world: a socket, a timer and a standby thread.

mod adapter;
mod mailbox;
mod registry;
mod socket;
mod standby;

pub(super) use mailbox::{Bell, Mailbox};
pub(super) use registry::Adapter;
pub(super) use socket::interface_mtu;
