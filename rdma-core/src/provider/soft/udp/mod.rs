//! What connects an engine to the world: a socket, a timer and a standby thread.

mod mailbox;
mod port;
mod registry;
mod socket;
mod standby;

pub(super) use crate::event_fd::EventFd;
pub(super) use mailbox::Mailbox;
pub(super) use registry::Adapter;
pub(super) use socket::interface_mtu;
