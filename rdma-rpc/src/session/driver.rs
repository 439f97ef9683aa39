//! The task of one connection.

use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use rdma_async::{Error, ErrorKind, Request, Result};

use super::budget::Totals;
use super::messages::{FRAMES_PER_MESSAGE, Greeted, Sender, peer_closed};
use super::offer::Offer;
use super::shared::{Command, Shared};
use crate::metrics::Metrics;
use crate::protocol::{CallId, CallTable, Frame, Payload, Side};
use crate::time::{LONGEST, RealSleep, real_sleep};

/// A client has one more `stall_timeout` to read a reply for each so many bytes that wait for it.
const BYTES_PER_STALL_TIMEOUT: u64 = 64 << 20;

/// What the client and the server do differently.
pub(crate) trait Role {
    const SIDE: Side;
    /// What the role keeps for a call until it is answered.
    type Call;

    /// Takes any frame of the peer's but a release.
    fn on_frame(&mut self, session: &mut Session<Self::Call>, frame: Frame<&[u8]>) -> Result<()>;

    /// Takes any command but a release.
    fn on_command(&mut self, session: &mut Session<Self::Call>, command: Command) -> Result<()>;

    /// Does the role's own work. It is ready when the connection should be closed.
    fn poll(&mut self, session: &mut Session<Self::Call>, cx: &mut Context<'_>)
    -> Poll<Result<()>>;
}

pub(crate) struct Session<C> {
    pub shared: Arc<Shared>,
    pub calls: CallTable<C>,
    /// The frames that are next to be sent. The table counts them as sent already.
    frames: VecDeque<Frame<Bytes>>,
    /// Whether `frames` was empty when this turn began. Commands and new calls are taken only then,
    /// so that a peer that does not receive gets no id back, and cannot make the queue grow.
    has_room: bool,
    /// This end's large bodies, and for a reply, when the client must have read it.
    offers: BTreeMap<CallId, (Box<Offer>, Option<Instant>)>,
    offered_bytes: u64,
    /// Each waits until the READs of a cancelled body have finished, and then gives its id.
    fences: FuturesUnordered<BoxFuture<'static, CallId>>,
    /// The emptied list of commands, kept for its capacity.
    commands: Vec<Command>,
    stall_timeout: Duration,
    /// The oldest message that the peer has not taken, and when the last check first saw it.
    oldest_message: Option<(u64, Instant)>,
}

impl<C> Session<C> {
    pub fn new(
        greeted: &Greeted,
        stall_timeout: Duration,
        totals: Option<Arc<Totals>>,
        metrics: &Metrics,
    ) -> Self {
        metrics.on_connected();
        Self {
            shared: Arc::new(Shared::new(greeted, totals, metrics)),
            calls: CallTable::new(greeted.agreed.max_calls),
            frames: VecDeque::new(),
            has_room: true,
            offers: BTreeMap::new(),
            offered_bytes: 0,
            fences: FuturesUnordered::new(),
            commands: Vec::new(),
            stall_timeout,
            oldest_message: None,
        }
    }

    /// Whether new calls can be sent now. If not, the role is polled again when they can.
    pub fn has_room(&self) -> bool {
        self.has_room
    }

    pub fn send(&mut self, frame: Frame<Bytes>) {
        self.frames.push_back(frame);
    }

    /// Keeps `offer` until the peer releases it, and returns its description.
    pub fn offer(&mut self, id: CallId, offer: Box<Offer>, owner: Side) -> Payload<Bytes> {
        let region = offer.region();
        self.offered_bytes += region.len();
        // A server may have good reason to leave a request unread: its call waits at a limit.
        let periods = 1 + (self.offered_bytes / BYTES_PER_STALL_TIMEOUT) as u32;
        let allowed = self.stall_timeout.saturating_mul(periods).min(LONGEST);
        let deadline = (owner == Side::Server).then(|| Instant::now() + allowed);
        self.offers.insert(id, (offer, deadline));
        Payload::Remote(region)
    }

    /// Carries calls until the role has finished, or the connection fails.
    pub async fn run<R: Role<Call = C>>(&mut self, greeted: Greeted, role: &mut R) -> Result<()> {
        let mut sender = Sender::new(&greeted);
        let (mut stall_check, mut frames) = (pin!(None), 0);
        loop {
            let mut next = pin!(greeted.connection.recv());
            let message = poll_fn(|cx| {
                if self.poll_send(role, &mut sender, cx)?.is_ready() {
                    return Poll::Ready(Ok(None));
                }
                // This comes before receiving, since a peer can stall and yet never stop sending.
                self.watch_for_stall(stall_check.as_mut(), &mut sender, cx)?;
                if let Poll::Ready(received) = next.poll_unpin(cx) {
                    return Poll::Ready(received?.ok_or_else(peer_closed).map(Some));
                }
                if sender.take_acknowledged(cx)? && !self.frames.is_empty() {
                    cx.waker().wake_by_ref();
                }
                Poll::Pending
            });
            let Some(message) = message.await? else { return Ok(()) };
            frames += self.on_message(role, &message)?.max(1);
            drop(message);
            // Messages with few frames are taken together, so that their answers share a doorbell.
            if frames < FRAMES_PER_MESSAGE && self.shared.pair.finished_receives() > 0 {
                continue;
            }
            frames = 0;
            // Let the messages' handlers or callers run first. What they have to say then leaves
            // while the next message waits, and takes the acknowledgements with it.
            tokio::task::yield_now().await;
        }
    }

