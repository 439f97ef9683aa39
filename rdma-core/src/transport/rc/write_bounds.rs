//! What a requester has learnt of the bounds of its peer's memory.

use std::ops::Range;

use crate::transport::SendWork;

/// The extent of the latest WRITEs that the peer accepted, under one key.
///
/// A WRITE's first packet is longer than the rest, so each needs two segmented sends. Sent as one
/// WRITE for each packet, any number share a send. But then a WRITE that runs out of bounds would
/// land in part, so only those within known bounds go that way.
#[derive(Default)]
pub(crate) struct Accepted {
    key: u32,
    addresses: Range<u64>,
}

impl Accepted {
    pub fn covers(&self, work: &SendWork, len: usize) -> bool {
        let end = work.remote_address.saturating_add(len as u64);
        let is_within = self.addresses.start <= work.remote_address && end <= self.addresses.end;
        work.remote_key == self.key && is_within
    }

    pub fn add(&mut self, work: &SendWork, len: usize) {
        let mut new = work.remote_address..work.remote_address.saturating_add(len as u64);
        if work.remote_key == self.key && !self.addresses.is_empty() {
            new = new.start.min(self.addresses.start)..new.end.max(self.addresses.end);
        }
        *self = Self { key: work.remote_key, addresses: new };
    }
}
