//! The calls of a client and its clones, from their first poll until their results are taken.
//!
//! ```text
//! Queued --> Preparing --> Sent --> Reading --> Done      (a small body skips its stage)
//!    ^           |
//!    +-----------+  the connection ended first
//! ```
//!
//! A call that is dropped leaves its slot to whoever is working on it, who frees it in `finish`.
//! Nothing of a user's is dropped or woken under the lock.

use std::collections::VecDeque;
use std::mem::{replace, take};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use futures::future::AbortHandle;
use slab::Slab;
use tokio::sync::OwnedSemaphorePermit;

use crate::body::Body;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::CallId;
use crate::request::Request;
use crate::session::{Command, Incoming, Shared};
use crate::sync::{lock, register};

/// A call's place in the queue's slots.
pub(super) type Key = usize;

#[derive(Clone)]
pub(super) struct Job {
    pub request: Request<Body>,
    /// Whether the caller takes the reply as an [`Incoming`], and reads it itself.
    pub is_lazy: bool,
}

pub(super) enum Stage {
    Queued(Job),
    /// It is in nobody's hands that a cancellation could reach.
    Idle,
    /// A large request is being opened to the server.
    Preparing(AbortHandle),
    Sent {
        session: Arc<Shared>,
        id: CallId,
        serial: u64,
    },
    /// A large reply is being read.
    Reading(AbortHandle),
    Done(Result<Incoming>),
}

struct Slot {
    stage: Stage,
    /// This is `None` once the call has been dropped.
    caller: Option<Waker>,
    /// The call's share of `max_calls`, which bounds the slots that dropped calls leave behind.
    permit: Option<OwnedSemaphorePermit>,
}

#[derive(Default)]
pub(super) struct Queue(Mutex<State>);

#[derive(Default)]
struct State {
    slots: Slab<Slot>,
    queued: VecDeque<Key>,
    /// The task that takes calls: the current connection's, or else the connector.
    taker: Option<Waker>,
    has_connector: bool,
    /// Whether the client, its clones and their calls have all been dropped.
    is_closed: bool,
    /// While the server cannot be reached, this has those who wait in `poll_ready`.
    unreachable: Option<Vec<Waker>>,
}

/// What a connection is to do next.
pub(super) enum Next {
    Call(Key, Job),
    Wait,
    Close,
}

impl Queue {
    /// Queues a call. Also returns whether the caller must start the connector.
    pub fn submit(&self, job: Job, permit: OwnedSemaphorePermit, waker: &Waker) -> (Key, bool) {
        let (stage, caller) = (Stage::Queued(job), Some(waker.clone()));
        let mut state = lock(&self.0);
        let key = state.slots.insert(Slot { stage, caller, permit: Some(permit) });
        state.queued.push_back(key);
        let (taker, had_connector) = (state.taker.take(), replace(&mut state.has_connector, true));
        drop(state);
        taker.into_iter().for_each(Waker::wake);
        (key, !had_connector)
    }

    /// Takes the call's result, which ends the key.
    pub fn poll_result(&self, key: Key, cx: &mut Context<'_>) -> Poll<Result<Incoming>> {
        let mut state = lock(&self.0);
        let slot = &mut state.slots[key];
        match replace(&mut slot.stage, Stage::Idle) {
            Stage::Done(result) => {
                state.slots.remove(key);
                Poll::Ready(result)
            }
            stage => {
                slot.stage = stage;
                register(&mut slot.caller, cx.waker());
                Poll::Pending
            }
        }
    }

    /// Gives the call up, which ends the key. Returns whether the call may have run.
    pub fn cancel(&self, key: Key) -> bool {
        let mut state = lock(&self.0);
        let slot = &mut state.slots[key];
        let (stage, _caller) = (replace(&mut slot.stage, Stage::Idle), slot.caller.take());
        if matches!(stage, Stage::Done(_)) {
            state.slots.remove(key);
        }
        drop(state);
        match &stage {
            Stage::Preparing(task) | Stage::Reading(task) => task.abort(),
            &Stage::Sent { ref session, id, serial } => {
                session.push(Command::Cancel { id, serial })
            }
            Stage::Queued(_) | Stage::Idle | Stage::Done(_) => {}
        }
        match stage {
            Stage::Queued(_) | Stage::Idle | Stage::Preparing(_) => false,
            Stage::Sent { .. } | Stage::Reading(_) => true,
            Stage::Done(result) => result.err().is_none_or(|error| error.may_have_run()),
        }
    }

