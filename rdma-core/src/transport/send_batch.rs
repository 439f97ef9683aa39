//! Outgoing packets, grouped so that each group can leave as one segmented send (UDP GSO).

use std::ops::Range;

use super::packet::Flow;
use crate::address::Mtu;
use crate::buffer::Span;
use crate::wire::icrc::{self, ICRC_LEN};
use crate::wire::roce::{Header, MAX_OVERHEAD, SOCKET_INDEX_OFFSET, padding};

/// The limits of `UDP_SEGMENT` that hold on every kernel that has it.
const MAX_SEGMENTS: usize = 64;
const MAX_GROUP_LEN: usize = 65_507;
/// A batch is kept small enough to still be in the cache when the kernel copies it.
const CAPACITY: usize = 120 * 1024;

/// Consecutive packets of one flow. Each is `segment_len` bytes long, but the last may be shorter.
pub(crate) struct GsoGroup {
    pub flow: Flow,
    pub bytes: Range<usize>,
    pub segment_len: usize,
}

pub(crate) struct SendBatch {
    pub bytes: Vec<u8>,
    pub groups: Vec<GsoGroup>,
    pub(super) packets: usize,
    /// Without segmentation offload, each packet is a group of its own.
    pub has_gso: bool,
}

impl SendBatch {
    pub const MAX_GROUPS: usize = 64;

    pub fn new(has_gso: bool) -> Self {
        Self {
            bytes: Vec::with_capacity(CAPACITY + 2 * (Mtu::MAX.bytes() + MAX_OVERHEAD)),
            groups: Vec::with_capacity(Self::MAX_GROUPS),
            packets: 0,
            has_gso,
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

    /// Fills in each packet's ICRC. This needs no protocol state, so a link does it after it has
    /// unlocked the engine.
    #[inline]
    pub fn write_icrcs(&mut self) {
        for GsoGroup { flow, bytes, segment_len } in &self.groups {
            // The kernel numbers a group's IPv4 packets from 0, and the ICRC covers that number.
            for (id, packet) in (0..).zip(self.bytes[bytes.clone()].chunks_mut(*segment_len)) {
                let (covered, trailer) = packet.split_at_mut(packet.len() - ICRC_LEN);
                let crc = icrc::compute(flow.local, flow.remote, id, covered);
                trailer.copy_from_slice(&crc.to_le_bytes());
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
        self.push_with(flow, header, len, |bytes| {
            parts.into_iter().for_each(|part| part.append_to(bytes));
        });
    }

    #[inline]
    pub(super) fn push_with(
        &mut self,
        flow: &Flow,
        header: &Header,
        len: usize,
        append_payload: impl FnOnce(&mut Vec<u8>),
    ) {
        let start = self.bytes.len();
        self.packets += 1;
        header.emit(len, &mut self.bytes);
        self.bytes[start + SOCKET_INDEX_OFFSET] |= flow.socket_index;
        append_payload(&mut self.bytes);
        // A write of fixed length is cheaper than one of the exact length.
        let end = self.bytes.len() + padding(len) + ICRC_LEN;
        self.bytes.extend_from_slice(&[0; 8]);
        self.bytes.truncate(end);
        match self.groups.last_mut() {
            Some(group) if self.has_gso && group.can_take(flow, end - start) => {
                group.bytes.end = end;
            }
            _ => {
                let group = GsoGroup { flow: *flow, bytes: start..end, segment_len: end - start };
                self.groups.push(group);
            }
        }
    }
}

impl GsoGroup {
    #[inline]
    fn can_take(&self, flow: &Flow, packet_len: usize) -> bool {
        let segments = self.bytes.len() / self.segment_len;
        self.bytes.len() == segments * self.segment_len
            && packet_len <= self.segment_len
            && segments < MAX_SEGMENTS
            && self.bytes.len() + packet_len <= MAX_GROUP_LEN
            && self.flow == *flow
            && !flow.may_fragment
    }
}
