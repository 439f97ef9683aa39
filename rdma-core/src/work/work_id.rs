//! The 64 bits that go to the device with a request and come back with its completion: `wr_id`.

/// Names one use of one slot of a queue pair. The generation tells that use from earlier ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SlotKey {
    pub index: u16,
    pub generation: u16,
}

impl SlotKey {
    pub const GENERATION_BITS: u32 = 12;
}

/// From the top, it holds the queue pair's index on its completion queue (20 bits), the slot (16),
/// the slot's generation (12), and how many requests of the batch follow this one (16).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct WorkId(pub u64);

impl WorkId {
    const GENERATION_SHIFT: u32 = 16;
    const SLOT_SHIFT: u32 = Self::GENERATION_SHIFT + SlotKey::GENERATION_BITS;
    const PAIR_SHIFT: u32 = Self::SLOT_SHIFT + 16;
    pub const MAX_QUEUE_PAIRS: usize = 1 << (64 - Self::PAIR_SHIFT);

    /// The id of the last request in a slot.
    pub fn new(pair_index: usize, key: SlotKey) -> Self {
        Self(
            (pair_index as u64) << Self::PAIR_SHIFT
                | u64::from(key.index) << Self::SLOT_SHIFT
                | u64::from(key.generation) << Self::GENERATION_SHIFT,
        )
    }

    /// The id of the request that comes `count` before the last.
    pub fn followed_by(self, count: usize) -> Self {
        Self(self.0 | u64::from(count as u16))
    }

    pub fn pair_index(self) -> usize {
        (self.0 >> Self::PAIR_SHIFT) as usize
    }

    pub fn key(self) -> SlotKey {
        SlotKey {
            index: (self.0 >> Self::SLOT_SHIFT) as u16,
            generation: (self.0 >> Self::GENERATION_SHIFT) as u16 % (1 << SlotKey::GENERATION_BITS),
        }
    }

    pub fn followers(self) -> u16 {
        self.0 as u16
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fields_do_not_overlap() {
        for (pair, index, generation, followers) in [
            (WorkId::MAX_QUEUE_PAIRS - 1, 0, 0, 0),
            (0, u16::MAX, 0, 0),
            (0, 0, 4095, 0),
            (0, 0, 0, u16::MAX),
        ] {
            let key = SlotKey { index, generation };
            let id = WorkId::new(pair, key).followed_by(followers.into());
            assert_eq!((id.pair_index(), id.key(), id.followers()), (pair, key, followers));
        }
    }
}
