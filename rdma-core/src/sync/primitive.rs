//! The primitives under the protocols in this folder; loom's when the models are being checked.

#[cfg(all(test, rdma_loom))]
pub(super) use modelled::*;
#[cfg(not(all(test, rdma_loom)))]
pub(super) use real::*;

#[cfg(not(all(test, rdma_loom)))]
mod real {
    pub use std::hint::spin_loop;
    pub use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
    pub use std::sync::{Mutex, MutexGuard};

    pub use futures::task::AtomicWaker;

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

#[cfg(all(test, rdma_loom))]
mod modelled {
    use std::task::Waker;

    pub use loom::cell::UnsafeCell;
    pub use loom::hint::spin_loop;
    pub use loom::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
    pub use loom::sync::{Mutex, MutexGuard};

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

        pub fn wake(&self) {
            self.0.wake();
        }
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
