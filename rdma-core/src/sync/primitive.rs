//! The primitives under the lock-free code. They are loom's while its models are being checked.

#[cfg(all(test, rdma_loom))]
pub(crate) use modelled::*;
#[cfg(not(all(test, rdma_loom)))]
pub(crate) use real::*;

#[cfg(not(all(test, rdma_loom)))]
mod real {
    pub use std::hint::spin_loop;
    pub use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering, fence};
    pub use std::sync::{Mutex, MutexGuard, OnceLock};

    pub use crossbeam_queue::{ArrayQueue, SegQueue};
    pub use futures::task::AtomicWaker;

    /// Stores to a word that other threads may be changing by read-modify-writes.
    #[inline(always)]
    pub fn overwrite(word: &AtomicU32, value: u32, ordering: Ordering) {
        word.store(value, ordering);
    }

    /// `std`'s cell behind loom's interface.
    pub struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

    impl<T> UnsafeCell<T> {
        pub fn new(value: T) -> Self {
            Self(std::cell::UnsafeCell::new(value))
        }

        #[inline(always)]
        pub fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
            access(self.0.get())
        }
    }
}

/// Loom has no queues and no `OnceLock`. The ones here promise no more ordering than the real
/// ones do, so that they cannot make up for an ordering that is too weak elsewhere. Loom switches
/// threads only before its own operations, so what follows such an operation is atomic with it.
#[cfg(all(test, rdma_loom))]
mod modelled {
    use std::collections::VecDeque;
    use std::task::Waker;

    pub use loom::cell::UnsafeCell;
    pub use loom::hint::spin_loop;
    pub use loom::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering, fence};
    pub use loom::sync::{Mutex, MutexGuard};

    use crate::sync::lock;

    /// Loom lets a read-modify-write take effect after a store that it did not read, which the memory
    /// model forbids. A swap beforehand puts the two in order, and adds no synchronisation.
    pub fn overwrite(word: &AtomicU32, value: u32, ordering: Ordering) {
        word.swap(value, Ordering::Relaxed);
        word.store(value, ordering);
    }

    /// Loom's waker cell behind the interface of the one in `futures`.
    #[derive(Default)]
    pub struct AtomicWaker(loom::future::AtomicWaker);

    impl AtomicWaker {
        pub fn register(&self, waker: &Waker) {
            self.0.register_by_ref(waker);
        }

        pub fn take(&self) -> Option<Waker> {
            self.0.take_waker()
        }
    }

    /// A pop is ordered after the pushes before it, and nothing is ordered after a pop.
    pub struct SegQueue<T> {
        items: std::sync::Mutex<VecDeque<T>>,
        pushes: AtomicU32,
    }

    impl<T> SegQueue<T> {
        pub fn new() -> Self {
            Self { items: Default::default(), pushes: AtomicU32::new(0) }
        }

        pub fn push(&self, item: T) {
            self.pushes.fetch_add(1, Ordering::Release);
            lock(&self.items).push_back(item);
        }

        pub fn pop(&self) -> Option<T> {
            self.pushes.fetch_add(0, Ordering::Acquire);
            lock(&self.items).pop_front()
        }

        pub fn is_empty(&self) -> bool {
            self.pushes.fetch_add(0, Ordering::Relaxed);
            lock(&self.items).is_empty()
        }
    }

    pub struct ArrayQueue<T>(SegQueue<T>, usize);

    impl<T> ArrayQueue<T> {
        pub fn new(capacity: usize) -> Self {
            Self(SegQueue::new(), capacity)
        }

        pub fn push(&self, item: T) -> Result<(), T> {
            self.0.push(item);
            assert!(lock(&self.0.items).len() <= self.1, "the queue overflowed");
            Ok(())
        }

        pub fn pop(&self) -> Option<T> {
            self.0.pop()
        }

        pub fn capacity(&self) -> usize {
            self.1
        }
    }

    pub struct OnceLock<T>(std::sync::OnceLock<T>, AtomicBool);

    impl<T> OnceLock<T> {
        pub fn new() -> Self {
            Self(std::sync::OnceLock::new(), AtomicBool::new(false))
        }

        pub fn get(&self) -> Option<&T> {
            self.1.load(Ordering::Acquire).then(|| self.0.get()).flatten()
        }

        pub fn set(&self, value: T) -> Result<(), T> {
            self.1.swap(true, Ordering::AcqRel);
            self.0.set(value)
        }
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
