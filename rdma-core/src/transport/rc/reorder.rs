//! Requests that have arrived beyond a gap. They are held until it is filled, and then carried out
//! in order.

use std::collections::{BTreeMap, VecDeque};

use super::congestion::MAX_WINDOW;
use crate::wire::extensions::SackBlock;
use crate::wire::roce::Header;

/// The most memory that one engine's held packets take, and one queue pair's.
pub(super) const MAX_HELD_BYTES: usize = 64 << 20;
const MAX_BYTES_PER_PAIR: usize = 40 << 20;
/// What a held packet takes besides its payload.
const OVERHEAD: usize = 128;
/// An arrival is reported in this many acknowledgements, since they can be lost too.
const REPORTS: u8 = 3;

/// Packets that have arrived one after the other.
struct Run {
    first: u64,
    count: u8,
    reports_left: u8,
}

/// Packets are known by their number, which counts from the first sequence number and never wraps.
#[derive(Default)]
pub(super) struct ReorderBuffer {
    packets: BTreeMap<u64, (Header, Box<[u8]>)>,
    bytes: usize,
    unreported: VecDeque<Run>,
}

impl ReorderBuffer {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Holds a packet that is `ahead` of the `expected` one, and takes `count` numbers. Returns
    /// false if it is too far ahead, or would take more than `room` bytes.
    pub fn hold(
        &mut self,
        (expected, ahead, count): (u64, u64, u32),
        (header, payload): (&Header, &[u8]),
        room: usize,
    ) -> bool {
        let (number, cost) = (expected + ahead, payload.len() + OVERHEAD);
        if !self.packets.contains_key(&number) {
            if ahead > MAX_WINDOW || cost > room || self.bytes + cost > MAX_BYTES_PER_PAIR {
                return false;
            }
            self.packets.insert(number, (*header, payload.into()));
            self.bytes += cost;
        }
        let count = count.try_into().unwrap_or(u8::MAX);
        match self.unreported.back_mut() {
            // A run that has been reported is not extended, or its start would be repeated often.
            Some(run)
                if (run.first + u64::from(run.count), run.reports_left) == (number, REPORTS)
                    && run.count.checked_add(count).is_some() =>
            {
                run.count += count;
            }
            _ => self.unreported.push_back(Run { first: number, count, reports_left: REPORTS }),
        }
        if self.unreported.len() > SackBlock::MAX_PER_PACKET {
            self.unreported.pop_front();
        }
        true
    }

    /// Takes the packet with the `expected` number, and drops any before it.
    pub fn take(&mut self, expected: u64) -> Option<(Header, Box<[u8]>)> {
        while let Some(entry) = self.packets.first_entry().filter(|it| *it.key() <= expected) {
            let (number, packet) = entry.remove_entry();
            self.bytes -= packet.1.len() + OVERHEAD;
            if number == expected {
                return Some(packet);
            }
        }
        None
    }

    /// Yields the blocks for an acknowledgement. `first_psn` is the sequence number of packet 0.
    pub fn report(&mut self, expected: u64, first_psn: u32) -> impl Iterator<Item = SackBlock> {
        self.unreported.retain(|run| run.reports_left > 0 && run.first > expected);
        self.unreported.iter_mut().map(move |run| {
            run.reports_left -= 1;
            SackBlock::new(first_psn.wrapping_add(run.first as u32), run.count)
        })
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }
}
