//! Where a connection's messages come from: its own receive queue, which is kept full by posting a
//! new receive for each one that is taken, or a shared one.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};

use rdma_core::{BufferPool, Completion, ErrorKind, Result, TakeBuffer};
use tokio::task::coop::cooperative;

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
        let (mut next_buffer, mut next) = (pool.take(), pin!(cooperative(self.pair.recv())));
        poll_fn(|cx| {
            let polled = next.as_mut().poll(cx).map(|received| match received {
                Ok(completion) => Ok(extract(completion)),
                Err(failure) if failure.kind() == ErrorKind::Disconnected => Ok(None),
                Err(failure) => Err(failure.into()),
            });
            let refilled = match repost {
                Repost::AtOnce => self.refill(&mut next_buffer, cx),
                Repost::InChains => self.refill_in_chains(&mut next_buffer, cx),
            };
            match refilled {
                // A failure to get a buffer matters only if no receive is left posted, since no
                // message could then arrive.
                Err(error) if polled.is_pending() && self.pair.receive_room() == self.depth => {
                    Poll::Ready(Err(error))
                }
                _ => polled,
            }
        })
        .await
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

    #[inline]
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
        if room < 2 {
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
