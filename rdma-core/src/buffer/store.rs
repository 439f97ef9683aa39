//! Cuts blocks of registered memory into equal buffers, and keeps those that are not in use.
//!
//! Taking a buffer and returning it are one atomic step each, on the `free` list. The buffer that
//! came back last goes out first, since it is the likeliest to be in the cache. Only when that list
//! is empty does a taker turn to the `reserve`, which has a fair semaphore. While anybody waits
//! there, `free` is closed, so that returned buffers go to the reserve too.

#![allow(unsafe_code)]

use std::panic::AssertUnwindSafe;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::task::{Poll, Waker, ready};

use super::MAX_LEN;
use super::owned::Buffer;
use super::span::Span;
use crate::error::{Error, Result};
use crate::sync::primitive::{AtomicU32, Mutex, lock};
use crate::sync::{Acquire, FreeList, Semaphore};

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

/// One buffer's record. Only `link` changes once the buffer exists.
#[derive(Default)]
struct Entry {
    /// From `Arc::into_raw`. The buffer keeps this count in use and out of it, and gives it up once
    /// it is not in use and the [`BufferStore`] has been dropped.
    shared: AtomicPtr<Shared>,
    start: AtomicPtr<u8>,
    key: AtomicU32,
    link: AtomicU32,
}

/// The sole right to one buffer of a store. It keeps the bytes registered, and dropping it returns
/// them.
pub(super) struct Pooled(NonNull<Entry>);

impl Drop for Pooled {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the entry's count keeps it and its store alive until a push publishes its index.
        // The store can be freed from then on, so only atomics are borrowed across the push.
        unsafe {
            let shared = self.0.as_ref().shared.load(Ordering::Relaxed).cast_const();
            let index = self.0.as_ptr().offset_from_unsigned((*shared).entries.as_ptr()) as u32;
            if !(*shared).free.push(index, &self.0.as_ref().link) {
                return_to_reserve(shared, index);
            }
        }
    }
}

/// # Safety
///
/// The caller must have the sole right to the buffer `index` of `shared`, and gives it up.
#[cold]
unsafe fn return_to_reserve(shared: *const Shared, index: u32) {
    // SAFETY: the buffer's own count is still held. A second one outlasts the push.
    let this = unsafe {
        Arc::increment_strong_count(shared);
        Arc::from_raw(shared)
    };
    if this.reserve.push(index, this.link(index)) {
        this.semaphore.release(1);
    } else {
        // SAFETY: the store has been dropped without finding this buffer, so its count is ours.
        unsafe { Arc::decrement_strong_count(shared) };
    }
}

type Register = dyn Fn(usize) -> Result<Block> + Send + Sync;

/// Equal buffers, registered in blocks as they are first needed. The blocks last until this and
/// all the buffers have been dropped.
pub(crate) struct BufferStore(Arc<Shared>);

struct Shared {
    free: FreeList,
    reserve: FreeList,
    /// It has a permit for each buffer of the reserve, and for each that does not exist yet.
    semaphore: Semaphore,
    entries: Box<[Entry]>,
    /// How many [`Take`]s wait. `free` is closed unless this is zero.
    waiters: Mutex<usize>,
    blocks: Mutex<Blocks>,
    buffer_len: u32,
    domain_id: u32,
    register: AssertUnwindSafe<Box<Register>>,
}

#[derive(Default)]
struct Blocks {
    list: Vec<Block>,
    buffers: usize,
}

impl Shared {
    #[inline(always)]
    fn link(&self, index: u32) -> &AtomicU32 {
        &self.entries[index as usize].link
    }

    #[inline(always)]
    fn pop(&self, list: &FreeList) -> Option<u32> {
        list.pop(|index| self.link(index))
    }

    /// The reserve is closed only by the store's `drop`, after which nothing calls this.
    fn add_to_reserve(&self, index: u32) {
        assert!(self.reserve.push(index, self.link(index)), "the store is in use");
    }
}

impl BufferStore {
    /// `register` makes a block of the length that it is given, in the domain with `domain_id`.
    pub fn new(
        domain_id: u32,
        buffer_len: usize,
        (initial, limit): (usize, usize),
        register: Box<Register>,
    ) -> Result<Self> {
        if buffer_len > MAX_LEN {
            return Err(Error::invalid(format!(
                "a buffer of {buffer_len} bytes is past the limit of {MAX_LEN}; use several"
            )));
        }
        if !(initial.max(1)..=FreeList::MAX_LEN).contains(&limit) {
            return Err(Error::invalid(format!(
                "a pool's limit must be from {} to {} buffers, not {limit}",
                initial.max(1),
                FreeList::MAX_LEN
            )));
        }
        let store = Self(Arc::new(Shared {
            free: FreeList::new(),
            reserve: FreeList::new(),
            semaphore: Semaphore::new(limit),
            entries: (0..limit).map(|_| Entry::default()).collect(),
            waiters: Mutex::new(0),
            blocks: Mutex::default(),
            buffer_len: buffer_len as u32,
            domain_id,
            register: AssertUnwindSafe(register),
        }));
        if initial > 0 {
            store.add_block(&mut lock(&store.0.blocks), initial)?;
        }
        Ok(store)
    }

