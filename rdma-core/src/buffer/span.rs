//! Memory that a device may touch, and which therefore is never a Rust reference.

#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::sync::{Mutex, MutexGuard};

use crate::sync::lock;

/// A range of bytes lent to a provider. Its methods copy, and cut off what does not fit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: `new` makes its caller answer for accesses from any thread.
unsafe impl Send for Span {}
// SAFETY: as above.
unsafe impl Sync for Span {}

impl Span {
    pub const EMPTY: Self = Self { start: NonNull::dangling(), len: 0 };

    /// # Safety
    ///
    /// Whenever this span or a copy of it reads or writes, the range must be allocated and
    /// initialised. During a read, no other thread may write it and no `&mut` may point into it.
    /// During a write, no other thread may access it and no reference may point into it.
    pub unsafe fn new(start: NonNull<u8>, len: usize) -> Self {
        Self { start, len }
    }

    /// Keeps other threads from copying in memory that peers can access. The lock is chosen by the
    /// span's start, so that all registrations of one memory, on whichever devices, share it.
    pub fn lock_for_copy(self) -> MutexGuard<'static, ()> {
        #[repr(align(64))]
        struct CacheLine(Mutex<()>);
        static LOCKS: [CacheLine; 256] = [const { CacheLine(Mutex::new(())) }; 256];
        lock(&LOCKS[(self.address().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as usize].0)
    }

    pub fn len(self) -> usize {
        self.len
    }

    pub fn as_ptr(self) -> *mut u8 {
        self.start.as_ptr()
    }

    pub fn address(self) -> u64 {
        self.as_ptr().expose_provenance() as u64
    }

    pub fn get(self, offset: usize, len: usize) -> Option<Self> {
        // Not `add`, since a device's memory is no allocation.
        let start = NonNull::new(self.as_ptr().wrapping_add(offset))?;
        (offset.checked_add(len)? <= self.len).then_some(Self { start, len })
    }

    pub fn append_to(self, bytes: &mut Vec<u8>) {
        // SAFETY: `new` promises that the range is readable and that nothing writes it now.
        bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len) });
    }

    pub fn write(self, bytes: &[u8]) {
        // SAFETY: `new` promises that the range is writable, and that `bytes` is not within it.
        unsafe {
            ptr::copy_nonoverlapping(bytes.as_ptr(), self.as_ptr(), bytes.len().min(self.len))
        }
    }

    /// Like [`write`](Self::write), for a packet that the next will probably follow in memory. A
    /// processor's own prefetching stops at the end of a page, and this starts it on the next.
    #[inline]
    pub fn write_packet(self, bytes: &[u8]) {
        self.write(bytes);
        #[cfg(target_arch = "x86_64")]
        if bytes.len() >= 1024 {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            for line in 0..8 {
                let ahead = self.as_ptr().wrapping_add(bytes.len() + 64 * line);
                // SAFETY: every x86-64 processor has the instruction, and it accesses nothing.
                unsafe { _mm_prefetch::<_MM_HINT_T1>(ahead.cast()) };
            }
        }
    }

    /// Copies out of memory that an adapter may be writing by DMA, reading each byte once.
    pub fn read_volatile(self, bytes: &mut [u8]) {
        let (head, rest) = bytes.split_at_mut(self.unaligned_head(bytes.len()));
        let (words, tail) = rest.as_chunks_mut::<8>();
        let mut cursor = self.as_ptr();
        assert!(head.len() + words.len() * 8 + tail.len() <= self.len);
        // SAFETY: the cursor covers as many bytes as were just checked to fit, and is aligned
        // after the head. `new` promises that they are readable.
        unsafe {
            for byte in head {
                (*byte, cursor) = (cursor.read_volatile(), cursor.add(1));
            }
            for word in words {
                (*word, cursor) =
                    (cursor.cast::<u64>().read_volatile().to_ne_bytes(), cursor.add(8));
            }
            for byte in tail {
                (*byte, cursor) = (cursor.read_volatile(), cursor.add(1));
            }
        }
    }

    /// Copies into memory that an adapter may be accessing by DMA, writing each byte once.
    pub fn write_volatile(self, bytes: &[u8]) {
        let (head, rest) = bytes.split_at(self.unaligned_head(bytes.len()));
        let (words, tail) = rest.as_chunks::<8>();
        let mut cursor = self.as_ptr();
        assert!(bytes.len() <= self.len);
        // SAFETY: the cursor covers as many bytes as were just checked to fit, and is aligned
        // after the head. `new` promises that they are writable.
        unsafe {
            for &byte in head {
                cursor.write_volatile(byte);
                cursor = cursor.add(1);
            }
            for &word in words {
                cursor.cast::<u64>().write_volatile(u64::from_ne_bytes(word));
                cursor = cursor.add(8);
            }
            for &byte in tail {
                cursor.write_volatile(byte);
                cursor = cursor.add(1);
            }
        }
    }

    fn unaligned_head(self, len: usize) -> usize {
        (self.as_ptr().addr().wrapping_neg() % 8).min(len)
    }
}

#[cfg(any(test, fuzzing))]
impl Span {
    /// Memory for a single-threaded test, which keeps the vector and leaves it alone.
    pub fn lend(bytes: &mut Vec<u8>) -> Self {
        // SAFETY: only tests call this, and they reach the bytes through the span alone.
        unsafe { Self::new(NonNull::new(bytes.as_mut_ptr()).unwrap(), bytes.len()) }
    }

    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.append_to(&mut bytes);
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn volatile_copies_are_exact_at_every_alignment() {
        let mut bytes = vec![0; 48];
        let memory = Span::lend(&mut bytes);
        for (offset, len) in (0..9).flat_map(|offset| (0..30).map(move |len| (offset, len))) {
            memory.write(&[0; 48]);
            let pattern: Vec<u8> = (1..=len as u8).collect();
            let part = memory.get(offset, len).unwrap();
            part.write_volatile(&pattern);
            let mut expected = vec![0; 48];
            expected[offset..offset + len].copy_from_slice(&pattern);
            assert_eq!(memory.to_vec(), expected);
            let mut copy = vec![0; len];
            part.read_volatile(&mut copy);
            assert_eq!(copy, pattern);
        }
    }
}
