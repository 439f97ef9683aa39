//! The shared-memory link, which carries connections between processes of one host.
//!
//! ```text
//! Rendezvous   one for each completion queue: a listening Unix socket, and a standby thread
//!   ShmLink    one for each peer's completion queue: a connected Unix socket, and two rings
//!     Channel  one for each queue pair
//! ```
//!
//! The socket carries the memory's descriptor, and after that only wake-ups. That it can be
//! connected at all proves that both ends are in one network namespace, and its hang-up tells of the
//! peer's death. The protocol in the rings is [`crate::transport::shm`].

mod link_output;
mod mapping;
mod rendezvous;
mod shm_link;
mod socket;
mod standby;
mod upkeep;

pub(super) use rendezvous::Rendezvous;
pub(super) use shm_link::{Channel, JoinRequest};
pub(super) use standby::Member;
