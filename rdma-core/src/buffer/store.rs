//! Cuts blocks of registered memory into equal buffers, and keeps those that are not in use.

#![allow(unsafe_code)]

use std::panic::AssertUnwindSafe;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use crossbeam_queue::ArrayQueue;

use super::MAX_LEN;
use super::owned::Buffer;
use super::span::Span;
use crate::error::{Error, Result};
use crate::sync::{Semaphore, lock};

/// Buffers start on their own cache line, so that neighbours do not share one with the device.
const ALIGNMENT: usize = 64;

/// Zeroed, registered memory that nothing else uses.
pub(crate) struct Block {
    pub span: Span,
    pub key: u32,
    _owner: Box<dyn Send>,
}

impl Block {
    /// # Safety
    ///
    /// While `owner` lives, `span` must be initialised memory of the host, registered under `key`,
    /// that nothing else accesses.
    pub unsafe fn new(span: Span, key: u32, owner: impl Send + 'static) -> Self {
        Self { span, key, _owner: Box::new(owner) }
    }
}

/// The part of a block that belongs to one buffer, while no [`Buffer`] has it.
pub(super) struct FreeBuffer {
    pub start: NonNull<u8>,
    pub key: u32,
}

// SAFETY: a free buffer is the sole owner of its bytes, as a `Box<[u8]>` is.
unsafe impl Send for FreeBuffer {}

type Register = dyn Fn(usize) -> Result<Block> + Send + Sync;

/// Equal buffers, registered in blocks as they are first needed.
pub(crate) struct BufferStore {
    /// It has a permit for each buffer that is not in use, whether or not that exists yet.
    pub semaphore: Semaphore,
    pub(super) domain_id: u32,
    free: ArrayQueue<FreeBuffer>,
    blocks: Mutex<Blocks>,
    buffer_len: u32,
    register: AssertUnwindSafe<Box<Register>>,
}

#[derive(Default)]
struct Blocks {
    list: Vec<Block>,
    buffers: usize,
}

impl BufferStore {
    const MAX_BUFFERS: usize = 1 << 20;

    /// `register` makes a block of the length that it is given, in the domain with `domain_id`.
    pub fn new(
        domain_id: u32,
        buffer_len: usize,
        (initial, limit): (usize, usize),
        register: Box<Register>,
    ) -> Result<Arc<Self>> {
        if buffer_len > MAX_LEN {
            return Err(Error::invalid(format!(
                "a buffer of {buffer_len} bytes is past the limit of {MAX_LEN}; use several"
            )));
        }
        if !(initial.max(1)..=Self::MAX_BUFFERS).contains(&limit) {
            return Err(Error::invalid(format!(
                "a pool's limit must be from {} to {} buffers, not {limit}",
                initial.max(1),
                Self::MAX_BUFFERS
            )));
        }
        let store = Self {
            semaphore: Semaphore::new(limit),
            domain_id,
            free: ArrayQueue::new(limit),
            blocks: Mutex::default(),
            buffer_len: buffer_len as u32,
            register: AssertUnwindSafe(register),
        };
        if initial > 0 {
            store.add_block(&mut lock(&store.blocks), initial)?;
        }
        Ok(Arc::new(store))
    }

    #[inline]
    pub fn buffer_len(&self) -> usize {
        self.buffer_len as usize
    }

    /// Gives an empty buffer to a caller that has acquired a permit. On failure it releases that.
    #[inline]
    pub fn take(self: &Arc<Self>) -> Result<Buffer> {
        let free = match self.free.pop() {
            Some(free) => free,
            None => self.grow().inspect_err(|_| self.semaphore.release(1))?,
        };
        Ok(Buffer::pooled(self.clone(), free))
    }

    #[inline]
    pub(super) fn put_back(&self, buffer: FreeBuffer) {
        let _ = self.free.push(buffer);
        self.semaphore.release(1);
    }

    /// Grows by half, so that registrations stay few and little locked memory lies unused.
    #[cold]
    fn grow(&self) -> Result<FreeBuffer> {
        let mut blocks = lock(&self.blocks);
        loop {
            if let Some(free) = self.free.pop() {
                return Ok(free);
            }
            let count =
                blocks.buffers.div_ceil(2).max(1).min(self.free.capacity() - blocks.buffers);
            // At the limit, the caller's permit stands for a buffer on its way into `free`.
            if count > 0 {
                self.add_block(&mut blocks, count)?;
            }
        }
    }

    fn add_block(&self, blocks: &mut Blocks, count: usize) -> Result<()> {
        let stride = self.buffer_len().max(1).next_multiple_of(ALIGNMENT);
        let block = (self.register)(stride.saturating_mul(count))?;
        let parts = (0..count).filter_map(|index| block.span.get(index * stride, stride));
        for start in parts.filter_map(|part| NonNull::new(part.as_ptr())) {
            let _ = self.free.push(FreeBuffer { start, key: block.key });
        }
        blocks.list.push(block);
        blocks.buffers += count;
        Ok(())
    }
}
