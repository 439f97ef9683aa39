//! Shares the link's send buffer among an engine's paths.
//!
//! A packet stays charged to its socket until it has left the host, so peers behind a slow interface
//! can fill the buffer and block everybody. Bulk data on paths with a queue therefore gets only half
//! of it, in turns. The rest is for acknowledgements, short messages and paths that drain at once.

use std::collections::VecDeque;

/// While others wait, a turn is this many packets.
const TURN: usize = 8;

/// Which part of the buffer a sender may use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Claim {
    /// The first half, if nobody is waiting for it.
    Bulk,
    /// The first half, after waiting.
    Turn,
    /// All but the last eighth, which is for acknowledgements and handshakes.
    Prompt,
}

pub(crate) struct SendBuffer {
    capacity: usize,
    /// At most this much is in use: what the link last reported, and all that was sent since.
    used: usize,
    /// The queue pairs that wait for room in the first half, and for any room at all.
    pub(super) waiting: VecDeque<u32>,
    pub(super) waiting_prompt: VecDeque<u32>,
}

impl SendBuffer {
    pub(super) fn new(capacity: usize) -> Self {
        Self { capacity, used: 0, waiting: VecDeque::new(), waiting_prompt: VecDeque::new() }
    }

    /// Whether somebody waits for the link to [report](Self::set_used) that there is room.
    #[inline]
    pub fn is_awaited(&self) -> bool {
        !self.waiting.is_empty() || !self.waiting_prompt.is_empty()
    }

    pub fn set_used(&mut self, used: usize) {
        self.used = used;
    }

    #[inline]
    pub(super) fn charge(&mut self, bytes: usize) {
        self.used = self.used.saturating_add(bytes);
    }

    /// How many packets that `cost` so much each may be sent now.
    #[inline]
    pub(super) fn allowance(&self, claim: Claim, cost: usize) -> usize {
        let fits = |limit: usize| limit.saturating_sub(self.used).div_ceil(cost);
        match claim {
            Claim::Prompt => fits(self.capacity / 8 * 7),
            _ if self.waiting.is_empty() => fits(self.capacity / 2),
            Claim::Turn => fits(self.capacity / 2).min(TURN),
            Claim::Bulk => 0,
        }
    }

    /// Takes the next queue pair whose wait is over, and says which line it was in.
    #[inline]
    pub(super) fn next_turn(&mut self) -> Option<(u32, Claim)> {
        if !self.waiting_prompt.is_empty() && self.allowance(Claim::Prompt, 1) > 0 {
            Some((self.waiting_prompt.pop_front()?, Claim::Prompt))
        } else if !self.waiting.is_empty() && self.allowance(Claim::Turn, 1) > 0 {
            Some((self.waiting.pop_front()?, Claim::Bulk))
        } else {
            None
        }
    }
}
