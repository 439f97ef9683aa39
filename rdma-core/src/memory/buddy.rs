//! A buddy allocator: it halves free pieces to get small ones, and joins halves that are both free.

use std::collections::BTreeSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub block: usize,
    pub offset: usize,
}

/// All sizes are powers of two, from the smallest piece up to a whole block.
pub(super) struct Buddy {
    smallest: usize,
    /// The free pieces of each size, smallest size first.
    free: Vec<BTreeSet<Place>>,
}

impl Buddy {
    pub fn new(smallest: usize, block_len: usize) -> Self {
        Self { smallest, free: vec![BTreeSet::new(); (block_len / smallest).ilog2() as usize + 1] }
    }

    pub fn add_block(&mut self, block: usize) {
        let whole = self.free.len() - 1;
        self.free[whole].insert(Place { block, offset: 0 });
    }

    /// Splits the smallest piece that fits, and of those the lowest, which keeps large ones whole.
    pub fn allocate(&mut self, len: usize) -> Option<Place> {
        let wanted = self.order(len);
        let (found, place) = (wanted..self.free.len())
            .find_map(|order| Some((order, self.free[order].pop_first()?)))?;
        for order in wanted..found {
            self.free[order]
                .insert(Place { offset: place.offset + (self.smallest << order), ..place });
        }
        Some(place)
    }

    pub fn free(&mut self, mut place: Place, len: usize) {
        let mut order = self.order(len);
        while order + 1 < self.free.len()
            && self.free[order]
                .remove(&Place { offset: place.offset ^ self.smallest << order, ..place })
        {
            place.offset &= !(self.smallest << order);
            order += 1;
        }
        self.free[order].insert(place);
    }

    fn order(&self, len: usize) -> usize {
        (len / self.smallest).ilog2() as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_never_overlap_and_join_into_whole_blocks_again() {
        for seed in 0..500 {
            let (mut random, mut buddy) = (fastrand::Rng::with_seed(seed), Buddy::new(2, 64));
            (0..2).for_each(|block| buddy.add_block(block));
            let (mut taken, mut is_used) = (Vec::<(Place, usize)>::new(), [[false; 64]; 2]);
            for _ in 0..100 {
                let len = 2 << random.u8(..6);
                if let Some(place) = buddy.allocate(len) {
                    let bytes = &mut is_used[place.block][place.offset..][..len];
                    assert!(!bytes.contains(&true), "seed {seed}");
                    bytes.fill(true);
                    taken.push((place, len));
                } else {
                    let (place, len) = taken.swap_remove(random.usize(..taken.len()));
                    is_used[place.block][place.offset..][..len].fill(false);
                    buddy.free(place, len);
                }
            }
            taken.into_iter().for_each(|(place, len)| buddy.free(place, len));
            assert_eq!(std::iter::from_fn(|| buddy.allocate(64)).count(), 2, "seed {seed}");
        }
    }
}
