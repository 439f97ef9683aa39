//! Puts a peer's messages back in order, and drops the repeats that a failover causes. No I/O.

use std::collections::BTreeMap;

/// How many messages a sender may be ahead of what the receiver's user has taken. Without this
/// limit a rail would stop receiving when the user does, and would then seem to have failed.
pub(super) const WINDOW: u64 = 64;

#[derive(Default)]
pub(super) struct ReceiveWindow {
    taken: u64,
    waiting: BTreeMap<u64, Vec<u8>>,
}

impl ReceiveWindow {
    /// Returns false if the sender has overstepped the window.
    pub fn insert(&mut self, sequence: u64, bytes: Vec<u8>) -> bool {
        match sequence.checked_sub(self.taken) {
            Some(WINDOW..) => return false,
            Some(_) => _ = self.waiting.entry(sequence).or_insert(bytes),
            None => {}
        }
        true
    }

    pub fn take(&mut self) -> Option<Vec<u8>> {
        self.waiting.remove(&self.taken).inspect(|_| self.taken += 1)
    }

    pub fn taken(&self) -> u64 {
        self.taken
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_come_out_once_and_in_order_within_the_window() {
        let mut receive_window = ReceiveWindow::default();
        assert!(receive_window.insert(1, vec![1]) && receive_window.take().is_none());
        assert!(receive_window.insert(0, vec![0]) && !receive_window.insert(WINDOW, vec![]));
        assert_eq!(receive_window.take(), Some(vec![0]));
        assert!(receive_window.insert(0, vec![0]) && receive_window.insert(1, vec![1]));
        assert_eq!((receive_window.take(), receive_window.take()), (Some(vec![1]), None));
        assert!(receive_window.insert(WINDOW, vec![]));
    }
}
