//! The 64 bits that go to the device with a request and come back with its completion.

use crate::sync::SlotKey;

/// From the top: the queue pair's place on its completion queue (20 bits), the slot (16), the
/// slot's generation (12), and how many requests of the batch follow this one (16).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct WorkId(pub u64);

impl WorkId {
    const GENERATION_SHIFT: u32 = 16;
    const SLOT_SHIFT: u32 = Self::GENERATION_SHIFT + SlotKey::GENERATION_BITS;
    const LEDGER_SHIFT: u32 = Self::SLOT_SHIFT + 16;
    pub(super) const MAX_LEDGERS: usize = 1 << (64 - Self::LEDGER_SHIFT);

    /// The id of the last request in a slot.
    pub(super) fn new(ledger: usize, key: SlotKey) -> Self {
        Self(
            (ledger as u64) << Self::LEDGER_SHIFT
                | u64::from(key.index) << Self::SLOT_SHIFT
                | u64::from(key.generation) << Self::GENERATION_SHIFT,
        )
    }

    /// The id of the request that comes `count` before the last.
    pub fn followed_by(self, count: usize) -> Self {
        Self(self.0 | u64::from(count as u16))
    }

    pub(super) fn ledger(self) -> usize {
        (self.0 >> Self::LEDGER_SHIFT) as usize
    }

    pub(super) fn key(self) -> SlotKey {
        SlotKey {
            index: (self.0 >> Self::SLOT_SHIFT) as u16,
            generation: (self.0 >> Self::GENERATION_SHIFT) as u16 % (1 << SlotKey::GENERATION_BITS),
        }
    }

    pub(super) fn followers(self) -> u16 {
        self.0 as u16
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fields_do_not_overlap() {
        for (ledger, index, generation, followers) in [
            (WorkId::MAX_LEDGERS - 1, 0, 0, 0),
            (0, u16::MAX, 0, 0),
            (0, 0, 4095, 0),
            (0, 0, 0, u16::MAX),
        ] {
            let key = SlotKey { index, generation };
            let id = WorkId::new(ledger, key).followed_by(followers.into());
            assert_eq!((id.ledger(), id.key(), id.followers()), (ledger, key, followers));
        }
    }
}
