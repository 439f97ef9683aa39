//! Moves a stream's messages, so that neither half depends on the other being polled.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::Write;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};

use futures::FutureExt;
use rdma_core::Operation;

use super::conduit::{Consumer, Producer};
use super::flow::Flow;
use super::frame::{self, Header, Kind};
use super::shared::Shared;
use crate::reactor::shutdown;
use crate::{Buffer, Buffers, Completion, Error, ErrorKind, Request, Result};

/// Dropping it answers both halves.
pub(super) struct Pump {
    shared: Arc<Shared>,
    flow: Flow,
    hello: Option<Buffer>,
    outgoing: Consumer<Buffer>,
    incoming: Producer<Buffer>,
    /// How many of the incoming chunks have been turned into credits.
    freed: u64,
    /// The stream has ended, and disconnects once the peer has acknowledged its last credits.
    is_leaving: bool,
    last_credits: Option<Header>,
}

/// Messages in the order of posting. Only the last can still be waiting for room.
type InFlight<'a> = VecDeque<(Kind, Operation<'a>)>;

impl Pump {
    pub fn new(
        shared: Arc<Shared>,
        flow: Flow,
        hello: Buffer,
        outgoing: Consumer<Buffer>,
        incoming: Producer<Buffer>,
    ) -> Self {
        let (hello, last_credits) = (Some(hello), None);
        Self { shared, flow, hello, outgoing, incoming, freed: 0, is_leaving: false, last_credits }
    }

    pub async fn run(mut self) {
        let shared = self.shared.clone();
        let cause = self.exchange(&shared).await;
        shared.connection.queue_pair().fail(cause.clone());
        self.end(&cause);
    }

