//! Where a connection's messages come from: its own receive queue, which is kept full by posting a
//! new receive for each one that is taken, or a shared one.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use rdma_core::{BufferPool, Completion, ErrorKind, Failure, Result, TakeBuffer, Work};
use tokio::task::coop::cooperative;

use crate::budget::poll_budgeted;
use crate::queue::post_receives;
use crate::shared_receives::Member;

/// When the receives that have been taken are posted again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Repost {
    AtOnce,
    /// While more messages wait to be taken, only when half of the queue is empty.
    InChains,
}

#[derive(Clone)]
pub(super) struct Receiver {
    pub pair: rdma_core::QueuePair,
    pub source: Source,
    pub depth: usize,
}

#[derive(Clone)]
pub(super) enum Source {
    Own(BufferPool),
    Shared(Arc<Member>),
}

impl Receiver {
    /// Waits for the next receive, and returns what `extract` takes from its completion, or `None`
    /// after a disconnect. Cancelling loses nothing.
    ///
    /// A `Completion` is large, so extracting only its buffer here saves moving all of it through
    /// each caller's future.
    #[inline]
    pub async fn recv<T>(
        &self,
        repost: Repost,
        extract: impl Fn(Completion) -> Option<T>,
    ) -> Result<Option<T>> {
        let pool = match &self.source {
            Source::Own(pool) => pool,
            Source::Shared(member) => {
                return Ok(cooperative(member.inbox.recv()).await?.and_then(extract));
            }
        };
        let (mut next_buffer, mut next) = (pool.take(), self.pair.recv());
        poll_fn(|cx| self.poll_own(&mut next, &mut next_buffer, repost, &extract, cx)).await
    }

    /// Does what one poll of [`recv`](Self::recv) does, if a message has arrived on the connection's
    /// own queue. Otherwise it is pending, and may have arranged no wake-up.
    #[inline(always)]
    pub fn try_recv<T>(
        &self,
        repost: Repost,
        extract: impl Fn(Completion) -> Option<T>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<T>>> {
        match &self.source {
            Source::Own(pool) if self.pair.finished_receives() > 0 => {
                self.poll_own(&mut self.pair.recv(), &mut pool.take(), repost, &extract, cx)
            }
            _ => Poll::Pending,
        }
    }

    #[inline(always)]
    fn poll_own<T>(
        &self,
        next: &mut (impl Future<Output = Result<Completion, Failure<Work>>> + Unpin),
        next_buffer: &mut TakeBuffer<'_>,
        repost: Repost,
        extract: &impl Fn(Completion) -> Option<T>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<T>>> {
        let polled = match poll_budgeted(next, cx) {
            Poll::Ready(Ok(completion)) => Poll::Ready(Ok(extract(completion))),
            Poll::Ready(Err(failure)) => Poll::Ready(end_with(failure.into()).map(|()| None)),
            Poll::Pending => Poll::Pending,
        };
        let refilled = match repost {
            Repost::AtOnce => self.refill(next_buffer, cx),
            Repost::InChains => self.refill_in_chains(next_buffer, cx),
        };
        match refilled {
            // A failure to get a buffer matters only if no receive is left posted, since no
            // message could then arrive.
            Err(error) if polled.is_pending() && self.pair.receive_room() == self.depth => {
                Poll::Ready(Err(error))
            }
            _ => polled,
        }
    }

    /// Whether no message can be received until the user drops one.
    pub fn is_starved(&self) -> bool {
        match &self.source {
            Source::Own(pool) => self.pair.receive_room() == self.depth && pool.try_take().is_err(),
            Source::Shared(member) => member.inbox.is_starved(),
        }
    }

    /// Posts receives until the queue is full. If the pool is empty, this arranges for the task to
    /// be woken when a buffer is returned.
    #[inline]
    fn refill(&self, next_buffer: &mut TakeBuffer<'_>, cx: &mut Context<'_>) -> Result<()> {
        while self.pair.receive_room() > 0 {
            let Poll::Ready(buffer) = Pin::new(&mut *next_buffer).poll(cx) else { break };
            if let Err(failure) = self.pair.post_recv(buffer?) {
                return self.unless_harmless(failure.into());
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn refill_in_chains(
        &self,
        next_buffer: &mut TakeBuffer<'_>,
        cx: &mut Context<'_>,
    ) -> Result<()> {
        const LONGEST_CHAIN: usize = 32;
        let room = self.pair.receive_room();
        if room < (self.depth / 2).min(LONGEST_CHAIN) && self.pair.finished_receives() > 0 {
            return Ok(());
        }
        self.post_chain(next_buffer, cx)
    }

    #[inline(never)]
    fn post_chain(&self, next_buffer: &mut TakeBuffer<'_>, cx: &mut Context<'_>) -> Result<()> {
        if self.pair.receive_room() < 2 {
            return self.refill(next_buffer, cx);
        }
        post_receives(next_buffer, cx, |all| self.pair.post_recv_all(all))
            .or_else(|error| self.unless_harmless(error))
    }

    /// A receive need not be posted if another task has filled the queue, or if the queue pair has
    /// failed, since `recv` will report why.
    #[cold]
    fn unless_harmless(&self, error: rdma_core::Error) -> Result<()> {
        let is_harmless = error.kind() == ErrorKind::WouldBlock || self.pair.error().is_some();
        if is_harmless { Ok(()) } else { Err(error) }
    }
}

/// A disconnect is the clean end of the messages.
#[cold]
fn end_with(cause: rdma_core::Error) -> Result<()> {
    if cause.kind() == ErrorKind::Disconnected { Ok(()) } else { Err(cause) }
}
