//! Posted receives, in the order in which they are filled.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::scatter_gather::{SgList, SgQueue};
use crate::buffer::Span;
use crate::sync::lock;
use crate::work::{RawCompletion, Reason, Status, WorkId};

pub(crate) struct ReceiveQueue {
    posted: VecDeque<(WorkId, SgList)>,
    buffers: SgQueue,
}

impl ReceiveQueue {
    pub fn new(depth: usize, max_segments: usize) -> Self {
        Self { posted: VecDeque::with_capacity(depth), buffers: SgQueue::new(depth, max_segments) }
    }

    pub fn len(&self) -> usize {
        self.posted.len()
    }

    pub fn is_empty(&self) -> bool {
        self.posted.is_empty()
    }

    #[inline]
    pub fn push(&mut self, id: WorkId, spans: impl IntoIterator<Item = Span>) {
        self.posted.push_back((id, self.buffers.push(spans)));
    }

    /// Copies `bytes` into the oldest receive. Returns false, and copies nothing, if there is no
    /// receive or they do not fit.
    #[inline]
    pub fn fill(&self, offset: usize, bytes: &[u8]) -> bool {
        let oldest = self.posted.front().filter(|(_, list)| offset + bytes.len() <= list.len);
        oldest.map(|&(_, list)| self.buffers.scatter(list, offset, bytes)).is_some()
    }

    /// The parts of the oldest receive that hold `len` bytes from `offset` on, if it has room for a
    /// message of `total` bytes.
    #[inline]
    pub(super) fn parts_of_oldest(
        &self,
        offset: usize,
        len: usize,
        total: usize,
    ) -> Option<impl Iterator<Item = Span>> {
        let &(_, list) = self.posted.front().filter(|(_, list)| total <= list.len)?;
        Some(self.buffers.parts(list, offset, len))
    }

    #[inline]
    pub fn pop(&mut self) -> Option<WorkId> {
        let (id, list) = self.posted.pop_front()?;
        self.buffers.pop(list);
        Some(id)
    }

    /// Removes each receive and yields its completion. The oldest gets `status`, and the others are
    /// flushed.
    pub fn flush(
        &mut self,
        mut status: Status,
        reason: Reason,
    ) -> impl Iterator<Item = RawCompletion> {
        std::iter::from_fn(move || {
            let status = std::mem::replace(&mut status, Status::FLUSHED);
            Some(RawCompletion { reason, ..RawCompletion::of(self.pop()?, status) })
        })
    }
}

/// Receives that queue pairs take one at a time, each as a message begins.
pub(crate) struct SharedReceiveQueue {
    /// The queue pairs may be in different engines, hence the lock. It holds `None` once the queue
    /// has been closed.
    queue: Arc<Mutex<Option<ReceiveQueue>>>,
    is_paused: AtomicBool,
}

impl SharedReceiveQueue {
    pub fn new(depth: usize, max_segments: usize) -> Self {
        let queue = Arc::new(Mutex::new(Some(ReceiveQueue::new(depth, max_segments))));
        Self { queue, is_paused: false.into() }
    }

    /// A handle to the same receives for one queue pair, which can be paused by itself.
    pub fn for_queue_pair(&self) -> Arc<Self> {
        Arc::new(self.unpaused())
    }

    pub(super) fn unpaused(&self) -> Self {
        Self { queue: self.queue.clone(), is_paused: false.into() }
    }

    /// A number that all handles to the same receives have in common.
    pub(super) fn identity(&self) -> usize {
        Arc::as_ptr(&self.queue).addr()
    }

    pub(super) fn len(&self) -> usize {
        lock(&self.queue).as_ref().map_or(0, ReceiveQueue::len)
    }

    pub(super) fn is_paused(&self) -> bool {
        self.is_paused.load(Ordering::Relaxed)
    }

    /// While this handle is paused, it gives no receive.
    pub fn pause(&self, is_paused: bool) {
        self.is_paused.store(is_paused, Ordering::Relaxed);
    }

    /// Returns false if the queue has been closed.
    pub fn post(&self, id: WorkId, spans: impl IntoIterator<Item = Span>) -> bool {
        lock(&self.queue).as_mut().map(|receives| receives.push(id, spans)).is_some()
    }

    pub(super) fn move_oldest_to(&self, own: &mut ReceiveQueue) {
        if !self.is_paused()
            && let Some(shared) = &mut *lock(&self.queue)
            && let Some(&(id, list)) = shared.posted.front()
        {
            own.push(id, shared.buffers.parts(list, 0, list.len));
            shared.pop();
        }
    }

    /// Refuses receives from now on, and returns those that are still posted.
    pub fn close(&self) -> Option<ReceiveQueue> {
        lock(&self.queue).take()
    }
}
