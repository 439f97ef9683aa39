//! A transport that speaks the ibsim fabric simulator's socket protocol. ibsim's own preloaded shim
//! for libibumad cannot be used, because its descriptor cannot be polled.

mod slot;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::time::Duration;

use rdma_core::wire::mad::MAD_LEN;
use rdma_core::{Guid, Lid, LinkLayer};
use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use self::slot::Slot;
use super::{Incoming, LocalPort, Port, Transport};
use crate::error::{Error, ErrorKind, Result};
use crate::message::{Address, Class, Message, Method};

/// The most requests in flight on ibsim. With many more, it and OpenSM deadlock on each other's
/// full sockets.
pub(crate) const MAX_OUTSTANDING: usize = 128;

/// The C structure that 64-bit builds of ibsim exchange, padding included.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Packet {
    destination_lid: [U16; 2],
    source_lid: [U16; 2],
    destination_queue_pair: U32,
    source_queue_pair: U32,
    /// Nonzero if this is a packet that we sent, returned because it could not be delivered.
    status: U32,
    padding: U32,
    length: U64,
    datagram: [u8; MAD_LEN],
}

pub(crate) fn open(simulator: &str, node: &str) -> Result<(Arc<dyn Port>, Box<dyn Transport>)> {
    let connection = Connection::open(simulator, node, false)?;
    Ok((connection.slot.clone(), Box::new(connection)))
}

impl Port for Slot {
    fn describe(&self) -> Result<LocalPort> {
        let info = self.port_info()?;
        Ok(LocalPort {
            device: self.node.clone(),
            number: info.local_port(),
            link_layer: LinkLayer::InfiniBand,
            state: info.state(),
            lid: info.lid(),
            gid_prefix: info.gid_prefix(),
            // Leave the GUID unknown, because the control socket reports the node's GUID in place
            // of the port's.
            guid: Guid::default(),
            sm_lid: info.sm_lid(),
            sm_service_level: info.sm_service_level(),
        })
    }

    fn listen(&self, _: Class, _: &[Method]) -> Result<Box<dyn Transport>> {
        Ok(Box::new(Connection::open(&self.simulator, &self.node, true)?))
    }
}

struct Connection {
    slot: Arc<Slot>,
    socket: UnixDatagram,
}

impl Connection {
    fn open(simulator: &str, node: &str, takes_requests: bool) -> Result<Self> {
        let (slot, socket) = Slot::acquire(simulator, node, takes_requests)?;
        Ok(Self { slot: Arc::new(slot), socket })
    }
}

impl Transport for Connection {
    fn send(
        &mut self,
        class: Class,
        to: &Address,
        datagram: &[u8],
        _: Option<Duration>,
    ) -> Result<()> {
        if to.lid == Lid::new(0) || class.base_version != 1 {
            let message = "ibsim carries only InfiniBand's datagrams, and only by LID";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let len = datagram.len().min(MAD_LEN);
        let mut packet = Packet::new_zeroed();
        packet.destination_lid[0] = to.lid.get().into();
        if to.lid == Address::PERMISSIVE_LID {
            packet.source_lid = packet.destination_lid;
        }
        packet.destination_queue_pair = to.queue_pair.into();
        packet.source_queue_pair = u32::from(!class.is_smp()).into();
        packet.length = (len as u64).into();
        packet.datagram[..len].copy_from_slice(&datagram[..len]);
        match self.socket.send(packet.as_bytes()) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(self.slot.lost(error)),
            _ => Ok(()),
        }
    }

    fn receive(&mut self) -> Result<Option<Incoming>> {
        let mut packet = Packet::new_zeroed();
        match self.socket.recv(packet.as_mut_bytes()) {
            Ok(len) if len == size_of::<Packet>() => {}
            Ok(_) => return Ok(Some(Incoming::Malformed)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            Err(error) => return Err(self.slot.lost(error)),
        }
        let len = packet.length.get().min(MAD_LEN as u64) as usize;
        let source = Address {
            queue_pair: packet.source_queue_pair.get(),
            ..Lid::new(packet.source_lid[0].get()).into()
        };
        let mut message = Message::new(packet.datagram[..len].to_vec(), source);
        if let Some(message) = &mut message {
            // A table that ibsim truncated looks the same as one that exactly fills its datagram,
            // so treat both as truncated.
            message.is_truncated = message.is_rmpp() && len == MAD_LEN;
        }
        Ok(Some(Incoming::new(message, packet.status != 0)))
    }

    fn close(self: Box<Self>) {
        self.slot.release();
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.slot.release_without_waiting();
    }
}
