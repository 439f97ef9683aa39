//! The indices of free slots.

use crossbeam_queue::ArrayQueue;

use super::primitive::{AtomicU32, Ordering, spin_loop};

const NONE: u32 = u32::MAX;

pub(super) struct FreeList {
    /// One that was freed lately. It is cheaper to reach than the queue, and still in the cache.
    spare: AtomicU32,
    rest: ArrayQueue<u16>,
}

impl FreeList {
    pub fn new(len: u16) -> Self {
        let rest = ArrayQueue::new(usize::from(len.max(1)));
        (0..len).for_each(|index| _ = rest.push(index));
        Self { spare: AtomicU32::new(NONE), rest }
    }

    /// The caller must be entitled to one. It goes round again only if others took and freed some
    /// between its two looks.
    #[inline(always)]
    pub fn pop(&self) -> u16 {
        loop {
            let spare = u16::try_from(self.spare.swap(NONE, Ordering::Acquire)).ok();
            match spare.or_else(|| self.rest.pop()) {
                Some(index) => return index,
                None => spin_loop(),
            }
        }
    }

    #[inline(always)]
    pub fn push(&self, index: u16) {
        if self
            .spare
            .compare_exchange(NONE, index.into(), Ordering::Release, Ordering::Relaxed)
            .is_err()
        {
            let _ = self.rest.push(index);
        }
    }
}
