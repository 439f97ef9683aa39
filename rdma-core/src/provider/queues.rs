//! Everything that work is posted to, across providers.

#![allow(unsafe_code)]

use std::net::SocketAddr;
use std::ptr::NonNull;

use super::{CompletionQueue, Domain, PostError, Posted, mixed_providers, soft, verbs};
use crate::work::WorkId;
use crate::{
    DatagramAddress, DatagramOptions, Endpoint, Error, FrameOptions, QueuePairOptions, Request,
    Result,
};

pub(crate) enum QueuePair {
    /// Connected, datagram or raw packet.
    Verbs(verbs::QueuePair),
    Soft(soft::QueuePair),
    /// A shared receive queue or a work queue.
    VerbsReceives(verbs::ReceiveQueue),
    SoftReceives(soft::SharedReceiveQueue),
    SoftDatagrams(soft::DatagramPair),
    /// A raw packet queue pair or a work queue.
    SoftFrames(soft::FrameQueue),
}

macro_rules! any {
    ($value:expr, $inner:ident => $body:expr) => {
        match $value {
            Self::Verbs($inner) => $body,
            Self::Soft($inner) => $body,
            Self::VerbsReceives($inner) => $body,
            Self::SoftReceives($inner) => $body,
            Self::SoftDatagrams($inner) => $body,
            Self::SoftFrames($inner) => $body,
        }
    };
}

pub(crate) enum AddressHandle {
    Verbs(verbs::AddressHandle),
    /// The destination, and the traffic class.
    Soft(SocketAddr, u8),
}

/// Steers frames into work queues until it is dropped, which must be before they are.
pub(crate) struct Spreader {
    /// The embedded work queues do it among themselves.
    _verbs: Option<verbs::Spreader>,
}

pub(crate) struct FlushEvent(Option<(std::sync::Arc<verbs::AsyncEvents>, usize)>);

impl FlushEvent {
    /// Calls `callback` now, or later on another thread.
    pub fn then(self, callback: impl FnOnce() + Send + 'static) {
        match self.0 {
            Some((events, address)) => events.after_last_wqe(address, Box::new(callback)),
            None => callback(),
        }
    }
}

/// The types above this seam never let it happen.
pub(super) fn wrong_kind() -> Error {
    Error::invalid("this kind of queue cannot do that")
}

impl Domain {
    pub fn create_queue_pair(
        &self,
        queue: &CompletionQueue,
        options: &QueuePairOptions,
        shared_receives: Option<&QueuePair>,
    ) -> Result<QueuePair> {
        match (self, queue) {
            (Self::Verbs(domain), CompletionQueue::Verbs(queue)) => {
                let shared = shared_receives.map(QueuePair::verbs_receives).transpose()?;
                verbs::QueuePair::connectable(domain, queue, options, shared).map(QueuePair::Verbs)
            }
            (Self::Soft(keys), CompletionQueue::Soft(queue)) => {
                let shared = match shared_receives {
                    Some(QueuePair::SoftReceives(shared)) => Some(shared),
                    Some(_) => return Err(wrong_kind()),
                    None => None,
                };
                soft::QueuePair::new(keys, queue, options, shared).map(QueuePair::Soft)
            }
            _ => Err(mixed_providers()),
        }
    }

    pub fn create_shared_receives(
        &self,
        queue: &CompletionQueue,
        options: &QueuePairOptions,
    ) -> Result<QueuePair> {
        match (self, queue) {
            (Self::Verbs(domain), CompletionQueue::Verbs(queue)) => {
                verbs::ReceiveQueue::shared(domain, queue, options).map(QueuePair::VerbsReceives)
            }
            (Self::Soft(_), CompletionQueue::Soft(queue)) => {
                Ok(QueuePair::SoftReceives(soft::SharedReceiveQueue::new(queue, options)))
            }
            _ => Err(mixed_providers()),
        }
    }

    pub fn create_datagram_pair(
        &self,
        queue: &CompletionQueue,
        options: &DatagramOptions,
    ) -> Result<QueuePair> {
        match (self, queue) {
            (Self::Verbs(domain), CompletionQueue::Verbs(queue)) => {
                verbs::QueuePair::datagram(domain, queue, options).map(QueuePair::Verbs)
            }
            (Self::Soft(_), CompletionQueue::Soft(queue)) => {
                soft::DatagramPair::new(queue, options).map(QueuePair::SoftDatagrams)
            }
            _ => Err(mixed_providers()),
        }
    }

    pub fn create_raw_packet_pair(
        &self,
        queue: &CompletionQueue,
        options: &FrameOptions,
    ) -> Result<QueuePair> {
        match (self, queue) {
            (Self::Verbs(domain), CompletionQueue::Verbs(queue)) => {
                verbs::QueuePair::raw_packet(domain, queue, options).map(QueuePair::Verbs)
            }
            (Self::Soft(_), CompletionQueue::Soft(queue)) => {
                soft::FrameQueue::raw_packet(queue, options).map(QueuePair::SoftFrames)
            }
            _ => Err(mixed_providers()),
        }
    }

    /// A queue that gets no frame until it is [spread](Self::spread) over.
    pub fn create_work_queue(
        &self,
        queue: &CompletionQueue,
        options: &FrameOptions,
    ) -> Result<QueuePair> {
        match (self, queue) {
            (Self::Verbs(domain), CompletionQueue::Verbs(queue)) => {
                verbs::ReceiveQueue::work(domain, queue, options).map(QueuePair::VerbsReceives)
            }
            (Self::Soft(_), CompletionQueue::Soft(queue)) => {
                soft::FrameQueue::work(queue, options).map(QueuePair::SoftFrames)
            }
            _ => Err(mixed_providers()),
        }
    }

