//! Gives each queue pair of a completion queue an index, by which its completions find it.
//!
//! Some drivers repeat old completions. So that none matches a later request, an index is reused
//! as late as possible, and its slots' generations go on counting from one queue pair to the next.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use super::state::QueuePairState;

#[derive(Default)]
pub(super) struct Members {
    entries: Vec<Member>,
    /// The indices that are free, oldest first.
    free: VecDeque<usize>,
}

#[derive(Default)]
struct Member {
    state: Weak<QueuePairState>,
    /// For each slot that this index has ever had, the generation at which it was last retired.
    generations: Vec<u16>,
}

impl Members {
    /// Calls `create` with a free index and the generations of `slots` slots.
    pub fn add(
        &mut self,
        slots: usize,
        create: impl FnOnce((usize, &[u16])) -> Arc<QueuePairState>,
    ) -> Arc<QueuePairState> {
        let index = self.free.pop_front().unwrap_or_else(|| {
            self.entries.push(Member::default());
            self.entries.len() - 1
        });
        let member = &mut self.entries[index];
        member.generations.resize(slots.max(member.generations.len()), 0);
        let state = create((index, &member.generations[..slots]));
        member.state = Arc::downgrade(&state);
        state
    }

    /// Frees the index of a queue pair that has been destroyed.
    pub fn retire(&mut self, state: &QueuePairState) {
        let member = &mut self.entries[state.index];
        member.state = Weak::new();
        for (kept, latest) in member.generations.iter_mut().zip(state.slots.generations()) {
            *kept = latest;
        }
        self.free.push_back(state.index);
    }

    pub fn get(&self, index: usize) -> Option<Arc<QueuePairState>> {
        self.entries.get(index)?.state.upgrade()
    }

    pub fn all(&self) -> Vec<Arc<QueuePairState>> {
        self.entries.iter().filter_map(|member| member.state.upgrade()).collect()
    }
}
