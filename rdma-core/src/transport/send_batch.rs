//! Finished packets, grouped so that each group can leave as one segmented send.

use std::ops::Range;

use super::Flow;
use crate::address::Mtu;
use crate::buffer::Span;
use crate::wire::icrc::{self, ICRC_LEN};
use crate::wire::roce::{Header, MAX_OVERHEAD, padding};

/// What `UDP_SEGMENT` takes on every kernel that has it.
const MAX_SEGMENTS: usize = 64;
const MAX_BATCH_LEN: usize = 65_507;
/// Small enough to still be in the cache when the kernel copies it.
const CAPACITY: usize = 128 * 1024 - 8 * 1024;

/// Packets of `segment_len` bytes each, of which the last may be shorter.
pub(crate) struct Batch {
    pub flow: Flow,
    pub bytes: Range<usize>,
    pub segment_len: usize,
}

pub(crate) struct Outbox {
    pub bytes: Vec<u8>,
    pub batches: Vec<Batch>,
    /// Whether the socket can segment. If not, each packet is a batch.
    pub segmenting: bool,
}

impl Outbox {
    pub const MAX_BATCHES: usize = 64;

    pub fn new(segmenting: bool) -> Self {
        Self {
            bytes: Vec::with_capacity(CAPACITY + 2 * (Mtu::MAX.bytes() + MAX_OVERHEAD)),
            batches: Vec::with_capacity(Self::MAX_BATCHES),
            segmenting,
        }
    }

    /// A full outbox still takes one acknowledgement.
    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.bytes.len() >= CAPACITY || self.batches.len() >= Self::MAX_BATCHES - 1
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.batches.clear();
    }

    /// Adds a packet whose payload of `len` bytes is gathered from `parts`.
    #[inline]
    pub(crate) fn push(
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
    pub(crate) fn push_with(
        &mut self,
        flow: &Flow,
        header: &Header,
        len: usize,
        append_payload: impl FnOnce(&mut Vec<u8>),
    ) {
        let start = self.bytes.len();
        header.emit(len, &mut self.bytes);
        append_payload(&mut self.bytes);
        self.bytes.resize(self.bytes.len() + padding(len), 0);
        // The kernel numbers a batch's packets from 0, and the ICRC covers that number.
        let position = self.place(flow, start..self.bytes.len() + ICRC_LEN);
        let crc = icrc::compute(flow.local, flow.remote, position as u16, &self.bytes[start..]);
        self.bytes.extend_from_slice(&crc.to_le_bytes());
    }

    /// Puts a packet in a batch, and returns its position there.
    #[inline]
    fn place(&mut self, flow: &Flow, packet: Range<usize>) -> usize {
        if let Some(batch) = self.batches.last_mut().filter(|_| self.segmenting) {
            let position = batch.bytes.len() / batch.segment_len;
            if batch.bytes.len() == position * batch.segment_len
                && packet.len() <= batch.segment_len
                && position < MAX_SEGMENTS
                && packet.end - batch.bytes.start <= MAX_BATCH_LEN
                && batch.flow == *flow
            {
                batch.bytes.end = packet.end;
                return position;
            }
        }
        self.batches.push(Batch { flow: *flow, segment_len: packet.len(), bytes: packet });
        0
    }
}
