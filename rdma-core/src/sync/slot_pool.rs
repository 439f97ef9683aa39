//! Hands out the indices of a table's free slots, each together with permits of a semaphore.

use std::ops::Range;

use super::Semaphore;
use super::index_queue::IndexQueue;
use super::primitive::spin_loop;

/// The sole right to one free slot.
pub(crate) struct Permit(u16);

impl Permit {
    /// The right to a slot that the caller has just freed, and that is in no pool.
    #[inline(always)]
    pub fn for_freed(index: u16) -> Self {
        Self(index)
    }

    #[inline(always)]
    pub fn into_index(self) -> u16 {
        self.0
    }
}

/// There are as many permits as slots, and each holder of a slot has one permit or more, so
/// whoever gets permits also finds a free slot.
pub(crate) struct SlotPool {
    /// Its token is one free slot, so that acquiring and releasing are usually one atomic step.
    pub semaphore: Semaphore,
    other_slots: IndexQueue,
}

impl SlotPool {
    pub fn new(slots: Range<u16>) -> Self {
        let (semaphore, other_slots) = (Semaphore::new(slots.len()), IndexQueue::new(slots.len()));
        slots.for_each(|index| other_slots.push(index));
        Self { semaphore, other_slots }
    }

    /// Takes a slot and `count` permits, which must not be zero.
    #[inline(always)]
    pub fn try_acquire(&self, count: usize) -> Option<Permit> {
        Some(self.semaphore.try_acquire_with_token(count)?.map_or_else(|| self.take_slot(), Permit))
    }

    /// Takes a slot for a caller that has permits of the semaphore already. The loop repeats only
    /// if other threads took and freed slots between its two attempts.
    #[inline]
    pub fn take_slot(&self) -> Permit {
        loop {
            match self.other_slots.pop().or_else(|| self.semaphore.take_token()) {
                Some(index) => return Permit(index),
                None => spin_loop(),
            }
        }
    }

    #[inline(always)]
    pub fn release(&self, Permit(index): Permit, count: usize) {
        if !self.semaphore.try_release_with_token(count, index) {
            self.other_slots.push(index);
            self.semaphore.release(count);
        }
    }
}

#[cfg(all(test, not(rdma_loom)))]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::task::Waker;

    use super::*;

    /// Loom's models use a stand-in for the queue, so this test stresses the real one.
    #[test]
    fn no_slot_is_lost_or_held_twice() {
        let (pool, is_held) = (SlotPool::new(1..4), [const { AtomicBool::new(false) }; 4]);
        let visit = |count| {
            let mut acquire = pool.semaphore.acquire(count);
            let permit = pool.try_acquire(count).unwrap_or_else(|| {
                while acquire.poll(Waker::noop()).is_pending() {
                    std::thread::yield_now();
                }
                pool.take_slot()
            });
            let is_held = &is_held[usize::from(permit.0)];
            assert!(!is_held.swap(true, Ordering::Relaxed));
            is_held.store(false, Ordering::Relaxed);
            pool.release(permit, count);
        };
        std::thread::scope(|scope| {
            for count in [1, 1, 1, 2] {
                scope.spawn(move || (0..2000).for_each(|_| visit(count)));
            }
        });
        let mut left = Vec::from_iter(std::iter::from_fn(|| Some(pool.try_acquire(1)?.0)));
        left.sort();
        assert_eq!(left, [1, 2, 3]);
    }
}
