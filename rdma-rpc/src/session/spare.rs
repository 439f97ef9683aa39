//! Memory for large bodies, which is used again once they have been dropped.
//!
//! The allocator would return it to the kernel, and faulting new pages in and zeroing them costs a
//! third as much as moving the body does.

use std::collections::VecDeque;
use std::sync::Mutex;

use crate::sync::lock;

/// The allocator reuses smaller blocks well by itself.
const MIN_LEN: usize = 64 << 10;
/// The most that the process keeps. With `MIN_LEN`, that also bounds the search for a block.
const MAX_BYTES: usize = 64 << 20;

static SPARES: Spares = Spares::new();

/// At least `len` bytes, which may be left from another body until they have been overwritten.
pub(super) struct Block {
    bytes: Vec<u8>,
    len: usize,
}

impl Block {
    pub fn new(len: usize) -> Self {
        Self { bytes: SPARES.take(len), len }
    }
}

impl AsRef<[u8]> for Block {
    fn as_ref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl AsMut<[u8]> for Block {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.len]
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        SPARES.put(std::mem::take(&mut self.bytes));
    }
}

/// The blocks from the oldest to the newest, and the sum of their lengths.
struct Spares(Mutex<(VecDeque<Vec<u8>>, usize)>);

impl Spares {
    const fn new() -> Self {
        Self(Mutex::new((VecDeque::new(), 0)))
    }

    fn take(&self, len: usize) -> Vec<u8> {
        if !(MIN_LEN..=MAX_BYTES).contains(&len) {
            return vec![0; len];
        }
        // There are eight sizes for each power of two, so at most an eighth is wasted.
        let size = len.next_multiple_of(1 << (len.ilog2() - 3));
        let mut guard = lock(&self.0);
        let (blocks, total) = &mut *guard;
        let spare = blocks.iter().rposition(|it| it.len() == size).and_then(|at| blocks.remove(at));
        *total -= spare.as_ref().map_or(0, Vec::len);
        drop(guard);
        spare.unwrap_or_else(|| vec![0; size])
    }

    fn put(&self, block: Vec<u8>) {
        if !(MIN_LEN..=MAX_BYTES).contains(&block.len()) {
            return;
        }
        // Freeing can take long, so it happens after the lock has been released.
        let mut evicted = Vec::new();
        let (blocks, total) = &mut *lock(&self.0);
        *total += block.len();
        blocks.push_back(block);
        while *total > MAX_BYTES
            && let Some(oldest) = blocks.pop_front()
        {
            *total -= oldest.len();
            evicted.push(oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_serves_similar_lengths_until_newer_ones_push_it_out() {
        let spares = Spares::new();
        let mut block = spares.take(1_000_000);
        assert_eq!(block.len(), 1 << 20);
        block[0] = 7;
        spares.put(block);
        assert_eq!(spares.take(900_000)[0], 0);
        let block = spares.take(1 << 20);
        assert_eq!(block[0], 7);
        spares.put(block);
        spares.put(spares.take(MAX_BYTES));
        spares.put(spares.take(MAX_BYTES + 1));
        assert_eq!((spares.take(1 << 20)[0], lock(&spares.0).1), (0, MAX_BYTES));
    }
}
