//! Devices, memory and queues, across providers.

#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use super::{PostError, Posted, RawCompletion, either, mixed_providers, soft, verbs};
use crate::memory::Span;
use crate::queue::WorkId;
use crate::{Access, Endpoint, Guid, Limits, Port, Provider, QueuePairOptions, Request, Result};

pub(crate) enum Device {
    Verbs(Arc<verbs::Device>),
    Soft(soft::Device),
}

impl Device {
    /// `None` if there is no such device.
    pub fn open(name: &str) -> Result<Option<Self>> {
        if name == crate::Device::SOFT {
            return Ok(Some(Self::Soft(soft::Device)));
        }
        Ok(verbs::Device::open(name)?.map(Self::Verbs))
    }

    pub fn kind(&self) -> Provider {
        match self {
            Self::Verbs(_) => Provider::Verbs,
            Self::Soft(_) => Provider::Soft,
        }
    }

    pub fn guid(&self) -> Guid {
        either!(self, device => device.guid())
    }

    pub fn limits(&self) -> Limits {
        either!(self, device => device.limits())
    }

    pub fn ports(&self) -> Result<Vec<Port>> {
        either!(self, device => device.ports())
    }

    pub fn create_domain(&self) -> Result<Domain> {
        match self {
            Self::Verbs(device) => verbs::Domain::new(device).map(Domain::Verbs),
            Self::Soft(_) => Ok(Domain::Soft(Arc::default())),
        }
    }

    pub fn create_completion_queue(&self, capacity: usize) -> Result<CompletionQueue> {
        match self {
            Self::Verbs(device) => {
                verbs::CompletionQueue::new(device, capacity).map(CompletionQueue::Verbs)
            }
            Self::Soft(_) => soft::CompletionQueue::new(capacity).map(CompletionQueue::Soft),
        }
    }
}

pub(crate) enum Domain {
    Verbs(Arc<verbs::Domain>),
    Soft(Arc<soft::KeyTable>),
}

impl Domain {
    /// With empty `access`, the memory can only be named by local requests.
    pub fn register(&self, memory: Span, access: Access) -> Result<Registration> {
        match self {
            Self::Verbs(domain) => {
                verbs::Registration::new(domain, memory, access).map(Registration::Verbs)
            }
            Self::Soft(keys) => {
                soft::Registration::new(keys, memory, access).map(Registration::Soft)
            }
        }
    }

    pub fn create_queue_pair(
        &self,
        queue: &CompletionQueue,
        options: &QueuePairOptions,
    ) -> Result<QueuePair> {
        match (self, queue) {
            (Self::Verbs(domain), CompletionQueue::Verbs(queue)) => {
                verbs::QueuePair::new(domain, queue, options).map(QueuePair::Verbs)
            }
            (Self::Soft(keys), CompletionQueue::Soft(queue)) => {
                soft::QueuePair::new(keys, queue, options).map(QueuePair::Soft)
            }
            _ => Err(mixed_providers()),
        }
    }
}

/// Must be [deregistered](Self::deregister): dropping it leaks the registration.
pub(crate) enum Registration {
    Verbs(verbs::Registration),
    Soft(soft::Registration),
}

impl Registration {
    pub fn local_key(&self) -> u32 {
        either!(self, registration => registration.local_key())
    }

    pub fn remote_key(&self) -> u32 {
        either!(self, registration => registration.remote_key())
    }

    /// Runs `access` while no other thread of this process touches the memory.
    pub fn exclusively(&self, access: impl FnOnce()) {
        either!(self, registration => registration.exclusively(access));
    }

    /// After success no peer reaches the memory.
    pub fn deregister(self) -> Result<()> {
        either!(self, registration => registration.deregister())
    }
}

/// A completion queue with its channel.
pub(crate) enum CompletionQueue {
    Verbs(Arc<verbs::CompletionQueue>),
    Soft(Arc<soft::CompletionQueue>),
}

impl CompletionQueue {
    /// Yields up to [`POLL_BATCH`](super::POLL_BATCH) completions, and returns their number. One
    /// thread polls at a time.
    #[inline]
    pub fn poll(&self, each: impl FnMut(RawCompletion)) -> Result<usize> {
        either!(self, queue => queue.poll(each))
    }

    /// Takes any event from the descriptor, and asks for one when a completion is next added.
    pub fn arm(&self) -> Result<()> {
        either!(self, queue => queue.arm())
    }

    /// Says that nobody will sleep on the descriptor before the next [`arm`](Self::arm).
    pub fn rest(&self) {
        if let Self::Soft(queue) = self {
            queue.rest();
        }
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        either!(self, queue => queue.descriptor())
    }
}

pub(crate) enum QueuePair {
    Verbs(verbs::QueuePair),
    Soft(soft::QueuePair),
}

impl QueuePair {
    pub fn number(&self) -> u32 {
        either!(self, pair => pair.number())
    }

    pub fn endpoint(&self) -> Result<Endpoint> {
        either!(self, pair => pair.endpoint())
    }

    pub fn connect(&self, local: &Endpoint, peer: &Endpoint) -> Result<()> {
        either!(self, pair => pair.connect(local, peer))
    }

    /// Posts requests in order. The last is signalled and completes as `id`; the others complete
    /// only if they fail, as `id.followed_by` their distance from the last.
    ///
    /// # Safety
    ///
    /// The requests must stay valid, and their buffers must not be dereferenced, until `id`
    /// completes, the call fails wholly, or [`destroy`](Self::destroy) succeeds. That can be before
    /// this call returns, which is why they come as a pointer. The send queue must have room for
    /// them, and each at most the queue pair's number of segments.
    #[inline]
    pub unsafe fn post_send(
        &self,
        requests: NonNull<[Request]>,
        id: WorkId,
    ) -> Result<Posted, PostError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { either!(self, pair => pair.post_send(requests, id)) }
    }

    /// # Safety
    ///
    /// As for [`post_send`](Self::post_send).
    #[inline]
    pub unsafe fn post_receive(
        &self,
        request: NonNull<Request>,
        id: WorkId,
    ) -> Result<(), PostError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { either!(self, pair => pair.post_receive(request, id)) }
    }

    /// Enters the error state, in which requests are flushed.
    pub fn fail(&self) -> Result<()> {
        either!(self, pair => pair.fail())
    }

    /// After success the device touches no buffer that was posted.
    ///
    /// # Safety
    ///
    /// Nothing but dropping may follow.
    pub unsafe fn destroy(&mut self) -> Result<()> {
        match self {
            // SAFETY: the caller's promise is passed on.
            Self::Verbs(pair) => unsafe { pair.destroy() },
            Self::Soft(pair) => {
                pair.destroy();
                Ok(())
            }
        }
    }
}
