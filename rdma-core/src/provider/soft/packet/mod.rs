//! The link for raw Ethernet frames, on a packet socket.

mod packet_link;
mod socket;

pub(super) use packet_link::PacketLink;
pub(super) use socket::PacketSocket;
