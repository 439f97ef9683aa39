//! A small ring in ordinary memory, for the fuzzer and for loom.

use std::sync::{Arc, Mutex};

use super::ring::RingMemory;
use crate::buffer::Span;
use crate::sync::lock;
use crate::sync::primitive::{AtomicU64, Ordering};

/// A word that the peer overwrites after this many more accesses.
#[derive(Clone, Copy)]
pub(super) struct Scribble {
    pub delay: u8,
    pub offset: usize,
    pub value: u64,
}

/// Every byte is in an atomic word, so loom sees a payload that is read too early as a stale value.
#[derive(Clone)]
pub(super) struct TestMemory<const MAX_PAYLOAD: usize> {
    words: Arc<[AtomicU64]>,
    pub scribble: Arc<Mutex<Option<Scribble>>>,
}

impl<const MAX_PAYLOAD: usize> TestMemory<MAX_PAYLOAD> {
    pub fn new() -> Self {
        let words = (0..Self::LEN / 8).map(|_| AtomicU64::new(0)).collect();
        Self { words, scribble: Arc::default() }
    }

    /// An offset outside the ring panics, as it would in a real mapping.
    fn word(&self, offset: usize) -> &AtomicU64 {
        let is_due = |scribble: &mut Scribble| {
            scribble.delay = scribble.delay.saturating_sub(1);
            scribble.delay == 0
        };
        let due = lock(&self.scribble).take_if(is_due);
        if let Some(Scribble { offset, value, .. }) = due {
            self.words[offset % Self::LEN / 8].store(value, Ordering::Relaxed);
        }
        &self.words[offset / 8]
    }
}

impl<const MAX_PAYLOAD: usize> RingMemory for TestMemory<MAX_PAYLOAD> {
    const CAPACITY: usize = 8 * MAX_PAYLOAD;
    const MAX_PAYLOAD: usize = MAX_PAYLOAD;

    fn load(&self, offset: usize, ordering: Ordering) -> u64 {
        self.word(offset).load(ordering)
    }

    fn store(&self, offset: usize, value: u64, ordering: Ordering) {
        self.word(offset).store(value, ordering);
    }

    fn swap(&self, offset: usize, value: u64, ordering: Ordering) -> u64 {
        self.word(offset).swap(value, ordering)
    }

    fn copy_in(&self, offset: usize, from: Span) {
        for (at, byte) in (offset..).zip(from.to_vec()) {
            let mut bytes = self.load(at, Ordering::Relaxed).to_ne_bytes();
            bytes[at % 8] = byte;
            self.store(at, u64::from_ne_bytes(bytes), Ordering::Relaxed);
        }
    }

    fn copy_out(&self, offset: usize, to: Span) {
        let byte = |at: usize| self.load(at, Ordering::Relaxed).to_ne_bytes()[at % 8];
        to.write(&Vec::from_iter((offset..offset + to.len()).map(byte)));
    }
}
