//! The future of the next finished receive.

#![allow(unsafe_code)]

use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use super::drain::CompletionQueueState;
use super::state::QueuePairState;
use super::waiter::Waiter;
use super::work_queues::WorkQueues;
use crate::error::Error;
use crate::sync::Notified;
use crate::work::{Completion, Failure, Status, Work};

pub(super) struct Recv<'a> {
    state: &'a QueuePairState,
    queue: &'a CompletionQueueState,
    notified: Notified<'a>,
    waiter: Waiter<'a>,
}

impl<'a> Recv<'a> {
    #[inline(always)]
    pub fn new(queues: &'a WorkQueues) -> Self {
        let (state, queue) = (&*queues.state, queues.completions());
        Self { state, queue, notified: state.receivers.notified(), waiter: Waiter::new(queue) }
    }

    /// Waits for a finished receive's slot, and not its result, so that the result is moved once.
    #[inline(never)]
    fn poll_index(&mut self, waker: &Waker) -> Poll<Result<u16, &'a Error>> {
        let (state, queue) = (self.state, self.queue);
        let check = || {
            let stopped = state.stopped();
            state.received.pop().map(Ok).or(stopped.map(Err))
        };
        let drain = || {
            queue.drain_for_receiver(state);
            check()
        };
        let mut found = drain();
        if found.is_none() && !self.notified.is_registered() && queue.busy_poll.is_allowed() {
            queue.busy_poll.run(|| {
                found = drain();
                found.is_some()
            });
        }
        if found.is_none() {
            self.notified.register(waker);
            found = check();
        } else if !self.notified.is_registered() && state.received.len() > 0 {
            self.pass_on();
        }
        found.map(Poll::Ready).unwrap_or_else(|| {
            self.waiter.sleep();
            Poll::Pending
        })
    }

    /// Wakes the next receiver if it has something to do. A batch of messages wakes only one
    /// receiver, so there may be more of them. And with no receive left, no message will come to
    /// wake anybody, though a receiver that saw no room to post one may have the buffer for it.
    #[inline(never)]
    fn pass_on(&mut self) {
        let state = self.state;
        self.notified.deregister();
        state.receivers.notify_one(|| state.received.len() > 0 || state.has_no_receives());
    }
}

impl Future for Recv<'_> {
    type Output = Result<Completion, Failure<Work>>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let state = this.state;
        let index = match state.received.pop() {
            Some(index) => index,
            None => ready!(this.poll_index(cx.waker()))
                .map_err(|cause| Failure::empty_handed(cause.clone()))?,
        };
        // SAFETY: the drainer pushes a receive's index once, after completing it, and this thread
        // has popped it.
        let taken = unsafe { state.slots.take_receive(index) };
        let (mut work, report, permit) = taken.expect("a receive's slot holds its work");
        state.receive_slots.release(permit, 1);
        if this.notified.is_registered() || state.has_no_receives() {
            this.pass_on();
        }
        work.set_received_len(&report);
        if report.status() != Status::SUCCESS {
            return Poll::Ready(Err(state.failure(work, &report)));
        }
        Poll::Ready(Ok(Completion { work, report }))
    }
}

impl Drop for Recv<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // This receiver may have been woken for a message that it will now not take.
        if self.notified.is_registered() {
            self.pass_on();
        }
    }
}
