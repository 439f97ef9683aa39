//! The order in which a discovery sends its SMPs.
//!
//! SMPs have no flow control, and a switch drops those that overflow its few buffers. So each node
//! gets only a small window, and the speed comes from asking many nodes at once.

use std::collections::VecDeque;

use rdma_core::Guid;
use rustc_hash::FxHashMap;

use super::walk::Probe;

/// The most SMPs that one node has to handle at a time. ibnetdiscover keeps as many in flight.
pub(super) const NODE_WINDOW: usize = 2;

#[derive(Default)]
pub(super) struct Schedule {
    /// The probes that fit their node's window, oldest first, which keeps routes short.
    ready: VecDeque<Probe>,
    windows: FxHashMap<Option<Guid>, Window>,
}

#[derive(Default)]
struct Window {
    /// How many of the node's probes are ready or in flight.
    used: usize,
    waiting: VecDeque<Probe>,
}

impl Schedule {
    pub fn push(&mut self, probe: Probe) {
        let window = self.windows.entry(probe.target.handler()).or_default();
        if window.used < NODE_WINDOW {
            window.used += 1;
            self.ready.push_back(probe);
        } else {
            window.waiting.push_back(probe);
        }
    }

    /// Takes a probe that may be sent now. It counts against its node's window until it is passed
    /// to [`Self::finish`].
    pub fn pop(&mut self) -> Option<Probe> {
        self.ready.pop_front()
    }

    pub fn finish(&mut self, probe: &Probe) {
        let Some(window) = self.windows.get_mut(&probe.target.handler()) else { return };
        match window.waiting.pop_front() {
            Some(next) => self.ready.push_back(next),
            None => window.used -= 1,
        }
    }
}
