//! The synchronisation that the completion path is made of. Nothing here knows about RDMA.

mod drain_lock;
mod driver_state;
mod free_list;
mod index_queue;
mod latch;
#[cfg(all(test, rdma_loom))]
mod loom_models;
mod notify;
pub(crate) mod primitive;
mod semaphore;
mod slot_pool;
mod spmc_queue;
mod unwind;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use drain_lock::DrainLock;
pub(crate) use driver_state::{DriverState, WaiterCounts};
pub(crate) use free_list::FreeList;
pub(crate) use latch::Latch;
pub(crate) use notify::{Notified, Notify};
pub(crate) use semaphore::{Acquire, Semaphore, Ticket};
pub(crate) use slot_pool::{Permit, SlotPool};
pub(crate) use spmc_queue::SpmcQueue;
pub(crate) use unwind::{contain_panic, wake};

/// Locks whether or not a holder panicked, because `Drop` takes these locks and must not panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
