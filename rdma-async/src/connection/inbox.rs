//! A connection's receives, which are replaced as they are taken.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use crate::{BufferPool, Completion, ErrorKind, QueuePair, Result, TakeBuffer};

#[derive(Clone)]
pub(super) struct Inbox {
    pub pair: QueuePair,
    pub pool: BufferPool,
    pub depth: usize,
}

impl Inbox {
    /// What `keep` takes of the next receive, or `None` after a disconnect. Keeping little saves
    /// moving all of it through each caller. Cancelling loses nothing.
    #[inline]
    pub async fn next<T>(&self, keep: impl Fn(Completion) -> Option<T>) -> Result<Option<T>> {
        let (mut spare, mut next) = (self.pool.take(), pin!(self.pair.recv()));
        poll_fn(|cx| {
            let polled = next.as_mut().poll(cx).map(|received| match received {
                Ok(completion) => Ok(keep(completion)),
                Err(failure) if failure.kind() == ErrorKind::Disconnected => Ok(None),
                Err(failure) => Err(failure.into()),
            });
            match self.refill(&mut spare, cx) {
                // A pool that cannot grow matters only once nothing is left posted.
                Err(error) if polled.is_pending() && self.pair.receive_room() == self.depth => {
                    Poll::Ready(Err(error))
                }
                _ => polled,
            }
        })
        .await
    }

    /// Replaces the receives that have been taken, or asks to be woken when a buffer comes back.
    #[inline]
    fn refill(&self, spare: &mut TakeBuffer<'_>, cx: &mut Context<'_>) -> Result<()> {
        while self.pair.receive_room() > 0 {
            let Poll::Ready(buffer) = Pin::new(&mut *spare).poll(cx) else { break };
            match self.pair.post_recv(buffer?) {
                Ok(()) => {}
                // Another task filled the room, or `recv` is about to say why it is no use.
                Err(failure) if failure.kind() == ErrorKind::WouldBlock => break,
                Err(_) if self.pair.error().is_some() => break,
                Err(failure) => return Err(failure.into()),
            }
        }
        Ok(())
    }
}
