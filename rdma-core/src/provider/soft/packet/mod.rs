//! The link for raw Ethernet frames.

mod socket;

pub(super) use socket::{Frame, PacketSocket};
