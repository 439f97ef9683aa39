//! The synchronisation that the completion path is made of. Nothing here knows about RDMA.

mod credits;
mod demand;
mod drain_lock;
#[cfg(all(test, rdma_loom))]
mod loom_models;
mod primitive;
mod room;
mod signal;
mod slot;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use credits::{Credits, Reservation};
pub(crate) use demand::{Demand, DemandSnapshot};
pub(crate) use drain_lock::DrainLock;
pub(crate) use room::{Room, Vacancy};
pub(crate) use signal::Signal;
pub(crate) use slot::{Claim, Kind, Outcome, Route, SlotKey, SlotTable};

/// Locks whether or not a holder panicked: `Drop` takes these locks and must not panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
