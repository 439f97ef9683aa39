//! The UDP link, which carries RoCE v2.
//!
//! ```text
//! UdpPort     a bound socket and its standby thread, shared by the whole process
//!   Port      reads the socket, and routes each packet by its queue pair number
//!     Shard   one engine for the connection manager,
//!     Shard   and one for each completion queue, which holds it through a UdpLink
//! ```
//!
//! Shards have separate locks, so connections on different completion queues make progress on
//! different threads even if they share a port. `docs/architecture.md` has the lock order.

mod backlog;
mod cm_channel;
mod handover;
mod port;
mod registry;
mod sender;
mod shard;
mod socket;
mod standby;
mod timer;
mod udp_link;

pub(super) use cm_channel::CmChannel;
pub(super) use registry::UdpPort;
pub(super) use udp_link::UdpLink;
