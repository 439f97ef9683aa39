//! Outgoing packets, grouped so that each group can leave as one segmented send (UDP GSO).

use std::ops::Range;

use super::packet::Flow;
use crate::address::Mtu;
use crate::buffer::Span;
use crate::wire::extensions::CarriedAck;
use crate::wire::icrc::{ICRC_LEN, Icrc};
use crate::wire::roce::{Destination, Header, MAX_OVERHEAD, SOCKET_INDEX_OFFSET, padding};

/// The limits of `UDP_SEGMENT` that hold on every kernel that has it.
const MAX_SEGMENTS: u16 = 64;
const MAX_GROUP_LEN: usize = 65_507;
/// A batch is kept small enough to still be in the cache when the kernel copies it.
const CAPACITY: usize = 120 * 1024;

/// Consecutive packets of one flow. Each is `segment_len` bytes long, but the last may be shorter.
pub(crate) struct GsoGroup {
    pub flow: Flow,
    pub bytes: Range<usize>,
    pub segment_len: usize,
    /// The kernel numbers a group's IPv4 packets from 0, and the ICRC covers that number.
    pub segments: u16,
    /// A bit for each packet whose ICRC was computed while its payload was copied.
    pub sealed: u64,
}

pub(crate) struct SendBatch {
    pub bytes: Vec<u8>,
    pub groups: Vec<GsoGroup>,
    pub(super) packets: usize,
    /// Without segmentation offload, each packet is a group of its own.
    pub has_gso: bool,
    icrc: Icrc,
}

impl SendBatch {
    pub const MAX_GROUPS: usize = 64;