    /// Returns the number of frames.
    fn on_message<R: Role<Call = C>>(&mut self, role: &mut R, mut message: &[u8]) -> Result<usize> {
        let mut frames = 0;
        while !message.is_empty() {
            frames += 1;
            match Frame::parse(&mut message)? {
                Frame::Release { id } => {
                    self.calls.release(id, R::SIDE)?;
                    let offer = self.offers.remove(&id);
                    self.offered_bytes -= offer.map_or(0, |(offer, _)| offer.region().len());
                }
                frame => role.on_frame(self, frame)?,
            }
        }
        Ok(frames)
    }

    /// Gathers frames and sends them. It is ready when the role has finished.
    fn poll_send<R: Role<Call = C>>(
        &mut self,
        role: &mut R,
        sender: &mut Sender<'_>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<()>> {
        if !self.frames.is_empty() {
            sender.send(&mut self.frames, cx)?;
        }
        self.has_room = self.frames.is_empty();
        if self.has_room {
            self.take_commands(role, cx)?;
        }
        // These are polled even without room, because each holds a place in the send queue.
        while !self.fences.is_empty()
            && let Poll::Ready(Some(id)) = self.fences.poll_next_unpin(cx)
        {
            self.release(id, R::SIDE)?;
        }
        if role.poll(self, cx)?.is_ready() {
            return Poll::Ready(Ok(()));
        }
        sender.send(&mut self.frames, cx)?;
        if !self.has_room && self.frames.is_empty() {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    fn take_commands<R: Role<Call = C>>(&mut self, role: &mut R, cx: &mut Context) -> Result<()> {
        let mut commands = std::mem::take(&mut self.commands);
        self.shared.take_commands(&mut commands, cx.waker());
        for command in commands.drain(..) {
            match command {
                Command::Release { id, may_be_reading: false } => self.release(id, R::SIDE)?,
                // A release could overtake the responses to READs, or their retries. Those would
                // then find the access gone, and fail the connection. Requests finish in order, so
                // the READs have finished once a probe has.
                Command::Release { id, may_be_reading: true } => {
                    let pair = self.shared.pair.clone();
                    let fence = async move { pair.execute(Request::probe()).map(|_| id).await };
                    self.fences.push(fence.boxed());
                }
                command => role.on_command(self, command)?,
            }
        }
        self.commands = commands;
        Ok(())
    }

    fn release(&mut self, id: CallId, reader: Side) -> Result<()> {
        self.send(Frame::Release { id });
        self.calls.release(id, reader.other())
    }

    /// Checks on the peer four times in each `stall_timeout`, but only while it has something to
    /// take. So an idle connection has no timer, and a busy one seldom sets it.
    fn watch_for_stall(
        &mut self,
        mut timer: Pin<&mut Option<RealSleep>>,
        sender: &mut Sender<'_>,
        cx: &mut Context<'_>,
    ) -> Result<()> {
        loop {
            if let Some(sleep) = timer.as_mut().as_pin_mut() {
                if sleep.poll(cx).is_pending() {
                    return Ok(());
                }
                if sender.take_acknowledged(cx)? {
                    cx.waker().wake_by_ref();
                }
                self.check_for_stall(sender.oldest_in_flight())?;
            }
            if sender.oldest_in_flight().is_none() && self.offers.is_empty() {
                timer.set(None);
                return Ok(());
            }
            let interval = (self.stall_timeout / 4).max(Duration::from_millis(1));
            timer.set(Some(real_sleep(interval)));
        }
    }

    fn check_for_stall(&mut self, oldest: Option<u64>) -> Result<()> {
        let (now, timeout) = (Instant::now(), self.stall_timeout);
        if self.oldest_message.map(|(number, _)| number) != oldest {
            self.oldest_message = oldest.map(|number| (number, now));
        }
        let what = if self.oldest_message.is_some_and(|(_, since)| now - since >= timeout) {
            "take a message"
        } else if self.offers.values().any(|(_, deadline)| deadline.is_some_and(|it| it <= now)) {
            "read a reply"
        } else {
            return Ok(());
        };
        let text = format!("the peer did not {what} within the `stall_timeout` of {timeout:?}");
        Err(Error::new(ErrorKind::TimedOut, text))
    }
}

impl<C> Drop for Session<C> {
    fn drop(&mut self) {
        self.shared.close();
        self.shared.metrics.on_disconnected();
    }
}
