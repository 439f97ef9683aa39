//! Gives each completion queue on a port a socket of its own, so that their threads share nothing.
//!
//! The sockets form an `SO_REUSEPORT` group. An end tells its peer the index of a connection's socket
//! in the handshake, the peer repeats it in every packet, and a BPF program has the kernel deliver by
//! it. This only saves work: whichever socket a packet reaches, the port routes it to its shard.

use std::io;
use std::sync::Arc;

use super::port_socket::PortSocket;
use super::socket::{Sharing, Socket};
use crate::log;
use crate::wire::roce::{MAX_SOCKET_INDEX, SOCKET_INDEX_OFFSET};

/// The sockets that have been added to a port, in the order of their indices.
#[derive(Default)]
pub(super) struct SocketGroup {
    members: Vec<Member>,
    /// Another process may bind the port. A socket that was added now would take its packets.
    is_shared: bool,
    /// A group would take the packets of an earlier process's connections.
    cannot_grow: bool,
}

struct Member {
    socket: Arc<PortSocket>,
    is_used: bool,
}

impl SocketGroup {
    /// For a port whose address also has an earlier process's connected sockets. Nothing may have
    /// read `first` yet.
    ///
    /// In Linux 6.12, the search for a packet's socket ends at the first group, and so misses those
    /// sockets, unless a member of that group has ever been connected. So one is, for a moment.
    pub fn beside_connected(first: &Socket) -> Self {
        let marked = bind_beside(first).and_then(|member| member.connect(first.address));
        let _ = first.set_grouped(false);
        // Until then the group has taken the other process's packets, which would get resets.
        first.discard_received();
        Self { cannot_grow: marked.is_err(), ..Self::default() }
    }

    /// A socket beside `first` that nobody else uses until it is [released](Self::release). `None` if
    /// there is none and none can be added.
    pub fn claim(&mut self, first: &PortSocket) -> Option<Arc<PortSocket>> {
        if let Some(member) = self.members.iter_mut().find(|member| !member.is_used) {
            member.is_used = true;
            return Some(member.socket.clone());
        }
        let index = self.members.len() as u8 + 1;
        if self.is_shared || self.cannot_grow || index > MAX_SOCKET_INDEX {
            return None;
        }
        let address = first.socket.address;
        let socket = bind_beside(&first.socket).and_then(|socket| PortSocket::new(socket, index));
        let socket =
            socket.inspect_err(|error| log::debug!(%address, %error, "no further socket")).ok()?;
        self.members.push(Member { socket: socket.clone(), is_used: true });
        Some(socket)
    }

    pub fn release(&mut self, index: u8) {
        if let Some(member) = self.members.iter_mut().find(|member| member.socket.index == index) {
            member.is_used = false;
        }
    }

    /// Returns the port's sockets that stay open. Only the last is ever closed, because the kernel
    /// fills a gap by renumbering that one.
    pub fn close_unused(&mut self, first: &Arc<PortSocket>) -> Vec<Arc<PortSocket>> {
        while self.members.pop_if(|member| !member.is_used).is_some() {}
        if self.members.is_empty() {
            let _ = first.socket.set_grouped(false);
        }
        self.with_first(first).cloned().collect()
    }

    /// Whether a socket that asks to may bind the port's address too.
    pub fn set_shared(&mut self, first: &Arc<PortSocket>, is_shared: bool) -> io::Result<()> {
        self.is_shared = is_shared;
        self.with_first(first).try_for_each(|member| member.socket.set_shared(is_shared))
    }

    fn with_first<'a>(
        &'a self,
        first: &'a Arc<PortSocket>,
    ) -> impl Iterator<Item = &'a Arc<PortSocket>> {
        [first].into_iter().chain(self.members.iter().map(|member| &member.socket))
    }
}

/// Binds the next socket of the group that `first` starts.
fn bind_beside(first: &Socket) -> io::Result<Socket> {
    first.set_grouped(true)?;
    let socket = Socket::bind(first.address, Sharing::Grouped)?;
    socket.steer_by(SOCKET_INDEX_OFFSET, MAX_SOCKET_INDEX).map(|()| socket)
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use super::*;
    use crate::provider::soft::link::PollMode;
    use crate::provider::soft::udp::socket::ReceiveBatch;

    #[test]
    fn each_packet_reaches_the_socket_that_it_names() {
        for ip in ["127.0.0.1:0", "[::1]:0"] {
            let first = Socket::bind(ip.parse().unwrap(), Sharing::Exclusive).unwrap();
            let [second, third] = [(); 2].map(|()| bind_beside(&first).unwrap());
            let (peer, mut batch) = (UdpSocket::bind(ip).unwrap(), ReceiveBatch::new());
            for (index, socket) in [(2, &third), (0, &first), (1, &second), (2, &third)] {
                let mut packet = [0xff; 16];
                packet[SOCKET_INDEX_OFFSET] = !MAX_SOCKET_INDEX | index;
                peer.send_to(&packet, first.address).unwrap();
                let mut readable =
                    [rustix::event::PollFd::new(socket, rustix::event::PollFlags::IN)];
                let limit = rustix::time::Timespec { tv_sec: 20, tv_nsec: 0 };
                rustix::event::poll(&mut readable, Some(&limit)).unwrap();
                socket.receive(&mut batch, PollMode::BeforeSleep);
                assert!(batch.packets().map(|(_, bytes)| bytes).eq([&packet]));
            }
            for sharing in [Sharing::Exclusive, Sharing::Shared] {
                assert!(Socket::bind(first.address, sharing).is_err());
            }
        }
    }
}
