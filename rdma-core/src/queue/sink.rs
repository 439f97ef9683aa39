//! An ordered pipeline of operations whose results nobody takes.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures::Sink;

use super::chain::{Chain, MAX_CHAIN};
use super::work_queues::WorkQueues;
use crate::error::{Error, ErrorKind, Result};
use crate::sync::{Permit, Ticket};
use crate::work::Request;

/// A `Sink` that posts sends and writes in order, and drops their buffers when they have completed.
/// [`QueuePair::sink`](crate::QueuePair::sink) makes one, and it keeps the queue pair alive.
///
/// Requests are posted in chains of half the [`send_depth`](crate::QueuePairOptions::send_depth),
/// and at most 32. A chain has one doorbell and one completion entry. Flushing or closing posts the
/// rest, and waits only for room in the send queue: [`QueuePair::flush`](crate::QueuePair::flush)
/// then waits for the peer. An idle sink holds neither room nor buffers. A chain waits for room as a
/// whole, so futures that are no longer polled must not hold more than half of the send queue.
///
/// # Errors
///
/// `start_send` fails as [`execute`](crate::QueuePair::execute) does when a request cannot be
/// posted, and drops that request. If a posted request fails, the queue pair has failed, and later
/// requests get the cause.
///
/// # Cancel safety
///
/// A request that the sink has taken stays in it until the next flush. Dropping the sink drops
/// those that have not been posted.
#[must_use = "a sink posts its last requests only when flushed"]
pub struct RequestSink {
    queues: Arc<WorkQueues>,
    unposted: Chain,
    chain_len: usize,
    /// The place among those who wait, while the send queue is full.
    ticket: Option<Ticket>,
    /// Why some requests were never posted.
    error: Option<Error>,
}

impl RequestSink {
    pub(super) fn new(queues: Arc<WorkQueues>) -> Self {
        let chain_len = (queues.rules.send_depth / 2).clamp(1, MAX_CHAIN);
        Self { queues, unposted: Chain::new(), chain_len, ticket: None, error: None }
    }

    fn poll_post(&mut self, waker: &Waker) -> Poll<Result<()>> {
        if !self.unposted.is_empty() {
            let permit = self.take_room(waker);
            let (queues, state) = (&*self.queues, &*self.queues.state);
            self.error = match (permit, state.cause.get()) {
                // A dropped operation runs to its end, and the drainer then drops its buffers.
                (Some(permit), None) => self
                    .unposted
                    .post(queues, permit, || state.spare_chain())
                    .err()
                    .map(Error::from),
                (None, None) => return Poll::Pending,
                (permit, Some(cause)) => {
                    let count = self.unposted.len();
                    permit.into_iter().for_each(|permit| state.send_slots.release(permit, count));
                    Some(cause.clone())
                }
            };
            if self.error.is_some() {
                self.unposted = Chain::new();
                self.stop_waiting();
            }
        }
        Poll::Ready(self.error.clone().map_or(Ok(()), Err))
    }

    fn take_room(&mut self, waker: &Waker) -> Option<Permit> {
        let (slots, count) = (&self.queues.state.send_slots, self.unposted.len());
        let mut acquire = match self.ticket.take() {
            Some(ticket) => slots.semaphore.resume(ticket),
            None => match slots.try_acquire(count) {
                Some(permit) => return Some(permit),
                None => {
                    self.queues.completions().drain_or_kick();
                    slots.semaphore.acquire(count)
                }
            },
        };
        if acquire.poll(waker).is_ready() {
            return Some(slots.take_slot());
        }
        self.ticket = acquire.suspend();
        None
    }

    fn stop_waiting(&mut self) {
        let semaphore = &self.queues.state.send_slots.semaphore;
        drop(self.ticket.take().map(|ticket| semaphore.resume(ticket)));
    }

    /// A chain that waits for room does not grow, since it waits for a fixed amount.
    #[inline]
    fn is_full(&self) -> bool {
        self.unposted.len() >= self.chain_len || self.ticket.is_some()
    }
}

impl Sink<Request> for RequestSink {
    type Error = Error;

    #[inline]
    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if self.is_full() { self.poll_post(cx.waker()) } else { Poll::Ready(Ok(())) }
    }

    #[inline(always)]
    fn start_send(self: Pin<&mut Self>, request: Request) -> Result<()> {
        let this = self.get_mut();
        if this.is_full() {
            let message = "the sink is full; wait for `poll_ready` before each `start_send`";
            return Err(Error::new(ErrorKind::WouldBlock, message));
        }
        this.unposted.push_one(&this.queues, request).map_err(|refused| Error::from(*refused))
    }

    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_post(cx.waker())
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_flush(cx)
    }
}

impl Drop for RequestSink {
    fn drop(&mut self) {
        self.stop_waiting();
    }
}

impl fmt::Debug for RequestSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestSink").field("unposted", &self.unposted.len()).finish()
    }
}
