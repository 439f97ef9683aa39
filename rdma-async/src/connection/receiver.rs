//! Keeps a connection's receive queue full, by posting a new receive for each one that is taken.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use rdma_core::{BufferPool, Completion, ErrorKind, Result, TakeBuffer};
use tokio::task::coop::cooperative;

#[derive(Clone)]
pub(super) struct Receiver {
    pub pair: rdma_core::QueuePair,
    pub pool: BufferPool,
    pub depth: usize,
}

impl Receiver {
    /// Waits for the next receive, and returns what `extract` takes from its completion, or `None`
    /// after a disconnect. Cancelling loses nothing.
    ///
    /// A `Completion` is large, so extracting only its buffer here saves moving all of it through
    /// each caller's future.
    #[inline]
    pub async fn recv<T>(&self, extract: impl Fn(Completion) -> Option<T>) -> Result<Option<T>> {
        let (mut next_buffer, mut next) = (self.pool.take(), pin!(cooperative(self.pair.recv())));
        poll_fn(|cx| {
            let polled = next.as_mut().poll(cx).map(|received| match received {
                Ok(completion) => Ok(extract(completion)),
                Err(failure) if failure.kind() == ErrorKind::Disconnected => Ok(None),
                Err(failure) => Err(failure.into()),
            });
            match self.refill(&mut next_buffer, cx) {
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

    /// Whether no receive is posted or finished, and no buffer is left to post one with.
    pub fn is_starved(&self) -> bool {
        self.pair.receive_room() == self.depth && self.pool.try_take().is_err()
    }

    /// Posts receives until the queue is full. If the pool is empty, this arranges for the task to
    /// be woken when a buffer is returned.
    #[inline]
    fn refill(&self, next_buffer: &mut TakeBuffer<'_>, cx: &mut Context<'_>) -> Result<()> {
        while self.pair.receive_room() > 0 {
            let Poll::Ready(buffer) = Pin::new(&mut *next_buffer).poll(cx) else { break };
            match self.pair.post_recv(buffer?) {
                Ok(()) => {}
                // Either another task has filled the queue, or the queue pair has failed, and
                // `recv` will report why.
                Err(failure) if failure.kind() == ErrorKind::WouldBlock => break,
                Err(_) if self.pair.error().is_some() => break,
                Err(failure) => return Err(failure.into()),
            }
        }
        Ok(())
    }
}
