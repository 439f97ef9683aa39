//! The room in one queue: a credit for each request, and a free slot for each operation.

use std::ops::Range;

use crossbeam_queue::ArrayQueue;

use super::Credits;
use super::primitive::spin_loop;

/// The sole right to a free slot.
pub(crate) struct Vacancy(pub(super) u16);

pub(crate) struct Room {
    /// One free slot travels with them, so that entering and leaving are one atomic step each.
    pub credits: Credits,
    other_slots: ArrayQueue<u16>,
}

impl Room {
    /// As many credits as slots.
    pub fn new(slots: Range<u16>) -> Self {
        let (credits, other_slots) =
            (Credits::new(slots.len()), ArrayQueue::new(slots.len().max(1)));
        slots.for_each(|index| _ = other_slots.push(index));
        Self { credits, other_slots }
    }

    /// Takes `count` credits, which must not be zero, and a slot.
    #[inline(always)]
    pub fn try_enter(&self, count: usize) -> Option<Vacancy> {
        Some(self.credits.try_take_with_token(count)?.map_or_else(|| self.vacancy(), Vacancy))
    }

    /// The slot for a caller that has taken credits. It goes round again only if others took and
    /// freed some between its two looks.
    #[inline]
    pub fn vacancy(&self) -> Vacancy {
        loop {
            match self.other_slots.pop().or_else(|| self.credits.take_token()) {
                Some(index) => return Vacancy(index),
                None => spin_loop(),
            }
        }
    }

    #[inline(always)]
    pub fn leave(&self, Vacancy(index): Vacancy, count: usize) {
        if !self.credits.try_give_with_token(count, index) {
            let _ = self.other_slots.push(index);
            self.credits.give(count);
        }
    }
}

#[cfg(all(test, not(rdma_loom)))]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::task::Waker;

    use super::*;

    /// Loom cannot see inside the queue, so this stresses the real one.
    #[test]
    fn no_slot_is_lost_or_held_twice() {
        let (room, is_held) = (Room::new(1..4), [const { AtomicBool::new(false) }; 4]);
        let visit = |count| {
            let mut place = room.credits.reserve(count);
            let vacancy = room.try_enter(count).unwrap_or_else(|| {
                while place.poll(Waker::noop()).is_pending() {
                    std::thread::yield_now();
                }
                room.vacancy()
            });
            let is_held = &is_held[usize::from(vacancy.0)];
            assert!(!is_held.swap(true, Ordering::Relaxed));
            is_held.store(false, Ordering::Relaxed);
            room.leave(vacancy, count);
        };
        std::thread::scope(|scope| {
            for count in [1, 1, 1, 2] {
                scope.spawn(move || (0..2000).for_each(|_| visit(count)));
            }
        });
        let mut left = Vec::from_iter(std::iter::from_fn(|| Some(room.try_enter(1)?.0)));
        left.sort();
        assert_eq!(left, [1, 2, 3]);
    }
}