    pub fn spread(&self, queues: &[&QueuePair], options: &FrameOptions) -> Result<Spreader> {
        let queues = queues.iter().copied();
        let _verbs = match self {
            Self::Verbs(domain) => {
                let queues = queues.map(QueuePair::verbs_receives).collect::<Result<Vec<_>>>()?;
                Some(verbs::Spreader::new(domain, &queues, options)?)
            }
            Self::Soft(_) => {
                let queues = queues.map(QueuePair::soft_frames).collect::<Result<Vec<_>>>()?;
                soft::FrameQueue::spread(&queues, options)?;
                None
            }
        };
        Ok(Spreader { _verbs })
    }
}

impl QueuePair {
    fn verbs_receives(&self) -> Result<&verbs::ReceiveQueue> {
        if let Self::VerbsReceives(queue) = self { Ok(queue) } else { Err(wrong_kind()) }
    }

    fn soft_frames(&self) -> Result<&soft::FrameQueue> {
        if let Self::SoftFrames(queue) = self { Ok(queue) } else { Err(wrong_kind()) }
    }

    /// Zero for what peers cannot address.
    pub fn number(&self) -> u32 {
        match self {
            Self::Verbs(pair) => pair.number(),
            Self::Soft(pair) => pair.number(),
            Self::SoftDatagrams(pair) => pair.number(),
            _ => 0,
        }
    }

    /// Retransmissions, and receiver-not-ready waits.
    pub fn setbacks(&self) -> Option<(u64, u64)> {
        if let Self::Soft(pair) = self { Some(pair.setbacks.get()) } else { None }
    }

    pub fn drops(&self) -> Option<crate::Drops> {
        if let Self::Soft(pair) = self { Some(pair.setbacks.drops()) } else { None }
    }

    pub fn endpoint(&self) -> Result<Endpoint> {
        match self {
            Self::Verbs(pair) => pair.endpoint(),
            Self::Soft(pair) => pair.endpoint(),
            _ => Err(wrong_kind()),
        }
    }

    pub fn connect(&self, local: &Endpoint, peer: &Endpoint) -> Result<()> {
        match self {
            Self::Verbs(pair) => pair.connect(local, peer),
            Self::Soft(pair) => pair.connect(local, peer),
            _ => Err(wrong_kind()),
        }
    }

    /// Adds a datagram queue pair's own part to its port's address.
    pub fn complete_address(&self, port: DatagramAddress) -> DatagramAddress {
        let address = DatagramAddress { number: self.number(), ..port };
        match self {
            Self::SoftDatagrams(pair) => address.with_udp_port(pair.udp_port()),
            _ => address,
        }
    }

    pub fn create_address_handle(&self, address: &DatagramAddress) -> Result<AddressHandle> {
        match self {
            Self::Verbs(pair) => pair.address_handle(address).map(AddressHandle::Verbs),
            Self::SoftDatagrams(pair) => pair.address_handle(address),
            _ => Err(wrong_kind()),
        }
    }

    /// Posts requests in order. The last is signalled and completes as `id`; the others complete
    /// only if they fail, as `id.followed_by` their distance from the last.
    ///
    /// # Safety
    ///
    /// The requests must stay valid, and their buffers must not be dereferenced, until `id`
    /// completes, the call fails wholly, or [`destroy`](Self::destroy) succeeds. That can be before
    /// this call returns, which is why they come as a pointer. The send queue must have room for
    /// them, each must have at most the queue pair's number of segments, and each must suit the
    /// queue's [`QueuePairType`](crate::queue::QueuePairType).
    #[inline(always)]
    pub unsafe fn post_send(
        &self,
        requests: NonNull<[Request]>,
        id: WorkId,
    ) -> Result<Posted, PostError> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match self {
                Self::Verbs(pair) => pair.post_send(requests, id),
                Self::Soft(pair) => pair.post_send(requests, id),
                Self::SoftDatagrams(pair) => Ok(pair.post_send(requests, id)),
                Self::SoftFrames(pair) => Ok(pair.post_send(requests, id)),
                _ => Err(PostError { error: wrong_kind(), partly: false }),
            }
        }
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
        unsafe { any!(self, queue => queue.post_receive(request, id)) }
    }

    /// The embedded provider's queues report every failure in a completion.
    pub fn on_fatal_error(&self, handler: super::FatalErrorHandler) {
        match self {
            Self::Verbs(pair) => pair.on_fatal_error(handler),
            Self::VerbsReceives(queue) => queue.on_fatal_error(handler),
            _ => {}
        }
    }

    /// The moment when a queue pair that has been [failed](Self::fail) has no more to complete.
    pub fn flush_event(&self) -> FlushEvent {
        FlushEvent(if let Self::Verbs(pair) = self { pair.last_wqe_event() } else { None })
    }

    /// Enters the error state, in which requests are flushed.
    pub fn fail(&self) -> Result<()> {
        any!(self, queue => queue.fail())
    }

    /// After success the device touches no buffer that was posted.
    ///
    /// # Safety
    ///
    /// Nothing but dropping may follow.
    pub unsafe fn destroy(&mut self) -> Result<()> {
        match self {
            // SAFETY: the caller's promise is passed on.
            Self::Verbs(pair) => return unsafe { pair.destroy() },
            // SAFETY: as above.
            Self::VerbsReceives(queue) => return unsafe { queue.destroy() },
            Self::Soft(pair) => pair.destroy(),
            Self::SoftReceives(queue) => return queue.fail(),
            Self::SoftDatagrams(pair) => pair.destroy(),
            Self::SoftFrames(queue) => queue.destroy(),
        }
        Ok(())
    }
}
