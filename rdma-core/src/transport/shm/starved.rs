//! The channels of one link whose messages found no shared receive.
//!
//! Each is asked to send again only when a receive is there for it. The receive is not set aside,
//! though, because a peer that has been stopped would then keep it from all other peers.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::transport::receive_queue::SharedReceiveQueue;

/// Those that wait for one shared receive queue.
struct Line {
    receives: SharedReceiveQueue,
    /// This may also hold channels that have left `waiting` since.
    order: VecDeque<u32>,
    waiting: FxHashSet<u32>,
    /// The channels that have been asked to send again, and have yet to.
    asked: FxHashSet<u32>,
}

#[derive(Default)]
pub(super) struct Starved {
    /// The key tells one shared receive queue from another.
    lines: FxHashMap<usize, Line>,
}

impl Starved {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// Adds a channel, unless it has been asked to send again already.
    pub fn add(&mut self, channel: u32, receives: &SharedReceiveQueue) {
        let line = self.lines.entry(receives.identity()).or_insert_with(|| {
            let (order, waiting, asked) = Default::default();
            Line { receives: receives.unpaused(), order, waiting, asked }
        });
        if !line.asked.contains(&channel) && line.waiting.insert(channel) {
            // A peer must not be able to grow the list by leaving it and coming back.
            if line.order.len() >= 2 * line.waiting.len() {
                line.order.retain(|other| *other != channel && line.waiting.contains(other));
            }
            line.order.push_back(channel);
        }
    }

    /// The channel has sent again, or has ended.
    pub fn remove(&mut self, channel: u32, receives: &SharedReceiveQueue) {
        if let Some(line) = self.lines.get_mut(&receives.identity()) {
            line.waiting.remove(&channel);
            line.asked.remove(&channel);
        }
    }

    /// Offers one channel to `ask` for each receive that is free. A channel for which that returns
    /// false leaves the line.
    pub fn resume(&mut self, mut ask: impl FnMut(u32) -> bool) {
        self.lines.retain(|_, line| {
            let free = if line.waiting.is_empty() { 0 } else { line.receives.len() };
            while line.asked.len() < free
                && let Some(channel) = line.order.pop_front()
            {
                if line.waiting.remove(&channel) && ask(channel) {
                    line.asked.insert(channel);
                }
            }
            !line.waiting.is_empty() || !line.asked.is_empty()
        });
    }
}
