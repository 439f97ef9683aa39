//! What a requester has learnt about the bounds of its peer's memory.
//!
//! The first packet of a WRITE has a longer header than the rest, so each WRITE needs two segmented
//! sends. If every packet is a WRITE of its own, all have one length and any number share a send.
//! But then a WRITE that runs out of bounds would land in part, so only WRITEs within bounds that
//! the peer has already accepted are split that way.

use std::ops::Range;

/// The addresses that the latest successful WRITEs under one key have spanned.
#[derive(Default)]
pub(super) struct WriteBounds {
    key: u32,
    addresses: Range<u64>,
}

impl WriteBounds {
    pub fn cover(&self, key: u32, address: u64, len: usize) -> bool {
        let end = address.saturating_add(len as u64);
        key == self.key && self.addresses.start <= address && end <= self.addresses.end
    }

    pub fn extend(&mut self, key: u32, address: u64, len: usize) {
        let mut addresses = address..address.saturating_add(len as u64);
        if key == self.key && !self.addresses.is_empty() {
            addresses.start = addresses.start.min(self.addresses.start);
            addresses.end = addresses.end.max(self.addresses.end);
        }
        *self = Self { key, addresses };
    }
}
