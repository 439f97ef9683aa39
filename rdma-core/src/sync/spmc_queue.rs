//! A bounded queue of slot indices, with one producer and any number of consumers.
//!
//! Unlike an `ArrayQueue`, it takes no atomic read-modify-write step to push or to be found empty,
//! which is what a receiver that spins does most.

use super::primitive::{AtomicU32, AtomicU64, Ordering};

pub(crate) struct SpmcQueue {
    /// How many indices have ever been popped, and how many pushed.
    head: AtomicU64,
    tail: AtomicU64,
    /// Their number is a power of two.
    cells: Box<[AtomicU32]>,
}

impl SpmcQueue {
    pub fn new(capacity: usize) -> Self {
        let cells = (0..capacity.next_power_of_two()).map(|_| AtomicU32::new(0)).collect();
        Self { head: AtomicU64::new(0), tail: AtomicU64::new(0), cells }
    }

    #[inline(always)]
    fn cell(&self, position: u64) -> &AtomicU32 {
        &self.cells[position as usize & (self.cells.len() - 1)]
    }

    /// Each push must happen after the one before it. The caller never has more indices than the
    /// capacity, and pushes one again only after the pop that took it.
    #[inline(always)]
    pub fn push(&self, index: u16) {
        let tail = self.tail.load(Ordering::Relaxed);
        self.cell(tail).store(index.into(), Ordering::Relaxed);
        self.tail.store(tail + 1, Ordering::Release);
    }

    #[inline(always)]
    pub fn pop(&self) -> Option<u16> {
        let mut index = 0;
        let pop = |head| {
            (head < self.tail.load(Ordering::Acquire)).then(|| {
                index = self.cell(head).load(Ordering::Relaxed);
                head + 1
            })
        };
        self.head.fetch_update(Ordering::AcqRel, Ordering::Acquire, pop).ok()?;
        Some(index as u16)
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        let head = self.head.load(Ordering::Relaxed);
        self.tail.load(Ordering::Relaxed).saturating_sub(head) as usize
    }
}
