//! A received packet, and the addresses that packets travel between.

use std::net::SocketAddr;

use crate::wire::extensions::CarriedAck;
use crate::wire::icrc::Icrc;
use crate::wire::roce::Header;

/// The two ends of a packet, and its traffic class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Flow {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    /// The IP type of service. It is not read from packets that arrive, which have 0 here.
    pub traffic_class: u8,
    /// The path is too narrow for full packets, which the sender's kernel must therefore fragment.
    pub may_fragment: bool,
    /// Which of the sockets on the remote port the packets ask for. The receiving kernel looks only at
    /// the first packet of a segmented send, so packets that differ in this never share one.
    pub socket_index: u8,
}

impl Flow {
    pub fn new(local: SocketAddr, remote: SocketAddr) -> Self {
        Self { local, remote, traffic_class: 0, may_fragment: false, socket_index: 0 }
    }

    /// Whether both ends are on this host.
    pub fn is_local(&self) -> bool {
        self.remote.ip().is_loopback() || self.remote.ip() == self.local.ip()
    }
}

/// The sizes of a link's buffers, in the kernel's accounting.
#[derive(Clone, Copy)]
pub(crate) struct SocketBuffers {
    pub send: usize,
    /// What the link can hold until the engine is given it.
    pub receive: usize,
}

/// What the link knows about a packet, apart from its bytes.
#[derive(Clone, Copy)]
pub(crate) struct Arrival<'a> {
    pub flow: &'a Flow,
    /// The packet's index among those that the kernel merged (GRO), which is usually also its IPv4
    /// identification.
    pub position: u16,
    /// The kernel's time of arrival, if it was asked for.
    pub timestamp: Option<u64>,
}

/// A packet that has arrived intact.
pub(crate) struct Packet<'a> {
    pub arrival: Arrival<'a>,
    pub header: Header,
    pub payload: &'a [u8],
    pub ack: Option<CarriedAck>,
}

impl<'a> Packet<'a> {
    /// Checks the ICRC and parses the headers. This needs no protocol state, so a link does it
    /// before it locks an engine.
    #[inline]
    pub fn parse(arrival: Arrival<'a>, bytes: &'a [u8], icrc: &mut Icrc) -> Option<Self> {
        let Arrival { flow, position, .. } = arrival;
        let intact = icrc.between(&flow.remote, &flow.local).verify(position, bytes)?;
        let (opcode, standard, ack) = CarriedAck::split(intact)?;
        let (header, payload) = Header::parse_as(opcode, standard)?;
        Some(Self { arrival, header, payload, ack })
    }
}
