//! A lock that is never waited for. A thread that finds it held leaves its work to the holder.

#![allow(unsafe_code)]

use super::primitive::{AtomicU32, Ordering, UnsafeCell};

const HELD: u32 = 1;
/// Somebody found the lock held, and relies on the holder to drain once more.
const AGAIN: u32 = 2;

pub(crate) struct DrainLock<T> {
    state: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: `try_with` lends the value to one thread at a time.
unsafe impl<T: Send> Sync for DrainLock<T> {}

impl<T> DrainLock<T> {
    pub fn new(value: T) -> Self {
        Self { state: AtomicU32::new(0), value: UnsafeCell::new(value) }
    }

    /// Runs `drain` unless another thread is doing so; that thread is then told to go again.
    /// Returns the result, and whether this thread was told so meanwhile.
    #[inline(always)]
    pub fn try_with<R>(&self, drain: impl FnOnce(&mut T) -> R) -> Option<(R, bool)> {
        let enter = |state| Some(if state == 0 { HELD } else { HELD | AGAIN });
        if self.state.fetch_update(Ordering::AcqRel, Ordering::Relaxed, enter) != Ok(0) {
            return None;
        }
        // SAFETY: this thread took the state from 0 to HELD, and nobody else reaches the value
        // until the swap below. A panic in `drain` leaves the lock held for good.
        let result = self.value.with_mut(
            #[inline(always)]
            |value| drain(unsafe { &mut *value }),
        );
        Some((result, self.state.swap(0, Ordering::AcqRel) & AGAIN != 0))
    }
}
