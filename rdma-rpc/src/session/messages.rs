//! Exchanges the hellos, and packs frames into a connection's messages.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures::{FutureExt, StreamExt};
use rdma_async::{Buffer, Connection, Error, ErrorKind, Request, Result};
use rdma_core::Pipeline;

use crate::limits::CallLimits;
use crate::protocol::{Frame, Hello, Side};
use crate::time::real_timeout;

/// How many messages can be waiting for their acknowledgements. Meanwhile frames gather, to leave
/// together. Under load, half of this number share a doorbell.
const MESSAGES_IN_FLIGHT: usize = 32;

/// If all waiting calls went in one message, the two ends would take turns to work on them. With
/// this limit, one end works on some while the other works on the rest.
pub(super) const FRAMES_PER_MESSAGE: usize = 32;

/// A connection whose ends have agreed on their limits.
pub(crate) struct Greeted {
    pub(super) connection: Arc<Connection>,
    pub(super) agreed: Hello,
}

impl Greeted {
    /// Exchanges hellos as `side`. The client speaks first, as iWARP and InfiniBand expect.
    pub async fn new(connection: Arc<Connection>, side: Side, limits: &CallLimits) -> Result<Self> {
        let (size, least) = (connection.max_message_size(), Hello::MIN_MESSAGE_SIZE);
        if size < least {
            let text = format!("calls need a `max_message_size` of {least} or more, not {size}");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        let own = Hello {
            max_message_size: size,
            max_calls: limits.max_calls,
            max_body_size: limits.max_body_size,
            max_bytes: limits.bytes(),
        };
        let exchange = async {
            let hello = own.emit(side);
            if side == Side::Client {
                connection.send_slice(&hello).await?;
            }
            let theirs = connection.recv().await?.ok_or_else(peer_closed)?;
            // Even a hello that is refused gets an answer, from which its sender can tell why.
            if side == Side::Server {
                connection.send_slice(&hello).await?;
            }
            Hello::parse(&theirs, side.other())
        };
        let timeout = limits.stall_timeout;
        let theirs = real_timeout(timeout, exchange).await.ok_or_else(|| {
            let text = format!("the peer sent no rdma-rpc hello within {timeout:?}");
            Error::new(ErrorKind::TimedOut, text)
        })??;
        Ok(Self { connection, agreed: own.agree(&theirs) })
    }
}

pub(super) fn peer_closed() -> Error {
    Error::new(ErrorKind::Disconnected, "the peer closed the connection")
}

/// Sends messages in order. Those that are ready together share a doorbell.
pub(super) struct Sender<'a> {
    connection: &'a Connection,
    max_message_size: usize,
    in_flight: Pipeline<'a>,
    acknowledged: u64,
}

impl<'a> Sender<'a> {
    pub fn new(Greeted { connection, agreed }: &'a Greeted) -> Self {
        let max_message_size = agreed.max_message_size;
        Self {
            connection,
            max_message_size,
            in_flight: rdma_core::QueuePair::pipeline(connection.queue_pair()),
            acknowledged: 0,
        }
    }

    /// The number of the oldest message that the peer has not taken, if there is one.
    pub fn oldest_in_flight(&self) -> Option<u64> {
        (!self.in_flight.is_empty()).then_some(self.acknowledged)
    }

    /// Sends as many of `frames` as it can. If any are left, the task is woken when it can go on.
    pub fn send(
        &mut self,
        frames: &mut VecDeque<Frame<Bytes>>,
        cx: &mut Context<'_>,
    ) -> Result<()> {
        loop {
            while !frames.is_empty()
                && self.in_flight.len() < MESSAGES_IN_FLIGHT
                && self.in_flight.room() > 0
                && let Some(buffer) = self.connection.buffer().now_or_never()
            {
                self.in_flight.push(Request::send(self.pack(frames, buffer?)?))?;
            }
            self.in_flight.post();
            // Only messages in flight hold buffers, so without one there is a message to wait for.
            let is_done = frames.is_empty() && self.in_flight.unposted() == 0;
            if is_done || !self.take_acknowledged(cx)? {
                return Ok(());
            }
        }
    }

    /// Frees the messages that the peer has taken, and returns whether there were any. This can
    /// poll the completion queue, so it is best left until there is nothing else to do.
    pub fn take_acknowledged(&mut self, cx: &mut Context<'_>) -> Result<bool> {
        let before = self.acknowledged;
        while let Poll::Ready(Some(sent)) = self.in_flight.poll_next_unpin(cx) {
            self.acknowledged += 1;
            sent?;
        }
        Ok(self.acknowledged > before)
    }

    fn pack(&self, frames: &mut VecDeque<Frame<Bytes>>, mut message: Buffer) -> Result<Buffer> {
        for _ in 0..FRAMES_PER_MESSAGE {
            let (start, Some(frame)) = (message.len(), frames.front()) else { break };
            if start + frame.encoded_len() > self.max_message_size {
                break;
            }
            message.set_len(start + frame.encoded_len())?;
            frame.emit(&mut message[start..]);
            frames.pop_front();
        }
        Ok(message)
    }
}