    /// Takes the oldest queued call if `has_room`. The taker must `advance` or `finish` it.
    pub fn next(&self, has_room: bool, cx: &mut Context<'_>) -> Next {
        let mut state = lock(&self.0);
        while has_room && let Some(key) = state.queued.pop_front() {
            if let Stage::Queued(job) = replace(&mut state.slots[key].stage, Stage::Idle) {
                return Next::Call(key, job);
            }
            let cancelled = state.slots.remove(key);
            drop((state, cancelled));
            state = lock(&self.0);
        }
        register(&mut state.taker, cx.waker());
        if state.is_closed { Next::Close } else { Next::Wait }
    }

    /// Moves a call on. If it has been dropped, this frees its slot instead, and returns false.
    pub fn advance(&self, key: Key, stage: Stage) -> bool {
        let mut state = lock(&self.0);
        let slot = &mut state.slots[key];
        if slot.caller.is_none() {
            let cancelled = state.slots.remove(key);
            drop((state, cancelled));
            return false;
        }
        let is_done = matches!(stage, Stage::Done(_));
        let (caller, permit) =
            if is_done { (slot.caller.take(), slot.permit.take()) } else { (None, None) };
        let old = replace(&mut slot.stage, stage);
        drop((state, old, permit));
        caller.into_iter().for_each(Waker::wake);
        true
    }

    pub fn finish(&self, key: Key, result: Result<Incoming>) {
        self.advance(key, Stage::Done(result));
    }

    /// Puts back a call that was never sent, for the next connection.
    pub fn requeue(&self, key: Key, job: Job) {
        if !self.advance(key, Stage::Queued(job)) {
            return;
        }
        let mut state = lock(&self.0);
        state.queued.push_front(key);
        let (taker, has_connector) = (state.taker.take(), state.has_connector);
        drop(state);
        taker.into_iter().for_each(Waker::wake);
        if !has_connector {
            self.fail_queued(&shut_down());
        }
    }

    pub fn fail_queued(&self, error: &Error) {
        let queued = take(&mut lock(&self.0).queued);
        queued.into_iter().for_each(|key| self.finish(key, Err(error.clone())));
    }

    /// Ready with true once a call waits for a connection, and with false once none ever will.
    pub fn poll_demand(&self, cx: &mut Context<'_>) -> Poll<bool> {
        let mut state = lock(&self.0);
        while let Some(&key) = state.queued.front() {
            if state.slots[key].caller.is_some() {
                return Poll::Ready(true);
            }
            state.queued.pop_front();
            let cancelled = state.slots.remove(key);
            drop((state, cancelled));
            state = lock(&self.0);
        }
        register(&mut state.taker, cx.waker());
        if state.is_closed { Poll::Ready(false) } else { Poll::Pending }
    }

    /// Ready unless the last attempt to connect has failed and another has yet to be tried.
    pub fn poll_reachable(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut state = lock(&self.0);
        let Some(waiters) = &mut state.unreachable else { return Poll::Ready(()) };
        if !waiters.iter().any(|waiter| waiter.will_wake(cx.waker())) {
            waiters.push(cx.waker().clone());
        }
        Poll::Pending
    }

    /// Wakes those who wait in either case, so that the list cannot grow for ever.
    pub fn set_reachable(&self, is_reachable: bool) {
        let waiters = replace(&mut lock(&self.0).unreachable, (!is_reachable).then(Vec::new));
        waiters.into_iter().flatten().for_each(Waker::wake);
    }

    /// Fails the calls that wait. The next call starts a new connector, on its own runtime.
    pub fn on_connector_dropped(&self) {
        self.set_reachable(true);
        let mut state = lock(&self.0);
        state.has_connector = false;
        let queued = take(&mut state.queued);
        drop(state);
        queued.into_iter().for_each(|key| self.finish(key, Err(shut_down())));
    }

    pub fn close(&self) {
        let mut state = lock(&self.0);
        state.is_closed = true;
        let taker = state.taker.take();
        drop(state);
        taker.into_iter().for_each(Waker::wake);
    }
}

fn shut_down() -> Error {
    Error::new(
        ErrorKind::Connect,
        "connecting stopped: its runtime shut down, or its connector panicked",
    )
    .never_sent()
}
