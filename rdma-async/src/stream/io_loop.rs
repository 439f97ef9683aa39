//! Sends and receives a stream's messages, so that neither half depends on the other being polled.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::Write;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};

use futures::StreamExt;
use rdma_core::{Buffer, Buffers, Completion, Error, ErrorKind, Pipeline, Request, Result};

use super::chunk_queue::{Consumer, Producer};
use super::flow_control::FlowControl;
use super::frame::{self, Header, Kind};
use super::shared::Shared;
use crate::task::shutdown_error;

/// Dropping this ends both directions, and wakes both halves.
pub(super) struct IoLoop {
    shared: Arc<Shared>,
    flow: FlowControl,
    hello: Option<Buffer>,
    outgoing: Consumer<Buffer>,
    incoming: Producer<Buffer>,
    /// How many of the incoming chunks have been turned into credits.
    freed: u64,
    /// Set once the stream has ended. It disconnects when the peer has acknowledged the last
    /// credits.
    is_closing: bool,
    last_credits: Option<Header>,
}

/// The sends in progress, and the kind of each. Those that were ready together share a doorbell.
struct InFlight<'a> {
    sends: Pipeline<'a>,
    kinds: VecDeque<Kind>,
}

impl IoLoop {
    pub fn new(
        shared: Arc<Shared>,
        flow: FlowControl,
        hello: Buffer,
        outgoing: Consumer<Buffer>,
        incoming: Producer<Buffer>,
    ) -> Self {
        shared.connection.waits.stream_hello.set(Some(0));
        let (hello, last_credits) = (Some(hello), None);
        Self { shared, flow, hello, outgoing, incoming, freed: 0, is_closing: false, last_credits }
    }

    pub async fn run(mut self) {
        let shared = self.shared.clone();
        let cause = self.exchange(&shared).await;
        shared.connection.queue_pair().fail(cause.clone());
        self.end(&cause);
    }

    /// Sends and receives until the stream has ended or the connection has failed, and returns the
    /// cause.
    async fn exchange(&mut self, shared: &Shared) -> Error {
        let mut in_flight =
            InFlight { sends: shared.connection.as_ref().pipeline(), kinds: VecDeque::new() };
        let mut next = pin!(shared.connection.recv_completion());
        let cause = poll_fn(|cx| {
            // A flush only sends. Polling for receives would make the device send its pending ACK
            // at once, when it could have shared a packet with the reply that is being flushed.
            if shared.only_send.load(Ordering::Relaxed) {
                self.free_consumed(shared.is_orphaned());
                self.send(shared, &mut in_flight, cx);
                return Poll::Pending;
            }
            shared.io_waker.register(cx.waker());
            while let Poll::Ready(received) = next.as_mut().poll(cx) {
                let message = received.and_then(|message| message.ok_or_else(disconnected));
                if let Err(cause) = message.and_then(|message| self.receive(message)) {
                    return Poll::Ready(cause);
                }
                next.set(shared.connection.recv_completion());
            }
            let is_orphaned = shared.is_orphaned();
            self.free_consumed(is_orphaned);
            self.send(shared, &mut in_flight, cx);
            let is_shutting_down = shared.is_shutting_down.load(Ordering::Relaxed);
            if !(is_orphaned || is_shutting_down) || shared.outbound.get().is_none() {
                return Poll::Pending;
            }
            if !std::mem::replace(&mut self.is_closing, true) {
                self.last_credits = self.flow.last_credits();
                self.send(shared, &mut in_flight, cx);
            }
            match (in_flight.sends.is_empty() && self.last_credits.is_none(), is_orphaned) {
                (false, _) => Poll::Pending,
                (true, false) => Poll::Ready(shutdown_error()),
                (true, true) => {
                    Poll::Ready(Error::new(ErrorKind::Disconnected, "the stream was dropped"))
                }
            }
        })
        .await;
        // Collect the sends that completed before the disconnect, so that they count as delivered.
        futures::future::lazy(|cx| self.reap(&mut in_flight, cx)).await;
        cause
    }

    fn receive(&mut self, message: Completion) -> Result<()> {
        let header = Header::decode(message.immediate().filter(|_| !message.is_remote_write()))?;
        let payload = message.into_buffer().ok_or_else(frame::not_a_stream)?;
        self.flow.receive(header, payload.len())?;
        self.shared.returned.store(self.flow.returned(), Ordering::Release);
        match header.kind {
            Kind::Hello => {
                self.shared.connection.waits.stream_hello.set(None);
                let len = frame::parse_hello(&payload)?.min(payload.capacity());
                // Leave room for the immediate data, so that a full message's last packet is as
                // long as its others. The embedded provider can then send many messages in one
                // segmented UDP datagram.
                self.shared.chunk_len.store(len - size_of::<u32>(), Ordering::Relaxed);
            }
            Kind::Data => {
                // Copy a small message into the last unread chunk, and return its credit at once.
                // Otherwise a few bytes in many messages could use up the window.
                let append = |last: &mut Buffer| {
                    last.len() + payload.len() <= last.capacity()
                        && last.write_all(&payload).is_ok()
                };
                match self.incoming.append_to_last(append) {
                    Some(true) => self.flow.free(1),
                    _ => self.incoming.push(payload),
                }
                self.shared.read_waker.wake();
            }
            Kind::Credit => {}
            Kind::End => self.shared.end_inbound(Ok(())),
        }
        Ok(())
    }

