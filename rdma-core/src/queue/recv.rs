//! The future of the next finished receive.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::state::QueuePairState;
use super::waiter::Waiter;
use super::work_queues::WorkQueues;
use crate::sync::Notified;
use crate::work::{Completion, Failure, Work};

pub(super) struct Recv<'a> {
    state: &'a QueuePairState,
    notified: Notified<'a>,
    waiter: Waiter<'a>,
}

impl<'a> Recv<'a> {
    #[inline(always)]
    pub fn new(queues: &'a WorkQueues) -> Self {
        let (state, waiter) = (&*queues.state, Waiter::new(queues.completions()));
        Self { state, notified: state.receivers.notified(), waiter }
    }

    /// Wakes the next receiver if it has something to do. A batch of messages wakes only one
    /// receiver, so there may be more of them. And with no receive left, no message will come to
    /// wake anybody, though a receiver that saw no room to post one may have the buffer for it.
    #[inline]
    fn pass_on(&mut self) {
        let state = self.state;
        self.notified.deregister();
        state.receivers.notify_one(|| !state.received.is_empty() || state.has_no_receives());
    }
}

impl Future for Recv<'_> {
    type Output = Result<Completion, Failure<Work>>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let state = this.state;
        // Only the slot's index is waited for, so that the result is moved just once.
        let check = || {
            let stopped = state.stopped();
            state.received.pop().map(Ok).or(stopped.map(Err))
        };
        loop {
            let index = ready!(this.waiter.poll(check, || this.notified.register(cx.waker())))
                .map_err(|cause| Failure::empty_handed(cause.clone()))?;
            let Some((_, result)) = state.take_result(index) else { continue };
            if this.notified.is_registered() || state.has_no_receives() {
                this.pass_on();
            }
            return Poll::Ready(result);
        }
    }
}

impl Drop for Recv<'_> {
    #[inline]
    fn drop(&mut self) {
        // This receiver may have been woken for a message that it will now not take.
        if self.notified.is_registered() {
            self.pass_on();
        }
    }
}
