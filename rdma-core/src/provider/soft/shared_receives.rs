//! An embedded shared receive queue.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use super::CompletionQueue;
use super::completion_queue::Entries;
use super::posting::spans_of;
use crate::error::Result;
use crate::options::QueuePairOptions;
use crate::provider::api::PostError;
use crate::transport::{Receives, SharedReceives};
use crate::work::{Request, WorkId};

pub(crate) struct SharedReceiveQueue {
    pub(super) receives: Arc<SharedReceives>,
    entries: Arc<Entries>,
}

impl SharedReceiveQueue {
    pub(super) fn new(queue: &CompletionQueue, options: &QueuePairOptions) -> Self {
        let receives = Receives::new(options.receive_depth, options.max_segments);
        Self { receives: Arc::new(SharedReceives::new(receives)), entries: queue.entries.clone() }
    }

    /// # Safety
    ///
    /// See [`crate::provider::api::QueuePair::post_send`].
    pub(super) unsafe fn post_receive(
        &self,
        request: NonNull<Request>,
        id: WorkId,
    ) -> Result<(), PostError> {
        // SAFETY: the caller lends the buffers, and the request is read before it can complete.
        // A queue pair that takes the spans keeps this queue from being destroyed.
        self.receives.post(id, unsafe { spans_of(request.as_ref()) }, &self.entries);
        Ok(())
    }

    pub(super) fn fail(&self) -> Result<()> {
        self.receives.flush(&self.entries);
        Ok(())
    }
}