    #[inline]
    pub fn buffer_len(&self) -> usize {
        self.0.buffer_len as usize
    }

    pub fn limit(&self) -> usize {
        self.0.entries.len()
    }

    /// Gives an empty buffer, or `None` if all are in use.
    #[inline(always)]
    pub fn try_take(&self) -> Option<Result<Buffer>> {
        let index = self.0.pop(&self.0.free).map(Ok).or_else(|| self.try_reserve())?;
        Some(index.map(|index| self.buffer(index)))
    }

    #[inline(always)]
    pub fn take(&self) -> Take<'_> {
        Take { store: self, wait: None }
    }

    /// The caller has popped `index`.
    #[inline(always)]
    fn buffer(&self, index: u32) -> Buffer {
        let Shared { entries, buffer_len, domain_id, .. } = &*self.0;
        let entry = &entries[index as usize];
        let start = NonNull::new(entry.start.load(Ordering::Relaxed)).expect("the buffer exists");
        let key = entry.key.load(Ordering::Relaxed);
        Buffer::pooled(Pooled(entry.into()), start, *buffer_len, key, *domain_id)
    }

    #[cold]
    fn try_reserve(&self) -> Option<Result<u32>> {
        self.0.semaphore.try_acquire(1).then(|| self.take_reserved())
    }

    /// The caller has acquired a permit. On failure this releases it.
    fn take_reserved(&self) -> Result<u32> {
        let popped = self.0.pop(&self.0.reserve);
        popped.map_or_else(|| self.grow(), Ok).inspect_err(|_| self.0.semaphore.release(1))
    }

    /// Grows by half, so that registrations stay few and little locked memory lies unused.
    #[cold]
    fn grow(&self) -> Result<u32> {
        let mut blocks = lock(&self.0.blocks);
        loop {
            if let Some(index) = self.0.pop(&self.0.reserve) {
                return Ok(index);
            }
            let count = blocks.buffers.div_ceil(2).max(1).min(self.limit() - blocks.buffers);
            // At the limit, the caller's permit stands for a buffer on its way into the reserve.
            if count > 0 {
                self.add_block(&mut blocks, count)?;
            }
        }
    }

    fn add_block(&self, blocks: &mut Blocks, count: usize) -> Result<()> {
        let stride = self.buffer_len().max(1).next_multiple_of(ALIGNMENT);
        let block = blocks.list.push_mut((self.0.register)(stride.saturating_mul(count))?);
        // The last part is pushed first, so that buffers go out in the order of their addresses.
        for part in (0..count).rev().filter_map(|part| block.span.get(part * stride, stride)) {
            let entry = &self.0.entries[blocks.buffers];
            entry.shared.store(Arc::into_raw(self.0.clone()).cast_mut(), Ordering::Relaxed);
            entry.start.store(part.as_ptr(), Ordering::Relaxed);
            entry.key.store(block.key, Ordering::Relaxed);
            self.0.add_to_reserve(blocks.buffers as u32);
            blocks.buffers += 1;
        }
        Ok(())
    }
}

impl Drop for BufferStore {
    fn drop(&mut self) {
        let shared = &*self.0;
        for list in [&shared.free, &shared.reserve] {
            for index in list.close(|index| shared.link(index)) {
                let count = shared.entries[index as usize].shared.load(Ordering::Relaxed);
                // SAFETY: closing the list took the buffer for good, and with it the buffer's count.
                unsafe { Arc::decrement_strong_count(count) };
            }
        }
    }
}

/// A wait for a buffer. Once it has been ready, polling it again takes another.
pub(crate) struct Take<'a> {
    store: &'a BufferStore,
    wait: Option<Wait<'a>>,
}

impl Take<'_> {
    #[inline(always)]
    pub fn poll(&mut self, waker: &Waker) -> Poll<Result<Buffer>> {
        let shared = &*self.store.0;
        let index = match self.wait.is_none().then(|| shared.pop(&shared.free)).flatten() {
            Some(index) => index,
            None => ready!(self.poll_reserve(waker))?,
        };
        Poll::Ready(Ok(self.store.buffer(index)))
    }

    #[cold]
    fn poll_reserve(&mut self, waker: &Waker) -> Poll<Result<u32>> {
        if self.wait.is_none()
            && let Some(taken) = self.store.try_reserve()
        {
            return Poll::Ready(taken);
        }
        ready!(self.wait.get_or_insert_with(|| Wait::new(&self.store.0)).acquire.poll(waker));
        self.wait = None;
        Poll::Ready(self.store.take_reserved())
    }
}

