//! Posted receives, in the order in which they are filled.

use std::collections::VecDeque;
use std::sync::Mutex;

use super::Sink;
use super::scatter_gather::{Extent, SpanQueue};
use crate::buffer::Span;
use crate::sync::lock;
use crate::work::{RawCompletion, Reason, Status, WorkId};

pub(crate) struct Receives {
    posted: VecDeque<(WorkId, Extent)>,
    spans: SpanQueue,
}

impl Receives {
    pub fn new(depth: usize, max_segments: usize) -> Self {
        Self { posted: VecDeque::with_capacity(depth), spans: SpanQueue::new(depth * max_segments) }
    }

    pub fn len(&self) -> usize {
        self.posted.len()
    }

    pub fn is_empty(&self) -> bool {
        self.posted.is_empty()
    }

    #[inline]
    pub fn push(&mut self, id: WorkId, spans: impl IntoIterator<Item = Span>) {
        self.posted.push_back((id, self.spans.push(spans)));
    }

    /// Copies `bytes` into the oldest. False, and nothing is copied, if they do not fit.
    #[inline]
    pub fn fill(&self, offset: usize, bytes: &[u8]) -> bool {
        let fits = |(_, extent): &&(WorkId, Extent)| offset + bytes.len() <= extent.len;
        let oldest = self.posted.front().filter(fits);
        oldest.map(|&(_, extent)| self.spans.scatter(extent, offset, bytes)).is_some()
    }

    #[inline]
    pub fn pop(&mut self) -> Option<WorkId> {
        let (id, extent) = self.posted.pop_front()?;
        self.spans.release(extent);
        Some(id)
    }

    /// Fails them all, the oldest with `status`.
    pub fn flush(&mut self, mut status: Status, reason: Reason, sink: &impl Sink) {
        while let Some(id) = self.pop() {
            sink.complete(RawCompletion { reason, ..RawCompletion::of(id, status) });
            status = Status::FLUSHED;
        }
    }
}

/// Receives that queue pairs take one at a time, as a message begins. `None` once flushed.
pub(crate) struct SharedReceives(Mutex<Option<Receives>>);

impl SharedReceives {
    pub fn new(receives: Receives) -> Self {
        Self(Mutex::new(Some(receives)))
    }

    pub fn post(&self, id: WorkId, spans: impl IntoIterator<Item = Span>, sink: &impl Sink) {
        match &mut *lock(&self.0) {
            Some(receives) => receives.push(id, spans),
            None => sink.complete(RawCompletion::of(id, Status::FLUSHED)),
        }
    }

    /// Moves the oldest, if there is one, to a queue pair's own.
    pub(crate) fn lend(&self, own: &mut Receives) {
        if let Some(shared) = &mut *lock(&self.0)
            && let Some(&(id, extent)) = shared.posted.front()
        {
            own.push(id, shared.spans.parts(extent, 0, extent.len));
            shared.pop();
        }
    }

    pub fn flush(&self, sink: &impl Sink) {
        if let Some(mut receives) = lock(&self.0).take() {
            receives.flush(Status::FLUSHED, Reason::Unstated, sink);
        }
    }
}
