//! The completion queues that queue pairs share when they are given none, so that a thousand
//! connections do not cost a thousand pollers.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use rdma_core::{CompletionQueueOptions, Device, Result, Wait};
use tokio::runtime::{Handle, Id};

use super::completion_queue::{CompletionQueue, Inner};

/// The first queue is small, because an adapter locks its memory. Each further queue is four times
/// as large. Capacities are one less than a power of two, because mlx4 and mlx5 add one and then
/// round up to a power of two.
const FIRST_CAPACITY: usize = 1024 - 1;
const LARGEST_CAPACITY: usize = 64 * 1024 - 1;

static QUEUES: Mutex<Vec<(Id, Wait, Weak<Inner>)>> = Mutex::new(Vec::new());

/// The capacity of a queue that is made after `earlier` others have filled up, and that needs at
/// least `room`.
pub(crate) fn default_capacity(device: &Device, earlier: usize, room: usize) -> usize {
    let grow = |capacity: usize, _| ((capacity + 1) * 4 - 1).min(LARGEST_CAPACITY);
    (0..earlier).fold(FIRST_CAPACITY, grow).max(room).min(device.limits().queue_capacity())
}

/// Calls `reserve` with a completion queue of the current runtime that has at least `room` free
/// entries, creating one if necessary. A lock is held meanwhile, so no other caller can take them.
pub(super) fn with_room<T>(
    device: &Device,
    wait: Wait,
    room: usize,
    reserve: impl FnOnce(&CompletionQueue) -> Result<T>,
) -> Result<T> {
    let runtime = Handle::current().id();
    let mut queues = QUEUES.lock().unwrap_or_else(PoisonError::into_inner);
    queues.retain(|(.., queue)| queue.strong_count() > 0);
    let candidates = queues.iter().filter(|entry| (entry.0, entry.1) == (runtime, wait));
    let candidates = candidates.filter_map(|(.., queue)| queue.upgrade().map(CompletionQueue));
    let mut earlier = 0;
    for queue in candidates.filter(|queue| queue.device() == device) {
        if queue.room() >= room {
            return reserve(&queue);
        }
        earlier += 1;
    }
    let capacity = default_capacity(device, earlier, room);
    let queue =
        CompletionQueue::new(device, &CompletionQueueOptions::new().capacity(capacity).wait(wait))?;
    queues.push((runtime, wait, Arc::downgrade(&queue.0)));
    reserve(&queue)
}
