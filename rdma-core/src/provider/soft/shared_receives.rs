//! An embedded shared receive queue.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use super::completion_queue::CompletionQueue;
use super::posting::spans_of;
use crate::error::Result;
use crate::options::QueuePairOptions;
use crate::provider::api::{self, PostError};
use crate::transport::SharedReceiveQueue;
use crate::work::{RawCompletion, Reason, Request, Status, WorkId};

pub(crate) struct SharedReceives {
    pub(super) receives: Arc<SharedReceiveQueue>,
    queue: Arc<CompletionQueue>,
}

impl SharedReceives {
    pub(super) fn new(queue: &Arc<CompletionQueue>, options: &QueuePairOptions) -> Self {
        let receives = SharedReceiveQueue::new(options.receive_depth, options.max_segments);
        Self { receives: Arc::new(receives), queue: queue.clone() }
    }
}

impl api::ReceiveQueue for SharedReceives {
    unsafe fn post_receive(&self, request: NonNull<Request>, id: WorkId) -> Result<(), PostError> {
        // SAFETY: the caller lends the buffers, and the request is read before it can complete.
        // A queue pair that takes the spans keeps this queue from being destroyed.
        if !self.receives.post(id, unsafe { spans_of(request.as_ref()) }) {
            self.queue.ring.complete(RawCompletion::of(id, Status::FLUSHED));
        }
        self.queue.on_shared_receives_posted();
        Ok(())
    }

    fn fail(&self) -> Result<()> {
        if let Some(mut receives) = self.receives.close() {
            let flushed = receives.flush(Status::FLUSHED, Reason::Unstated);
            flushed.for_each(|completion| self.queue.ring.complete(completion));
        }
        Ok(())
    }

    unsafe fn destroy(&mut self) -> Result<()> {
        self.fail()
    }
}
