//! A lock-free stack of indices (Treiber's), which can be closed to further pushes.
//!
//! The caller keeps one link for each index. An index is in one list at a time, so several lists
//! can share the links.

use super::primitive::{AtomicU32, AtomicU64, Ordering};

/// The lowest bits of the head are the top index plus one, or zero if the list is empty.
const TOP: u64 = (1 << 21) - 1;
const CLOSED: u64 = 1 << 21;
/// The upper 42 bits count pushes, so that a pop that was delayed cannot mistake an index that has
/// left and come back for one that never left.
const PUSH: u64 = 1 << 22;

pub(crate) struct FreeList {
    head: AtomicU64,
}

impl FreeList {
    /// Every index is below this.
    pub const MAX_LEN: usize = 1 << 20;

    pub fn new() -> Self {
        Self { head: AtomicU64::new(0) }
    }

    /// Returns false, and does nothing, if the list is closed. A push that succeeds touches nothing
    /// after the step that publishes the index.
    #[inline(always)]
    #[must_use]
    pub fn push(&self, index: u32, link: &AtomicU32) -> bool {
        let push = |head: u64| {
            link.store((head & TOP) as u32, Ordering::Relaxed);
            (head & CLOSED == 0).then(|| (head & !TOP).wrapping_add(PUSH) | u64::from(index + 1))
        };
        self.head.fetch_update(Ordering::Release, Ordering::Relaxed, push).is_ok()
    }

    #[inline(always)]
    pub fn pop<'a>(&self, link: impl Fn(u32) -> &'a AtomicU32) -> Option<u32> {
        let pop = |head| Some(head & !TOP | u64::from(link(top(head)?).load(Ordering::Relaxed)));
        self.head.fetch_update(Ordering::Acquire, Ordering::Acquire, pop).ok().and_then(top)
    }

    /// Closes and empties the list. Each index that this yields may be pushed on another at once.
    pub fn close<'a>(&self, link: impl Fn(u32) -> &'a AtomicU32) -> impl Iterator<Item = u32> {
        let close = |head| Some(head & !TOP | CLOSED);
        let head = self.head.fetch_update(Ordering::Acquire, Ordering::Relaxed, close);
        let mut next = head.ok().and_then(top);
        std::iter::from_fn(move || {
            let index = next?;
            next = top(link(index).load(Ordering::Relaxed).into());
            Some(index)
        })
    }

    pub fn reopen(&self) {
        self.head.fetch_and(!CLOSED, Ordering::Relaxed);
    }
}

#[inline(always)]
fn top(head: u64) -> Option<u32> {
    ((head & TOP) as u32).checked_sub(1)
}