    /// Returns why the connection is of no more use.
    async fn exchange(&mut self, shared: &Shared) -> Error {
        let mut in_flight = InFlight::new();
        let mut next = pin!(shared.connection.recv_completion());
        let cause = poll_fn(|cx| {
            // Looking for arrivals would send the acknowledgement that can share a packet with the
            // reply that is being flushed.
            if shared.only_send.load(Ordering::Relaxed) {
                self.free_consumed(shared.is_abandoned());
                self.send(shared, &mut in_flight, cx);
                return Poll::Pending;
            }
            shared.pump.register(cx.waker());
            while let Poll::Ready(received) = next.as_mut().poll(cx) {
                let message = received.and_then(|message| message.ok_or_else(disconnected));
                if let Err(cause) = message.and_then(|message| self.receive(message)) {
                    return Poll::Ready(cause);
                }
                next.set(shared.connection.recv_completion());
            }
            let abandoned = shared.is_abandoned();
            self.free_consumed(abandoned);
            self.send(shared, &mut in_flight, cx);
            let runtime_is_gone = shared.runtime_is_gone.load(Ordering::Relaxed);
            if !(abandoned || runtime_is_gone) || shared.outbound.get().is_none() {
                return Poll::Pending;
            }
            if !std::mem::replace(&mut self.is_leaving, true) {
                self.last_credits = self.flow.last_credits();
                self.send(shared, &mut in_flight, cx);
            }
            match (in_flight.is_empty() && self.last_credits.is_none(), abandoned) {
                (false, _) => Poll::Pending,
                (true, false) => Poll::Ready(shutdown()),
                (true, true) => {
                    Poll::Ready(Error::new(ErrorKind::Disconnected, "the stream was dropped"))
                }
            }
        })
        .await;
        // Acknowledgements that came before the disconnect still count.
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
                let len = frame::parse_hello(&payload)?.min(payload.capacity());
                // With the header, a full message's last packet is then as long as the others,
                // which lets the embedded provider send many messages as one segmented datagram.
                self.shared.chunk_len.store(len - size_of::<u32>(), Ordering::Relaxed);
            }
            Kind::Data => {
                // Packed together, small messages cannot use up the window with a few bytes.
                let pack = |newest: &mut Buffer| {
                    newest.len() + payload.len() <= newest.capacity()
                        && newest.write_all(&payload).is_ok()
                };
                match self.incoming.amend(pack) {
                    Some(true) => self.flow.free(1),
                    _ => self.incoming.push(payload),
                }
                self.shared.reader.wake();
            }
            Kind::Credit => {}
            Kind::End => self.shared.end_inbound(Ok(())),
        }
        Ok(())
    }

    /// Once abandoned, data is thrown away: two dropped ends must not wait for each other to read.
    fn free_consumed(&mut self, abandoned: bool) {
        let consumed = self.shared.consumed.load(Ordering::Acquire);
        let freed = if abandoned { self.incoming.clear() } else { consumed };
        self.flow.free((freed - self.freed) as u16);
        self.freed = freed;
    }

    fn send<'a>(&mut self, shared: &'a Shared, in_flight: &mut InFlight<'a>, cx: &mut Context<'_>) {
        let pair: &rdma_core::QueuePair = shared.connection.queue_pair();
        // Only once: reaping polls the device, which would send each message by itself.
        self.reap(in_flight, cx);
        loop {
            let unposted = in_flight.back().is_some_and(|(_, send)| !send.is_posted());
            if !unposted {
                let posted = self.outgoing.count() + u64::from(self.flow.has_ended());
                shared.posted.store(posted, Ordering::Relaxed);
                let Some((header, payload)) = self.next_message() else { return };
                let request = Request::send(payload).with_immediate(header.encode());
                in_flight.push_back((header.kind, pair.execute(request)));
            }
            let Some((kind, send)) = in_flight.back_mut() else { return };
            match send.poll_unpin(cx) {
                Poll::Ready(result) => {
                    let kind = *kind;
                    in_flight.pop_back();
                    self.reap(in_flight, cx);
                    self.settle(kind, result.map(drop).map_err(Error::from));
                }
                Poll::Pending if send.is_posted() => {}
                Poll::Pending => return,
            }
        }
    }

    fn next_message(&mut self) -> Option<(Header, Buffers)> {
        if self.is_leaving {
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

    fn reap(&self, in_flight: &mut InFlight<'_>, cx: &mut Context<'_>) {
        while let Some((kind, send)) = in_flight.front_mut()
            && let Poll::Ready(result) = send.poll_unpin(cx)
        {
            self.settle(*kind, result.map(drop).map_err(Error::from));
            in_flight.pop_front();
        }
    }

    /// The message's buffer is back in its pool by now, where the writer will look for it.
    fn settle(&self, kind: Kind, result: Result<()>) {
        match (kind, result) {
            (Kind::Data, Ok(())) => {
                self.shared.acknowledged.fetch_add(1, Ordering::Release);
                self.shared.writer.wake();
            }
            (Kind::End, Ok(())) => self.shared.end_outbound(Ok(())),
            (_, Ok(())) => {}
            // A refused post leaves the queue pair working, and the stream with a hole. Receiving
            // reports the cause, after the messages that came before it.
            (_, Err(cause)) => self.shared.connection.queue_pair().fail(cause),
        }
    }

    fn end(&self, cause: &Error) {
        let disconnected = cause.kind() == ErrorKind::Disconnected;
        self.shared.end_inbound(Err(if disconnected { cut_short() } else { cause.clone() }));
        self.shared.end_outbound(Err(cause.clone()));
        self.shared.pump_has_ended.store(true, Ordering::Release);
    }
}

impl Drop for Pump {
    fn drop(&mut self) {
        self.end(&shutdown());
    }
}

fn disconnected() -> Error {
    Error::new(ErrorKind::Disconnected, "the peer closed the connection")
}

fn cut_short() -> Error {
    let message = "the peer went away without ending the stream, so data may be missing: it died, \
                   aborted, or exited before `shutdown` had finished";
    Error::new(ErrorKind::PeerLost, message)
}
