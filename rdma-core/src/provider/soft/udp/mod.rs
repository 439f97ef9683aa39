//! The UDP link, which carries RoCE v2.
//!
//! ```text
//! UdpPort         a bound address and its standby thread, shared by the whole process
//!   PortSocket    its first socket, and further ones that the kernel steers packets to
//!   Port          reads a socket, and routes each packet by its queue pair number
//!     Shard       one engine for the connection manager,
//!     Shard       and one for each completion queue, which holds it through a UdpLink
//! ```
//!
//! Shards have separate locks, and mostly separate sockets, so connections on different completion
//! queues make progress on different threads even if they share a port. `docs/architecture.md` has
//! the lock order.

mod backlog;
mod cm_channel;
mod handover;
mod port;
mod port_socket;
mod registry;
mod sender;
mod shard;
mod socket;
mod standby;
mod steering;
mod timer;
mod udp_link;

pub(super) use cm_channel::CmChannel;
pub(super) use registry::UdpPort;
pub(super) use udp_link::UdpLink;