    pub fn new(has_gso: bool) -> Self {
        Self {
            bytes: Vec::with_capacity(CAPACITY + 2 * (Mtu::MAX.bytes() + MAX_OVERHEAD)),
            groups: Vec::with_capacity(Self::MAX_GROUPS),
            packets: 0,
            has_gso,
            icrc: Icrc::default(),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    /// A full batch still has room for one acknowledgement.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.bytes.len() >= CAPACITY || self.groups.len() >= Self::MAX_GROUPS - 1
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.groups.clear();
        self.packets = 0;
    }

    /// Fills in the ICRCs that are still missing. This needs no protocol state, so a link
    /// does it after it has unlocked the engine.
    #[inline]
    pub fn write_icrcs(&mut self) {
        for GsoGroup { flow, bytes, segment_len, sealed, .. } in &self.groups {
            let icrc = self.icrc.between(&flow.local, &flow.remote);
            let packets = (0..).zip(self.bytes[bytes.clone()].chunks_mut(*segment_len));
            for (id, packet) in packets.filter(|(id, _)| sealed >> id & 1 == 0) {
                let (covered, trailer) = packet.split_at_mut(packet.len() - ICRC_LEN);
                trailer.copy_from_slice(&icrc.compute(id, covered).to_le_bytes());
            }
        }
    }

    /// Adds a packet whose payload of `len` bytes is gathered from `parts`.
    #[inline]
    pub(super) fn push(
        &mut self,
        flow: &Flow,
        header: &Header,
        len: usize,
        parts: impl IntoIterator<Item = Span>,
    ) {
        if !Span::has_fast_crc(len) || padding(len) != 0 {
            return self.push_with(flow, header, len, |bytes| {
                parts.into_iter().for_each(|part| part.append_to(bytes));
            });
        }
        let start = self.bytes.len();
        let group = self.begin_packet(flow, header, len);
        let id = group.segments - 1;
        group.sealed |= 1 << id;
        let head = &self.bytes[start..];
        let crc = self.icrc.between(&flow.local, &flow.remote).start(id, head, head.len() + len);
        let crc =
            parts.into_iter().fold(crc, |crc, part| part.append_with_crc(&mut self.bytes, crc));
        self.bytes.extend_from_slice(&crc.to_le_bytes());
    }

    #[inline]
    pub(super) fn push_with(
        &mut self,
        flow: &Flow,
        header: &Header,
        len: usize,
        append_payload: impl FnOnce(&mut Vec<u8>),
    ) {
        let end = self.begin_packet(flow, header, len).bytes.end;
        append_payload(&mut self.bytes);
        // A write of fixed length is cheaper than one of the exact length.
        self.bytes.extend_from_slice(&[0; 8]);
        self.bytes.truncate(end);
    }

    /// Appends the headers of a packet with a payload of `len` bytes, and returns its group, which
    /// already covers all of the packet.
    #[inline]
    fn begin_packet(&mut self, flow: &Flow, header: &Header, len: usize) -> &mut GsoGroup {
        let start = self.bytes.len();
        self.packets += 1;
        header.emit(len, &mut self.bytes);
        self.bytes[start + SOCKET_INDEX_OFFSET] |= flow.socket_index;
        let end = self.bytes.len() + len + padding(len) + ICRC_LEN;
        if !(self.has_gso
            && self.groups.last().is_some_and(|last| last.can_take(flow, end - start)))
        {
            let (flow, bytes, segment_len) = (*flow, start..start, end - start);
            self.groups.push(GsoGroup { flow, bytes, segment_len, segments: 0, sealed: 0 });
        }
        let group = self.groups.last_mut().expect("there was a group, or one has been added");
        (group.bytes.end, group.segments) = (end, group.segments + 1);
        group
    }

    /// Has the last packet carry `ack`, if it is a lone SEND or WRITE for the queue pair `number` at
    /// the end of `flow`, and stays within `mtu`. Returns whether it does.
    #[inline]
    pub(super) fn carry(
        &mut self,
        flow: &Flow,
        (number, mtu): (u32, usize),
        ack: CarriedAck,
    ) -> bool {
        let Some(group) = self.groups.last_mut().filter(|group| group.segments == 1) else {
            return false;
        };
        let packet = &mut self.bytes[group.bytes.clone()];
        // A sealed packet is long, and computing its ICRC again would cost more than is saved.
        let can_carry = CarriedAck::fits(packet[0])
            && Destination::peek(packet) == Some(Destination::Connected(number))
            && group.flow == *flow
            && group.sealed == 0
            && packet.len() + CarriedAck::LEN <= mtu + MAX_OVERHEAD;
        if can_carry {
            packet[0] |= CarriedAck::OPCODE_BITS;
            self.bytes.truncate(group.bytes.end - ICRC_LEN);
            self.bytes.extend_from_slice(&ack.emit());
            self.bytes.extend_from_slice(&[0; ICRC_LEN]);
            (group.bytes.end, group.segment_len) =
                (self.bytes.len(), group.segment_len + CarriedAck::LEN);
        }
        can_carry
    }
}

impl GsoGroup {
    #[inline]
    fn can_take(&self, flow: &Flow, packet_len: usize) -> bool {
        self.bytes.len() == usize::from(self.segments) * self.segment_len
            && packet_len <= self.segment_len
            && self.segments < MAX_SEGMENTS
            && self.bytes.len() + packet_len <= MAX_GROUP_LEN
            && self.flow == *flow
            && !flow.may_fragment
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::packet::{Arrival, Packet};
    use crate::wire::roce::{Aeth, Operation, Position, Syndrome};

    const MTU: usize = 256;
    const ACK: CarriedAck =
        CarriedAck { psn: 5, aeth: Aeth { syndrome: Syndrome::Ack { credits: Some(4) }, msn: 6 } };

    fn flow(socket_index: u8) -> Flow {
        let [local, remote] = [1, 2].map(|last| ([192, 0, 2, last], 5000).into());
        Flow { socket_index, ..Flow::new(local, remote) }
    }

    fn send(batch: &mut SendBatch, flow: &Flow, payload: &[u8]) -> Header {
        let position = Position { first: true, last: true };
        let header = Header::new(7, 9, Operation::Send { position, immediate: None });
        batch.push_with(flow, &header, payload.len(), |bytes| bytes.extend(payload));
        header
    }

    #[test]
    fn packets_for_different_sockets_say_so_and_share_no_group() {
        let mut batch = SendBatch::new(true);
        [3, 3, 0].into_iter().for_each(|index| _ = send(&mut batch, &flow(index), b"ping"));
        let describe =
            |it: &GsoGroup| (batch.bytes[it.bytes.start + SOCKET_INDEX_OFFSET], it.segments);
        assert!(batch.groups.iter().map(describe).eq([(3, 2), (0, 1)]));
    }

    #[test]
    fn a_lone_request_carries_one_acknowledgement_for_its_own_queue_pair() {
        let (mut batch, flow) = (SendBatch::new(true), flow(0));
        assert!(!batch.carry(&flow, (7, MTU), ACK));
        let header = send(&mut batch, &flow, b"hello");
        assert!(!batch.carry(&flow, (8, MTU), ACK));
        assert!(batch.carry(&flow, (7, MTU), ACK) && !batch.carry(&flow, (7, MTU), ACK));
        batch.write_icrcs();
        let arrival =
            Arrival { flow: &Flow::new(flow.remote, flow.local), position: 0, timestamp: None };
        let packet = Packet::parse(arrival, &batch.bytes, &mut Icrc::default()).unwrap();
        assert_eq!((packet.header, packet.payload, packet.ack), (header, &b"hello"[..], Some(ACK)));
    }
}
