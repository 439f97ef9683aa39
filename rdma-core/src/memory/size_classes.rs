//! Buffers of mixed sizes within one budget of registered memory.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt;
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use super::ProtectionDomain;
use super::buddy::{Buddy, Place};
use super::storage::Pinned;
use crate::buffer::{Block, Buffer, MAX_LEN, Owner, Span, TakeBack};
use crate::error::{Error, ErrorKind, Result};
use crate::sync::{Notify, Semaphore, lock};

/// The smallest buffer, which is a cache line.
const SMALLEST: usize = 64;
/// Memory is registered in blocks of at least this size, budget permitting.
const BLOCK: usize = 1 << 20;

/// Registered buffers whose capacities are powers of two, within a budget of bytes. Clones share
/// the buffers.
///
/// Memory is registered in large blocks as it is first needed, and is never given back. Whatever
/// size it was used for, it serves any other once its buffers have been dropped. Taking and
/// dropping a buffer takes a lock: for a single size, a [`BufferPool`](crate::BufferPool) is faster.
///
/// # Examples
///
/// ```
/// use rdma_core::*;
///
/// let domain = ProtectionDomain::new(&Device::open(Device::SOFT)?)?;
/// let pool = SizeClassPool::new(&domain, 1 << 16, 1 << 16)?;
/// let small = pool.try_take(100)?;
/// assert_eq!(small.capacity(), 128);
/// assert_eq!(pool.try_take(1 << 16).unwrap_err().kind(), ErrorKind::WouldBlock);
/// drop(small);
/// assert_eq!(pool.try_take(1 << 16)?.capacity(), 1 << 16);
/// # Ok::<_, Error>(())
/// ```
#[derive(Clone)]
pub struct SizeClassPool {
    shared: Arc<Shared>,
    /// What each buffer holds to keep the memory registered, and to come back.
    owner: Arc<Owner>,
}

struct Shared {
    domain: ProtectionDomain,
    largest: usize,
    block_len: usize,
    state: Mutex<State>,
    /// Its one permit goes to the first of those who wait, so that small buffers cannot starve a
    /// large one.
    turn: Semaphore,
    freed: Notify,
}

struct State {
    buddy: Buddy,
    /// In the order of the allocator's block numbers.
    blocks: Vec<Block>,
    /// The block numbers by address.
    numbers: BTreeMap<usize, usize>,
    /// How many more blocks the budget allows.
    blocks_left: usize,
}

impl SizeClassPool {
    /// A pool of buffers of up to `largest` bytes, that registers at most `budget` bytes. Nothing
    /// is registered yet.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if `largest` is past 2 GiB, or the budget does not hold one buffer of that
    /// size rounded up to a power of two.
    pub fn new(domain: &ProtectionDomain, largest: usize, budget: usize) -> Result<Self> {
        if largest > MAX_LEN {
            let message = format!("a buffer of {largest} bytes is past the limit of {MAX_LEN}");
            return Err(Error::invalid(message));
        }
        let largest = largest.max(SMALLEST).next_power_of_two();
        if budget < largest {
            let message = format!("a budget of {budget} bytes does not hold a buffer of {largest}");
            return Err(Error::invalid(message));
        }
        // The budget is used in whole blocks, so a small one gets small blocks.
        let block_len = largest.max(BLOCK.min((budget / 16).next_power_of_two()));
        let state = State {
            buddy: Buddy::new(SMALLEST, block_len),
            blocks: Vec::new(),
            numbers: BTreeMap::new(),
            blocks_left: budget / block_len,
        };
        let (domain, state, turn) = (domain.clone(), Mutex::new(state), Semaphore::new(1));
        let shared =
            Arc::new(Shared { domain, largest, block_len, state, turn, freed: Notify::default() });
        Ok(Self { owner: Owner::of_pool(shared.clone()), shared })
    }

    /// Takes an empty buffer with room for `len` bytes, without waiting.
    ///
    /// # Errors
    ///
    /// `WouldBlock` if the budget is used up or others are waiting, and otherwise as for
    /// [`take`](Self::take).
    pub fn try_take(&self, len: usize) -> Result<Buffer> {
        let capacity = self.class_of(len)?;
        let taken = if self.shared.turn.available() > 0 { self.allocate(capacity)? } else { None };
        taken.ok_or_else(|| Error::new(ErrorKind::WouldBlock, "the pool's whole budget is in use"))
    }

    /// Takes an empty buffer with room for `len` bytes. While the budget is used up, callers wait
    /// in order of arrival.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if `len` is past the pool's largest size, and `ResourcesExhausted` if the
    /// process may lock no more memory.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses no buffer.
    pub async fn take(&self, len: usize) -> Result<Buffer> {
        let (shared, capacity) = (&*self.shared, self.class_of(len)?);
        if shared.turn.available() > 0
            && let Some(buffer) = self.allocate(capacity)?
        {
            return Ok(buffer);
        }
        let mut acquire = shared.turn.acquire(1);
        poll_fn(|cx| acquire.poll(cx.waker())).await;
        let _turn = Turn(&shared.turn);
        let mut notified = shared.freed.notified();
        poll_fn(|cx| {
            notified.register(cx.waker());
            self.allocate(capacity).transpose().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    fn class_of(&self, len: usize) -> Result<usize> {
        let largest = self.shared.largest;
        if len > largest {
            let message = format!("{len} bytes are past the pool's largest size of {largest}");
            return Err(Error::invalid(message));
        }
        Ok(len.max(SMALLEST).next_power_of_two())
    }

    fn allocate(&self, capacity: usize) -> Result<Option<Buffer>> {
        let shared = &*self.shared;
        let mut state = lock(&shared.state);
        loop {
            if let Some(Place { block, offset }) = state.buddy.allocate(capacity) {
                let Block { span, key, .. } = &state.blocks[block];
                let span = span.get(offset, capacity).expect("a place is within its block");
                // SAFETY: the owner keeps the block, and the allocator gives these bytes to nobody
                // else until the buffer is dropped.
                let buffer =
                    unsafe { Buffer::owned_by(self.owner.clone(), span, *key, shared.domain.id()) };
                return Ok(Some(buffer.emptied()));
            }
            if state.blocks_left == 0 {
                return Ok(None);
            }
            let (block, number) =
                (Pinned::new_block(&shared.domain, shared.block_len)?, state.blocks.len());
            state.numbers.insert(block.span.as_ptr().addr(), number);
            state.blocks.push(block);
            state.buddy.add_block(number);
            state.blocks_left -= 1;
        }
    }
}

impl TakeBack for Arc<Shared> {
    fn take_back(&self, span: Span) {
        let (mut state, address) = (lock(&self.state), span.as_ptr().addr());
        if let Some((&start, &block)) = state.numbers.range(..=address).next_back() {
            state.buddy.free(Place { block, offset: address - start }, span.len());
        }
        drop(state);
        self.freed.notify_all();
    }
}

/// Passes the turn on when it is dropped.
struct Turn<'a>(&'a Semaphore);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.release(1);
    }
}

impl fmt::Debug for SizeClassPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SizeClassPool")
            .field("largest", &self.shared.largest)
            .finish_non_exhaustive()
    }
}