/// Keeps the `free` list closed for as long as it lives.
struct Wait<'a> {
    shared: &'a Shared,
    acquire: Acquire<'a>,
}

impl<'a> Wait<'a> {
    fn new(shared: &'a Shared) -> Self {
        let mut waiters = lock(&shared.waiters);
        *waiters += 1;
        let returned = shared.free.close(|index| shared.link(index));
        drop(waiters);
        for index in returned {
            shared.add_to_reserve(index);
            shared.semaphore.release(1);
        }
        Self { shared, acquire: shared.semaphore.acquire(1) }
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        let mut waiters = lock(&self.shared.waiters);
        *waiters -= 1;
        if *waiters == 0 {
            self.shared.free.reopen();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A store on the heap. The second value has one more count for each block that is alive.
    fn store(initial: usize, limit: usize) -> (BufferStore, Arc<()>) {
        let blocks = Arc::new(());
        let weak = Arc::downgrade(&blocks);
        let register = Box::new(move |len| {
            let mut bytes = vec![0_u8; len];
            let start = NonNull::new(bytes.as_mut_ptr()).unwrap();
            // SAFETY: the block owns the vector, whose bytes nothing else reaches.
            Ok(unsafe { Block::new(Span::new(start, len), 0, (bytes, weak.upgrade())) })
        });
        (BufferStore::new(0, 8, (initial, limit), register).unwrap(), blocks)
    }

    #[test]
    #[cfg(not(rdma_loom))]
    fn the_blocks_last_until_the_store_and_its_last_buffer_are_gone() {
        let (store, blocks) = store(2, 3);
        let [first, second, third] = [(); 3].map(|()| store.try_take().unwrap().unwrap());
        assert!(store.try_take().is_none());
        drop((first, store, second));
        assert_eq!(Arc::strong_count(&blocks), 3);
        drop(third);
        assert_eq!(Arc::strong_count(&blocks), 1);
    }

    #[test]
    #[cfg(not(rdma_loom))]
    fn a_returned_buffer_goes_to_a_waiter_and_not_to_a_newcomer() {
        let (store, _blocks) = store(1, 1);
        let (held, mut waiter) = (store.try_take().unwrap().unwrap(), store.take());
        assert!(waiter.poll(Waker::noop()).is_pending());
        drop(held);
        assert!(store.try_take().is_none());
        assert!(matches!(waiter.poll(Waker::noop()), Poll::Ready(Ok(_))));
        assert!(store.try_take().is_some());
    }

    #[test]
    #[cfg(not(rdma_loom))]
    fn no_buffer_is_lost_or_held_twice() {
        let (store, blocks) = store(0, 3);
        let visit = |mark: u8| {
            let mut take = store.take();
            let mut buffer = loop {
                match take.poll(Waker::noop()) {
                    Poll::Ready(buffer) => break buffer.unwrap(),
                    Poll::Pending => std::thread::yield_now(),
                }
            };
            buffer.copy_from(&[mark; 8]).unwrap();
            std::thread::yield_now();
            assert_eq!(*buffer, [mark; 8]);
        };
        std::thread::scope(|scope| {
            for mark in 0..4 {
                scope.spawn(move || (0..300).for_each(|_| visit(mark)));
            }
        });
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| store.try_take())).len(), 3);
        drop(store);
        assert_eq!(Arc::strong_count(&blocks), 1);
    }

    #[cfg(rdma_loom)]
    mod loom_models {
        use super::*;

        #[test]
        fn a_buffer_that_is_returned_at_any_moment_reaches_a_waiter() {
            let mut builder = loom::model::Builder::new();
            builder.preemption_bound = Some(3);
            builder.check(|| {
                let store = Arc::new(store(1, 1).0);
                let held = store.try_take().unwrap().unwrap();
                let visit = move || {
                    let mut take = store.take();
                    loom::future::block_on(std::future::poll_fn(|cx| take.poll(cx.waker())))
                        .unwrap();
                };
                let other = loom::thread::spawn(visit.clone());
                drop(held);
                visit();
                other.join().unwrap();
            });
        }

        #[test]
        fn a_buffer_that_is_returned_while_its_store_is_dropped_frees_the_block_once() {
            loom::model(|| {
                let (store, blocks) = store(1, 1);
                let held = store.try_take().unwrap().unwrap();
                let other = loom::thread::spawn(move || drop(held));
                drop(store);
                other.join().unwrap();
                assert_eq!(Arc::strong_count(&blocks), 1);
            });
        }
    }
}
