//! The future of one call.

use std::fmt;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use pin_project_lite::pin_project;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, Sleep};
use tokio_util::sync::PollSemaphore;

use super::connector::{self, Target};
use super::queue::{Job, Key};
use crate::body::Body;
use crate::error::{Error, ErrorKind, Result};
use crate::log;
use crate::metrics::Outcome;
use crate::request::Request;
use crate::session::{Incoming, check_len};
use crate::status::Code;
use crate::time::{after, poll_deadline};

/// What a client's clones and their calls hold. Dropping it lets the client's tasks end.
pub(super) struct Owner(pub Arc<Target>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.queue.close();
    }
}

pin_project! {
    /// The future of a call, which gives the reply's body. The call is sent when it is first polled.
    ///
    /// # Errors
    ///
    /// The [`Error`] has the server's status or another cause, and tells whether the call
    /// [may have run](Error::may_have_run). The client never repeats a call.
    ///
    /// # Panics
    ///
    /// Polling it panics outside a tokio runtime that has I/O and time enabled.
    ///
    /// # Cancel safety
    ///
    /// Dropping it cancels the call, and harms no other. If the call has been sent, the server
    /// drops its handler, which may have done some or all of its work.
    #[must_use = "a call is sent only when it is polled"]
    pub struct Call {
        state: State,
        #[pin]
        timer: Option<Sleep>,
    }
}

struct State {
    owner: Arc<Owner>,
    step: Step,
    deadline: Option<Instant>,
    span: log::Span,
}

enum Step {
    /// The call has not been polled yet, or waits for its share of `max_calls`.
    Waiting {
        job: Job,
        share: Share,
        has_started: bool,
    },
    Submitted(Key),
    Ended,
}

/// A call's share of `max_calls`.
pub(super) enum Share {
    Reserved(OwnedSemaphorePermit),
    Wanted(PollSemaphore),
}

impl Call {
    pub(super) fn new(owner: Arc<Owner>, request: Request<Body>, share: Share) -> Self {
        let (server, method, len) = (&*owner.0.address, request.method, request.body.len());
        let (span, deadline) = (log::span!("call", server, method, len), request.deadline);
        let step =
            Step::Waiting { job: Job { request, is_lazy: false }, share, has_started: false };
        Self { state: State { owner, step, deadline, span }, timer: None }
    }

    /// Fails the call with [`TimedOut`](ErrorKind::TimedOut) after `timeout` from now. That covers
    /// connecting and waiting at limits too, and the handler sees it as its deadline.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.deadline(after(timeout))
    }

    /// Like [`timeout`](Self::timeout), at a point in time. `None` removes the deadline, so a
    /// handler can pass on its [own](Request::deadline).
    pub fn deadline(mut self, deadline: impl Into<Option<Instant>>) -> Self {
        self.state.deadline = deadline.into();
        self
    }

    /// Makes the call, but leaves a large reply with the server, for the caller to read where it
    /// likes. The deadline covers that reading too.
    ///
    /// # Errors
    ///
    /// Fails as awaiting the call does.
    ///
    /// # Cancel safety
    ///
    /// Cancelling this cancels the call.
    pub async fn incoming(mut self) -> Result<Incoming> {
        if let Step::Waiting { job, .. } = &mut self.state.step {
            job.is_lazy = true;
        }
        let (deadline, mut call) = (self.state.deadline, pin!(self));
        Ok(poll_fn(|cx| call.as_mut().poll_incoming(cx)).await?.with_deadline(deadline))
    }

    fn poll_incoming(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Incoming>> {
        let this = self.project();
        let state = this.state;
        let result = match state.poll_result(cx) {
            Poll::Ready(result) => result,
            Poll::Pending => {
                ready!(poll_deadline(this.timer, state.deadline, cx));
                Err(if state.cancel() {
                    Error::timed_out()
                } else {
                    Error::timed_out().never_sent()
                })
            }
        };
        Poll::Ready(state.end(result))
    }
}

impl State {
    fn poll_result(&mut self, cx: &mut Context<'_>) -> Poll<Result<Incoming>> {
        let target = &self.owner.0;
        let (job, share, has_started) = match &mut self.step {
            Step::Submitted(key) => return target.queue.poll_result(*key, cx),
            Step::Waiting { job, share, has_started } => (job, share, has_started),
            Step::Ended => panic!("a call was polled after it finished"),
        };
        if !std::mem::replace(has_started, true) {
            target.metrics.on_call();
            let limit = target.options.limits.max_body_size;
            check_len("request", job.request.body.len(), limit).map_err(Error::never_sent)?;
        }
        if self.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            return Poll::Ready(Err(Error::timed_out().never_sent()));
        }
        if let Share::Wanted(calls) = share {
            let permit = ready!(calls.poll_acquire(cx)).expect("the semaphore is never closed");
            *share = Share::Reserved(permit);
        }
        if let Step::Waiting { mut job, share: Share::Reserved(permit), .. } =
            std::mem::replace(&mut self.step, Step::Ended)
        {
            job.request.deadline = self.deadline;
            let (key, needs_connector) = target.queue.submit(job, permit, cx.waker());
            self.step = Step::Submitted(key);
            if needs_connector {
                connector::spawn(target.clone());
            }
        }
        Poll::Pending
    }

    /// Gives the call up, and returns whether it may have run.
    fn cancel(&mut self) -> bool {
        match std::mem::replace(&mut self.step, Step::Ended) {
            Step::Submitted(key) => self.owner.0.queue.cancel(key),
            Step::Waiting { .. } | Step::Ended => false,
        }
    }

    fn end(&mut self, result: Result<Incoming>) -> Result<Incoming> {
        self.step = Step::Ended;
        // The server's answer to the deadline can arrive before this end's timer has fired.
        let has_expired = || self.deadline.is_some_and(|deadline| deadline <= Instant::now());
        let result = result.map_err(|error| match error.code() {
            Some(Code::DEADLINE_EXCEEDED) if has_expired() => Error::timed_out(),
            _ => error,
        });
        let outcome = match &result {
            Ok(_) => Outcome::Succeeded,
            Err(error) if error.kind() == ErrorKind::TimedOut => Outcome::TimedOut,
            Err(_) => Outcome::Failed,
        };
        self.record(outcome, result.as_ref().err());
        result
    }

    fn record(&self, outcome: Outcome, error: Option<&Error>) {
        self.owner.0.metrics.on_outcome(outcome);
        let error = error.map(tracing::field::display);
        self.span.in_scope(|| log::debug!(?outcome, error, "call ended"));
    }
}

impl Drop for State {
    fn drop(&mut self) {
        if matches!(self.step, Step::Submitted(_) | Step::Waiting { has_started: true, .. }) {
            self.cancel();
            self.record(Outcome::Cancelled, None);
        }
    }
}

impl Future for Call {
    type Output = Result<Bytes>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_incoming(cx).map_ok(Incoming::into_arrived)
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("server", &self.state.owner.0.address).finish_non_exhaustive()
    }
}