    /// Turns the chunks that the reader has finished with into credits. An orphaned stream discards
    /// its incoming data, or two dropped ends would each wait for the other to read.
    fn free_consumed(&mut self, is_orphaned: bool) {
        let consumed = self.shared.consumed.load(Ordering::Acquire);
        let freed = if is_orphaned { self.incoming.clear() } else { consumed };
        self.flow.free((freed - self.freed) as u16);
        self.freed = freed;
    }

    fn send(&mut self, shared: &Shared, in_flight: &mut InFlight<'_>, cx: &mut Context<'_>) {
        loop {
            while in_flight.sends.room() > 0
                && let Some((header, payload)) = self.next_message()
            {
                match in_flight.sends.push(Request::send(payload).with_immediate(header.encode())) {
                    Ok(()) => in_flight.kinds.push_back(header.kind),
                    Err(failure) => self.on_send_complete(header.kind, Err(failure.into())),
                }
            }
            in_flight.sends.post();
            let is_blocked = in_flight.sends.room() == 0 || in_flight.sends.unposted() > 0;
            if !(self.reap(in_flight, cx) && is_blocked) {
                break;
            }
        }
        if in_flight.sends.unposted() == 0 {
            let posted = self.outgoing.count() + u64::from(self.flow.has_ended());
            shared.posted.store(posted, Ordering::Relaxed);
            let needs_credits = !self.flow.may_send_data() && !self.outgoing.is_empty();
            shared.connection.waits.stream_credits.set(needs_credits.then_some(posted));
        }
    }

    fn next_message(&mut self) -> Option<(Header, Buffers)> {
        if self.is_closing {
            return self.last_credits.take().map(|header| (header, Buffers::default()));
        }
        if self.flow.may_send_data()
            && let Some(chunk) = self.outgoing.pop()
        {
            return Some((self.flow.data(), chunk.into()));
        }
        let drained = self.shared.written.get() == Some(&self.outgoing.count());
        let header = self.flow.control(drained)?;
        Some((header, self.hello.take().map(Buffers::from).unwrap_or_default()))
    }

    /// Returns whether any send had completed.
    fn reap(&self, in_flight: &mut InFlight<'_>, cx: &mut Context<'_>) -> bool {
        let before = in_flight.kinds.len();
        while let Poll::Ready(Some(result)) = in_flight.sends.poll_next_unpin(cx)
            && let Some(kind) = in_flight.kinds.pop_front()
        {
            self.on_send_complete(kind, result.map(drop).map_err(Error::from));
        }
        in_flight.kinds.len() < before
    }

    /// The caller must already have dropped the send's buffer, because the writer that this wakes
    /// expects to find it in the pool.
    fn on_send_complete(&self, kind: Kind, result: Result<()>) {
        match (kind, result) {
            (Kind::Data, Ok(())) => {
                self.shared.acknowledged.fetch_add(1, Ordering::Release);
                self.shared.write_waker.wake();
            }
            (Kind::End, Ok(())) => self.shared.end_outbound(Ok(())),
            (_, Ok(())) => {}
            // A post that was refused does not fail the queue pair, but leaves a gap in the stream,
            // so fail it here. The receive side then reports the cause, after the messages that had
            // arrived.
            (_, Err(cause)) => self.shared.connection.queue_pair().fail(cause),
        }
    }

    fn end(&self, cause: &Error) {
        let disconnected = cause.kind() == ErrorKind::Disconnected;
        self.shared.end_inbound(Err(if disconnected { unexpected_end() } else { cause.clone() }));
        self.shared.end_outbound(Err(cause.clone()));
        self.shared.io_has_ended.store(true, Ordering::Release);
    }
}

impl Drop for IoLoop {
    fn drop(&mut self) {
        self.end(&shutdown_error());
    }
}

fn disconnected() -> Error {
    Error::new(ErrorKind::Disconnected, "the peer closed the connection")
}

fn unexpected_end() -> Error {
    let message = "the peer went away without ending the stream, so data may be missing: it died, \
                   aborted, or exited before `shutdown` had finished";
    Error::new(ErrorKind::PeerLost, message)
}
