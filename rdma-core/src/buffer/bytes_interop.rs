//! Buffers as the `bytes` crate's types.

#![allow(unsafe_code)]

use bytes::buf::UninitSlice;
use bytes::{BufMut, Bytes};

use super::Buffer;

// SAFETY: the chunk is the rest of the capacity, which is initialised and this buffer's alone.
/// Appends, up to the capacity.
unsafe impl BufMut for Buffer {
    fn remaining_mut(&self) -> usize {
        self.capacity() - self.len()
    }

    unsafe fn advance_mut(&mut self, count: usize) {
        self.set_len(self.len().saturating_add(count)).expect("advanced past the capacity");
    }

    fn chunk_mut(&mut self) -> &mut UninitSlice {
        // SAFETY: the span is used only through the result, which borrows this buffer exclusively.
        unsafe {
            let spare = self.span(true).as_ptr().add(self.len());
            UninitSlice::from_raw_parts_mut(spare, self.remaining_mut())
        }
    }
}

/// Copies nothing. The buffer goes back to its pool when the last clone is dropped.
impl From<Buffer> for Bytes {
    fn from(buffer: Buffer) -> Self {
        Self::from_owner(buffer)
    }
}
