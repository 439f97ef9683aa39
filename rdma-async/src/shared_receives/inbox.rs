//! The messages that a shared receive queue has taken for one connection.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::{Mutex, MutexGuard, PoisonError};

use futures::FutureExt;
use futures::future::{Either, select};
use rdma_core::{BufferQuota, Completion, Error, ErrorKind, QueuePair, QuotaPermit, Result};
use tokio::sync::Notify;

pub(crate) struct Inbox {
    pub pair: QueuePair,
    /// How many messages may be unread, and separately how many may be held after `recv`.
    pub limit: usize,
    held: BufferQuota,
    state: Mutex<State>,
    changed: Notify,
}

struct State {
    unread: VecDeque<Completion>,
    /// This is set when the limit is passed, and cleared when half of the messages have been taken.
    is_overrun: bool,
    /// Why no more messages will come.
    end: Option<Error>,
}

impl Inbox {
    pub fn new(pair: QueuePair, limit: usize) -> Self {
        // Left to itself the queue would start with room for four, which few connections need.
        let state = State { unread: VecDeque::with_capacity(1), is_overrun: false, end: None };
        let held = BufferQuota::new(limit as u32);
        Self { pair, limit, held, state: state.into(), changed: Notify::new() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds a message. Returns true if that passes the limit, and the device cannot stop the peer.
    pub fn push(&self, message: Completion) -> bool {
        self.pair.count_shared_receive(&message);
        let mut state = self.state();
        state.unread.push_back(message);
        let (is_first, overruns) =
            (state.unread.len() == 1, state.unread.len() > self.limit && !state.is_overrun);
        state.is_overrun |= overruns;
        let is_unchecked = overruns && self.pair.pause_shared_receives(true).is_err();
        drop(state);
        if is_first {
            self.changed.notify_one();
        }
        is_unchecked
    }

    pub fn is_overrun(&self) -> bool {
        self.state().is_overrun
    }

    /// Says that every message has been pushed. An earlier cause stands.
    pub fn end(&self, cause: Error) {
        self.state().end.get_or_insert(cause);
        self.changed.notify_waiters();
    }

    /// Whether the user holds all the messages that the limit allows.
    pub fn is_starved(&self) -> bool {
        !self.state().unread.is_empty() && self.held.available() == 0
    }

    /// Waits for the next message, or for the end. Cancelling loses nothing.
    pub async fn recv(&self) -> Result<Option<Completion>> {
        let permit = match self.held.acquire().now_or_never() {
            Some(permit) => Some(permit),
            None => Box::pin(self.wait_for_permit()).await,
        };
        let mut message = loop {
            if let Some(result) = self.try_take() {
                break result;
            }
            let mut changed = pin!(self.changed.notified());
            changed.as_mut().enable();
            if let Some(result) = self.try_take() {
                break result;
            }
            changed.await;
        }?;
        if let (Some(permit), Some(message)) = (permit, &mut message) {
            permit.attach(&mut message.requests_mut()[0].buffers_mut()[0])?;
        }
        Ok(message)
    }

    /// Once the connection has ended, its last messages and its cause need no permit.
    async fn wait_for_permit(&self) -> Option<QuotaPermit<'_>> {
        match select(pin!(self.held.acquire()), pin!(self.pair.failed())).await {
            Either::Left((permit, _)) => Some(permit),
            Either::Right(_) => None,
        }
    }

    fn try_take(&self) -> Option<Result<Option<Completion>>> {
        let mut state = self.state();
        let Some(message) = state.unread.pop_front() else {
            let cause = state.end.clone()?;
            return Some(if cause.kind() == ErrorKind::Disconnected {
                Ok(None)
            } else {
                Err(cause)
            });
        };
        if state.is_overrun && state.unread.len() <= self.limit / 2 {
            state.is_overrun = false;
            let _ = self.pair.pause_shared_receives(false);
        }
        let has_more = !state.unread.is_empty();
        drop(state);
        // A burst of messages wakes one receiver, which passes the wake-up on.
        if has_more {
            self.changed.notify_one();
        }
        Some(Ok(Some(message)))
    }
}
