//! Chooses the packet header for an outgoing frame.

use super::ethernet::{Addressing, Flow};
use super::{Cast, ExtendedLid, PortConfig};
use crate::address::Mac;
use crate::wire::vnic::{self, HEADER_LEN, Header};

bitflags::bitflags! {
    /// The flags in a packet's [`Metadata`].
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct PacketFlags: u8 {
        /// There is no packet to send, because the frame has no Ethernet header, the buffer is too
        /// small, or no rule gives a DLID.
        const ENCAPSULATION_ERROR = 1;
    }
}

/// What a carrier is told about an outgoing packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Metadata {
    dlid: ExtendedLid,
    len: u16,
    vl: u8,
    entropy: u8,
    flags: PacketFlags,
}

impl Metadata {
    /// Where the packet goes.
    pub fn dlid(&self) -> ExtendedLid {
        self.dlid
    }

    /// The packet's length.
    pub fn packet_len(&self) -> usize {
        self.len.into()
    }

    /// The virtual lane.
    pub fn vl(&self) -> u8 {
        self.vl
    }

    /// A hash of the frame's flow. Fabrics use it to keep a flow's packets on one path.
    pub fn entropy(&self) -> u8 {
        self.entropy
    }

    /// The flags, which say whether encapsulation failed.
    pub fn flags(&self) -> PacketFlags {
        self.flags
    }
}

impl PortConfig {
    /// Turns the frame at offset [`HEADER_LEN`] of `buffer` into a packet that starts at offset 0,
    /// without moving the frame.
    ///
    /// This only applies the addressing rules.
    /// [`VirtualPort::encapsulate`](super::VirtualPort::encapsulate) also checks the port's state
    /// and MTU, and updates its counters.
    #[inline]
    pub fn encapsulate(&self, buffer: &mut [u8], frame_len: usize) -> Metadata {
        let flow = Flow::of(frame_in(buffer, frame_len));
        self.encapsulate_flow(buffer, frame_len, flow)
    }

    #[inline]
    pub(super) fn encapsulate_flow(&self, buffer: &mut [u8], len: usize, flow: Flow) -> Metadata {
        let failed = Metadata { flags: PacketFlags::ENCAPSULATION_ERROR, ..Metadata::default() };
        let Some(Addressing { destination, priority }) = Addressing::of(frame_in(buffer, len))
        else {
            return failed;
        };
        let entropy = flow.hash.to_le_bytes().into_iter().fold(0, |sum, byte| sum ^ byte);
        let cast = if destination.is_multicast() { Cast::Multicast } else { Cast::Unicast };
        let (dlid, class) = (self.dlid(destination, entropy), self.class(cast, priority));
        if dlid.get() == 0 {
            return failed;
        }
        let header = Header {
            slid: self.lid(),
            dlid,
            sc: class.sc(),
            rc: (self.routing_control() >> (4 * flow.kind) & 7) as u8,
            p_key: self.p_key(),
            entropy: entropy.into(),
            switch_id: self.switch_id(),
        };
        vnic::encapsulate(&header, buffer, len).map_or(failed, |len| Metadata {
            dlid,
            len: len as u16,
            vl: class.vl(),
            entropy,
            flags: PacketFlags::empty(),
        })
    }

    #[inline]
    fn dlid(&self, destination: Mac, entropy: u8) -> ExtendedLid {
        if let Some(dlid) = self.mac_table().lookup(destination) {
            dlid
        } else if destination.is_multicast() {
            self.multicast_lid()
        } else if destination.is_local() {
            let [.., low, middle, high] = destination.octets();
            ExtendedLid::from_low_bits(u32::from_le_bytes([low, middle, high, 0]))
        } else {
            let mask = self.default_mask();
            let skipped = ((entropy >> 4) + (entropy & 0xf)).checked_rem(mask.count_ones() as u8);
            let rest = (0..skipped.unwrap_or(0)).fold(mask, |mask, _| mask & (mask - 1));
            self.default_lids().get(rest.trailing_zeros() as usize).copied().unwrap_or_default()
        }
    }
}

/// The frame that follows the header's space in `buffer`, or an empty slice if the buffer is too
/// short.
#[inline]
pub(super) fn frame_in(buffer: &[u8], len: usize) -> &[u8] {
    buffer.get(HEADER_LEN..).and_then(|rest| rest.get(..len)).unwrap_or_default()
}
