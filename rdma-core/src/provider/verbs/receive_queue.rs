//! Shared receive queues and work queues.

#![allow(unsafe_code)]

use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use zerocopy::FromZeros;

use super::abi::*;
use super::{CompletionQueue, Domain, created, frames, locking_error, offered, post, status};
use crate::error::{Error, Result};
use crate::options::{FrameOptions, QueuePairOptions};
use crate::provider::api::{self, FatalErrorHandler, PostError, ReceiveQueue as _};
use crate::work::{Request, WorkId};

#[derive(Clone, Copy)]
enum Raw {
    Shared(NonNull<ibv_srq>, PostSrqRecv),
    Work(NonNull<ibv_wq>),
}

/// A shared receive queue or a work queue. Dropping it without `destroy` leaks it.
pub(crate) struct ReceiveQueue {
    raw: Raw,
    domain: Arc<Domain>,
    queue: Arc<CompletionQueue>,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for ReceiveQueue {}
// SAFETY: as above.
unsafe impl Sync for ReceiveQueue {}

impl ReceiveQueue {
    pub fn shared(
        domain: &Arc<Domain>,
        queue: &Arc<CompletionQueue>,
        options: &QueuePairOptions,
    ) -> Result<Self> {
        let device = &domain.device;
        let post = device.operation(|context| context.post_srq_recv)?;
        let (max_wr, max_sge) = (options.receive_depth as u32, options.max_segments as u32);
        let mut attributes = ibv_srq_init_attr { max_wr, max_sge, ..FromZeros::new_zeroed() };
        // SAFETY: the domain is live, and the new queue holds it.
        let raw =
            created(unsafe { (device.verbs.ibv_create_srq)(domain.raw.as_ptr(), &mut attributes) })
                .map_err(|error| {
                    locking_error(
                        format_args!("make a shared receive queue of {max_wr} on {}", device.name),
                        error,
                    )
                })?;
        Ok(Self { raw: Raw::Shared(raw, post), domain: domain.clone(), queue: queue.clone() })
    }

    pub fn work(
        domain: &Arc<Domain>,
        queue: &Arc<CompletionQueue>,
        options: &FrameOptions,
    ) -> Result<Self> {
        let device = &domain.device;
        let failed = |error| frames::raw_error("make a work queue", device, error);
        let mut attributes = ibv_wq_init_attr {
            wq_type: IBV_WQT_RQ,
            max_wr: options.pair.receive_depth as u32,
            max_sge: options.pair.max_segments as u32,
            pd: domain.raw.as_ptr(),
            cq: queue.raw.as_ptr(),
            comp_mask: IBV_WQ_INIT_ATTR_FLAGS,
            create_flags: if options.strip_cvlan { IBV_WQ_FLAGS_CVLAN_STRIPPING } else { 0 },
            ..FromZeros::new_zeroed()
        };
        let create = offered(device.extensions.create_wq).map_err(failed)?;
        // SAFETY: the domain and the completion queue are live, and the new queue holds both.
        // Setting up what counts its events is left to the caller, which in C is an inline function.
        let raw = unsafe {
            let raw = created(create(device.context.as_ptr(), &mut attributes)).map_err(failed)?;
            let work = raw.as_ptr();
            ((*work).mutex, (*work).cond) =
                (libc::PTHREAD_MUTEX_INITIALIZER, libc::PTHREAD_COND_INITIALIZER);
            (*work).events_completed = 0;
            raw
        };
        let mut this = Self { raw: Raw::Work(raw), domain: domain.clone(), queue: queue.clone() };
        if let Err(error) = this.move_to(IBV_WQS_RDY) {
            // SAFETY: the queue is dropped next.
            unsafe { this.destroy() }?;
            return Err(failed(error));
        }
        Ok(this)
    }

    /// Returns the shared receive queue, or null if this is a work queue.
    pub(super) fn as_shared(&self) -> *mut ibv_srq {
        if let Raw::Shared(raw, _) = self.raw { raw.as_ptr() } else { ptr::null_mut() }
    }

    pub(super) fn as_work(&self) -> *mut ibv_wq {
        if let Raw::Work(raw) = self.raw { raw.as_ptr() } else { ptr::null_mut() }
    }

    /// Changes a work queue's state. A shared receive queue has no states, so it is left alone.
    fn move_to(&self, wq_state: u32) -> io::Result<()> {
        let Raw::Work(raw) = self.raw else { return Ok(()) };
        let mut attributes =
            ibv_wq_attr { attr_mask: IBV_WQ_ATTR_STATE, wq_state, ..FromZeros::new_zeroed() };
        // SAFETY: the queue is live, and the attributes are a whole struct.
        status(unsafe {
            offered(self.domain.device.extensions.modify_wq)?(raw.as_ptr(), &mut attributes)
        })
    }

    /// # Safety
    ///
    /// The arguments must be valid for `ibv_post_recv`.
    #[inline]
    unsafe fn post(&self, work: *mut ibv_recv_wr, refused: *mut *mut ibv_recv_wr) -> libc::c_int {
        // SAFETY: the queue is live, and the rest is the caller's promise.
        unsafe {
            match self.raw {
                Raw::Shared(raw, post) => post(raw.as_ptr(), work, refused),
                Raw::Work(raw) => (*raw.as_ptr())
                    .post_recv
                    .map_or(libc::EOPNOTSUPP, |post| post(raw.as_ptr(), work, refused)),
            }
        }
    }

    fn address(&self) -> usize {
        match self.raw {
            Raw::Shared(raw, _) => raw.addr().get(),
            Raw::Work(raw) => raw.addr().get(),
        }
    }

    #[cold]
    fn error(&self, action: &str, error: io::Error) -> Error {
        Error::os(format_args!("{action} a receive queue of {}", self.domain.device.name), error)
    }
}

impl api::ReceiveQueue for ReceiveQueue {
    #[inline]
    unsafe fn post_receive(&self, request: NonNull<Request>, id: WorkId) -> Result<(), PostError> {
        // SAFETY: the queue is live, and the caller answers for the request and its memory.
        let code =
            unsafe { post::receive(request, id.0, |work, refused| self.post(work, refused)) };
        status(code)
            .map_err(|error| PostError { error: self.error("post to", error), partly: false })
    }

    unsafe fn post_receives(&self, chain: &[api::ChainedReceive]) -> Result<(), (usize, Error)> {
        // SAFETY: the queue is live, and the caller answers for the requests and their memory.
        let posted = unsafe { post::receives(chain, 0, |work, refused| self.post(work, refused)) };
        posted.or_else(|(count, code)| {
            status(code).map_err(|error| (count, self.error("post to", error)))
        })
    }

    fn on_fatal_error(&self, handler: FatalErrorHandler) {
        self.domain.device.events.watch(self.address(), handler);
    }

    fn fail(&self) -> Result<()> {
        self.move_to(IBV_WQS_ERR).map_err(|error| self.error("stop", error))
    }

    unsafe fn destroy(&mut self) -> Result<()> {
        let device = &self.domain.device;
        device.events.forget(self.address());
        // SAFETY: the queue is live, and the caller does not use it again.
        let code = unsafe {
            match self.raw {
                Raw::Shared(raw, _) => (device.verbs.ibv_destroy_srq)(raw.as_ptr()),
                Raw::Work(raw) => device
                    .extensions
                    .destroy_wq
                    .map_or(libc::EOPNOTSUPP, |destroy| destroy(raw.as_ptr())),
            }
        };
        status(code).map_err(|error| {
            std::mem::forget((self.domain.clone(), self.queue.clone()));
            self.error("destroy", error)
        })
    }
}
