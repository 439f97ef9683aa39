//! The size and settings of a completion queue.

use super::Wait;
use crate::work::Fields;

/// How to make a [`CompletionQueue`](crate::CompletionQueue).
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct CompletionQueueOptions {
    pub(super) capacity: usize,
    pub(super) wait: Wait,
    pub(super) required: Fields,
    pub(super) wanted: Fields,
}

impl Default for CompletionQueueOptions {
    fn default() -> Self {
        let (required, wanted) = Default::default();
        Self { capacity: 1024, wait: Wait::default(), required, wanted }
    }
}

impl CompletionQueueOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The sum of the depths of all that will use the queue. 1,024 by default.
    ///
    /// mlx4 and mlx5 add one and round up to a power of two, so 2ⁿ − 1 locks half the memory of 2ⁿ.
    pub fn capacity(self, capacity: usize) -> Self {
        Self { capacity, ..self }
    }

    /// How the queue waits.
    pub fn wait(self, wait: Wait) -> Self {
        Self { wait, ..self }
    }

    /// Adds fields without which the queue is not made.
    pub fn require(self, fields: Fields) -> Self {
        Self { required: self.required | fields, ..self }
    }

    /// Adds fields that read `None` if the device lacks them.
    pub fn want(self, fields: Fields) -> Self {
        Self { wanted: self.wanted | fields, ..self }
    }
}
