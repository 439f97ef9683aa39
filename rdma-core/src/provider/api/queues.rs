//! The queues that work is posted to, and the completion queue on which it finishes.

#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::address::{DatagramAddress, Endpoint};
use crate::description::{Counters, DataPath};
use crate::error::{Error, ErrorKind, Result};
use crate::work::{Fields, Posted, RawAddressHandle, RawCompletion, Request, WorkId};

/// The most completions that one poll yields. Fewer means that the queue was empty.
pub(crate) const POLL_BATCH: usize = 32;

/// The most receives that one call posts.
pub(crate) const RECEIVE_CHAIN: usize = 32;

/// A receive of one buffer, and the id that it completes as.
pub(crate) type ChainedReceive = (NonNull<Request>, WorkId);

/// Called, on any thread, when the device reports that a queue has failed for good.
pub(crate) type FatalErrorHandler = Arc<dyn Fn(Error) + Send + Sync>;

/// Takes a callback, and calls it now or later, on any thread, when a flush has ended.
pub(crate) type FlushEvent = Box<dyn FnOnce(Box<dyn FnOnce() + Send>)>;

pub(crate) struct PostError {
    pub error: Error,
    /// The device took some requests of the batch, and may still use their buffers. A receive is
    /// always refused whole.
    pub partly: bool,
}

/// A completion queue with its channel.
pub(crate) trait CompletionQueue {
    /// Yields up to [`POLL_BATCH`] completions, and returns their number. One thread polls at a
    /// time.
    fn poll(&self, each: impl FnMut(RawCompletion)) -> Result<usize>;

    /// A count that changes when a poll has served a peer without completing anything, which is a
    /// reason to go on polling.
    fn arrivals(&self) -> u64 {
        0
    }

    /// The optional fields that completions carry.
    fn fields(&self) -> Fields;

    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Takes any event from the descriptor, and asks for one when a completion is next added.
    fn arm(&self) -> Result<()>;

    /// Says that nobody will sleep on the descriptor before the next [`arm`](Self::arm).
    fn disarm(&self) {}

    /// Makes the descriptor readable until the next [`arm`](Self::arm).
    fn wake(&self);

    /// Has `handler` called if the queue or its device fails. Fails if the device has already.
    fn on_fatal_error(&self, _handler: FatalErrorHandler) -> Result<()> {
        Ok(())
    }
}

/// Anything that receives are posted to. Dropping it without [destroying](Self::destroy) it may
/// leak the device's queue.
pub(crate) trait ReceiveQueue {
    /// # Safety
    ///
    /// As for [`QueuePair::post_send`].
    unsafe fn post_receive(&self, request: NonNull<Request>, id: WorkId) -> Result<(), PostError>;

    /// Posts up to [`RECEIVE_CHAIN`] receives in order. A failure says how many were posted.
    ///
    /// # Safety
    ///
    /// As for [`post_receive`](Self::post_receive), for each of them.
    unsafe fn post_receives(&self, chain: &[ChainedReceive]) -> Result<(), (usize, Error)> {
        chain.iter().enumerate().try_for_each(|(index, &(request, id))| {
            // SAFETY: the caller's promise is passed on.
            unsafe { self.post_receive(request, id) }.map_err(|refusal| (index, refusal.error))
        })
    }

    /// Has `handler` called if the queue fails in a way that no completion may report.
    fn on_fatal_error(&self, _handler: FatalErrorHandler) {}

    /// Enters the error state, in which requests are flushed. Every completion from before is
    /// visible to the next poll.
    fn fail(&self) -> Result<()>;

    /// After success the device touches no buffer that was posted.
    ///
    /// # Safety
    ///
    /// Nothing but dropping may follow.
    unsafe fn destroy(&mut self) -> Result<()>;
}

/// A queue that also sends.
pub(crate) trait QueuePair: ReceiveQueue {
    /// The number by which peers address the queue pair, or zero if they cannot.
    fn number(&self) -> u32;

    /// Posts requests in order. The last is signalled and completes as `id`; the others complete
    /// only if they fail, as `id.followed_by` their distance from the last.
    ///
    /// # Safety
    ///
    /// The requests must stay valid, and their buffers must not be dereferenced, until `id`
    /// completes, the call fails wholly, or [`destroy`](ReceiveQueue::destroy) succeeds. That can
    /// be before this call returns, which is why they come as a pointer. The send queue must have
    /// room for them, each must have at most the queue pair's number of segments, and each must
    /// suit the type of the queue pair.
    unsafe fn post_send(
        &self,
        requests: NonNull<[Request]>,
        id: WorkId,
    ) -> Result<Posted, PostError>;
}

/// A reliable connected (RC) queue pair.
pub(crate) trait ConnectedPair: QueuePair {
    fn endpoint(&self) -> Result<Endpoint>;

    fn connect(&self, local: &Endpoint, peer: &Endpoint) -> Result<()>;

    /// What carries the traffic, once the queue pair is connected and that has been decided.
    fn data_path(&self) -> Option<DataPath> {
        Some(DataPath::Adapter)
    }

    /// Fills in the retransmissions, receiver-not-ready waits and drops, as far as they are known.
    fn add_counters(&self, _counters: &mut Counters) {}

    /// While paused, the queue pair answers as if its shared receive queue were empty.
    fn pause_shared_receives(&self, _is_paused: bool) -> Result<()> {
        let message = "an adapter cannot keep one queue pair from a shared receive queue";
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    /// If shared receives can still complete after [`fail`](ReceiveQueue::fail) has returned, this
    /// tells when the last one has.
    fn flush_event(&self) -> Option<FlushEvent> {
        None
    }
}

/// An unreliable datagram (UD) queue pair.
pub(crate) trait DatagramPair: QueuePair {
    /// The UDP port, if the provider chooses its own. Completions then give the sender's too.
    fn udp_port(&self) -> Option<u16> {
        None
    }

    fn create_address_handle(&self, address: &DatagramAddress) -> Result<RawAddressHandle>;
}
