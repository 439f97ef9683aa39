//! A bounded queue of slot indices.

use super::primitive::ArrayQueue;

/// An `ArrayQueue` takes several cache lines even when it is empty. This one takes none if it can
/// hold nothing, as for the receives of each of the many queue pairs on a shared receive queue.
pub(crate) struct IndexQueue(Option<Box<ArrayQueue<u16>>>);

impl IndexQueue {
    pub fn new(capacity: usize) -> Self {
        Self((capacity > 0).then(|| Box::new(ArrayQueue::new(capacity))))
    }

    /// The caller never has more indices than the capacity.
    #[inline]
    pub fn push(&self, index: u16) {
        let _ = self.0.as_ref().map(|queue| queue.push(index));
    }

    #[inline]
    pub fn pop(&self) -> Option<u16> {
        self.0.as_ref()?.pop()
    }
}
