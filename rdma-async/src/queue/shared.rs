//! The completion queues that queue pairs share when they are given none, so that a thousand
//! connections do not cost a thousand pollers.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::runtime::{Handle, Id};

use super::completion_queue::{CompletionQueue, Driven};
use crate::{CompletionQueueOptions, Device, Result, Wait};

/// Small, since an adapter locks the queue's memory. Each further queue is four times as large.
/// Each is one short of a power of two, because mlx4 and mlx5 add one and then round up to one.
const FIRST_CAPACITY: usize = 1024 - 1;
const LARGEST_CAPACITY: usize = 64 * 1024 - 1;

static QUEUES: Mutex<Vec<(Id, Wait, Weak<Driven>)>> = Mutex::new(Vec::new());

/// Lends `reserve` a queue of this runtime that has `room`, and that nobody else takes it from.
pub(super) fn with_room<T>(
    device: &Device,
    wait: Wait,
    room: usize,
    reserve: impl FnOnce(&CompletionQueue) -> Result<T>,
) -> Result<T> {
    let runtime = Handle::current().id();
    let mut queues = QUEUES.lock().unwrap_or_else(PoisonError::into_inner);
    queues.retain(|(.., queue)| queue.strong_count() > 0);
    let alike = queues.iter().filter(|entry| (entry.0, entry.1) == (runtime, wait));
    let alike = alike.filter_map(|(.., queue)| queue.upgrade().map(CompletionQueue));
    let mut capacity = FIRST_CAPACITY;
    for queue in alike.filter(|queue| queue.device() == device) {
        if queue.room() >= room {
            return reserve(&queue);
        }
        capacity = ((capacity + 1) * 4 - 1).min(LARGEST_CAPACITY);
    }
    let capacity = capacity.max(room).min(device.limits().queue_capacity());
    let queue =
        CompletionQueue::new(device, &CompletionQueueOptions::new().capacity(capacity).wait(wait))?;
    queues.push((runtime, wait, Arc::downgrade(&queue.0)));
    reserve(&queue)
}
