//! What a client does on one connection.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures::future::{AbortHandle, Abortable, BoxFuture};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::queue::{Job, Key, Next, Queue, Stage};
use crate::error::{Error, ErrorKind, Result};
use crate::log;
use crate::metrics::Metrics;
use crate::protocol::{CallId, Frame, Payload, Side, violation};
use crate::request::Request;
use crate::session::{Command, Greeted, Incoming, Offer, Role, Session};
use crate::status::{Code, Status};

pub(super) struct ClientRole {
    queue: Arc<Queue>,
    /// Tells the connector that the server drains. New calls are taken only until then.
    draining: Option<oneshot::Sender<()>>,
    /// The calls whose large requests are being opened. Each has an id set aside for it.
    preparing: BTreeMap<Key, Job>,
    /// The calls whose large replies are being read.
    reading: Vec<Key>,
    /// The work of those two. It gives `None` if its call was dropped.
    tasks: FuturesUnordered<BoxFuture<'static, (Key, Option<Progress>)>>,
    next_serial: u64,
}

enum Progress {
    Prepared(Result<Box<Offer>>),
    Read(Result<Bytes>),
}

/// A call that has been sent.
pub(super) struct Sent {
    key: Key,
    serial: u64,
    is_lazy: bool,
}

/// Answers the connection's calls when it is dropped, whatever ended its task.
struct Running {
    role: ClientRole,
    session: Session<Sent>,
    cause: Option<rdma_async::Error>,
}

impl ClientRole {
    pub fn new(queue: Arc<Queue>, draining: oneshot::Sender<()>) -> Self {
        let (preparing, reading, tasks, next_serial) = Default::default();
        Self { queue, draining: Some(draining), preparing, reading, tasks, next_serial }
    }

    /// The connection's task.
    pub fn run(
        self,
        greeted: Greeted,
        stall_timeout: Duration,
        metrics: &Metrics,
    ) -> impl Future<Output = ()> + use<> {
        let session = Session::new(&greeted, stall_timeout, None, metrics);
        let running = Running { role: self, session, cause: None };
        async move {
            let mut running = running;
            running.cause = running.session.run(greeted, &mut running.role).await.err();
            if let Some(error) = &running.cause {
                let peer = running.session.shared.peer_addr;
                log::debug!(%peer, %error, "connection to the server ended");
            }
        }
    }

    fn start(&mut self, session: &mut Session<Sent>, key: Key, job: Job) -> rdma_async::Result<()> {
        let Job { request: Request { method, body, deadline, .. }, is_lazy } = job;
        if let Err(error) = session.shared.check_len("request", body.len()) {
            self.queue.finish(key, Err(error.never_sent()));
            return Ok(());
        }
        match body.into_inline(session.shared.max_inline()) {
            Ok(bytes) => {
                let request = Request::new(method, Ok(bytes)).with_deadline(deadline);
                return self.send(session, key, request, is_lazy);
            }
            Err(body) => {
                let request = Request::new(method, body.clone()).with_deadline(deadline);
                let shared = session.shared.clone();
                let prepare = async move {
                    let charge = shared.budget.reserve_request(body.len()).await;
                    Progress::Prepared(Offer::new(&shared, body, charge).await)
                };
                if self.add_task(key, Stage::Preparing, prepare) {
                    self.preparing.insert(key, Job { request, is_lazy });
                }
            }
        }
        Ok(())
    }

    /// Sends a call whose body is either inline or on offer, unless it has been dropped.
    fn send(
        &mut self,
        session: &mut Session<Sent>,
        key: Key,
        Request { method, body, deadline, .. }: Request<Result<Bytes, Box<Offer>>>,
        is_lazy: bool,
    ) -> rdma_async::Result<()> {
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if timeout == Some(Duration::ZERO) {
            self.queue.finish(key, Err(Error::timed_out().never_sent()));
            return Ok(());
        }
        let (id, serial) = (session.calls.vacant_id(), self.next_serial);
        if !self.queue.advance(key, Stage::Sent { session: session.shared.clone(), id, serial }) {
            return Ok(());
        }
        self.next_serial += 1;
        session.calls.open(id, body.is_err(), || Sent { key, serial, is_lazy })?;
        let body = body.map_or_else(|offer| session.offer(id, offer, Self::SIDE), Payload::Inline);
        session.send(Frame::Call { id, method, timeout, body });
        Ok(())
    }

    /// Runs `work` for the call, unless that has been dropped. Returns whether it does.
    fn add_task(
        &mut self,
        key: Key,
        stage: fn(AbortHandle) -> Stage,
        work: impl Future<Output = Progress> + Send + 'static,
    ) -> bool {
        let (handle, registration) = AbortHandle::new_pair();
        let is_wanted = self.queue.advance(key, stage(handle));
        if is_wanted {
            self.tasks
                .push(Abortable::new(work, registration).map(move |it| (key, it.ok())).boxed());
        }
        is_wanted
    }

    fn on_progress(
        &mut self,
        session: &mut Session<Sent>,
        key: Key,
        progress: Option<Progress>,
    ) -> rdma_async::Result<()> {
        // A request that has not been sent can still go on the next connection.
        if self.preparing.contains_key(&key) {
            session.shared.pair.error().map_or(Ok(()), Err)?;
        }
        self.reading.retain(|&reading| reading != key);
        match (progress, self.preparing.remove(&key)) {
            (Some(Progress::Prepared(Ok(offer))), Some(Job { request, is_lazy })) => {
                return self.send(session, key, request.map(|_| Err(offer)), is_lazy);
            }
            (Some(Progress::Prepared(Err(error))), job) => {
                drop(job);
                self.queue.finish(key, Err(error.never_sent()));
            }
            (Some(Progress::Read(bytes)), _) => {
                self.queue.finish(key, bytes.map(Incoming::arrived))
            }
            // The call has been dropped, so this only frees its slot.
            _ => _ = self.queue.advance(key, Stage::Idle),
        }
        Ok(())
    }

    fn on_reply(
        &mut self,
        session: &mut Session<Sent>,
        id: CallId,
        body: Payload<&[u8]>,
    ) -> rdma_async::Result<()> {
        let is_remote = body.is_remote();
        let Sent { key, is_lazy, .. } = session.calls.answer(id, is_remote)?;
        let body = Incoming::new(&session.shared, id, body);
        if let Err(error) = session.shared.check_len("reply", body.len()) {
            self.queue.finish(key, Err(error));
        } else if is_lazy || !is_remote {
            self.queue.finish(key, Ok(body));
        } else if self.add_task(key, Stage::Reading, body.bytes().map(Progress::Read)) {
            // The reply is read here, so that a call that nobody polls cannot stall the server.
            self.reading.push(key);
        }
        Ok(())
    }
}

impl Role for ClientRole {
    const SIDE: Side = Side::Client;
    type Call = Sent;

    fn on_frame(
        &mut self,
        session: &mut Session<Sent>,
        frame: Frame<&[u8]>,
    ) -> rdma_async::Result<()> {
        match frame {
            Frame::Reply { id, body } => self.on_reply(session, id, body)?,
            Frame::Status { id, code, text } => {
                let key = session.calls.answer(id, false)?.key;
                let status = Status::new(Code::new(code), String::from_utf8_lossy(text));
                self.queue.finish(key, Err(status.into()));
            }
            Frame::Drain => _ = self.draining.take().map(|draining| draining.send(())),
            _ => return Err(violation("sent a frame that only a client may send")),
        }
        Ok(())
    }

    fn on_command(
        &mut self,
        session: &mut Session<Sent>,
        command: Command,
    ) -> rdma_async::Result<()> {
        if let Command::Cancel { id, serial } = command
            && session.calls.unanswered(id).is_some_and(|call| call.serial == serial)
        {
            session.send(Frame::Cancel { id });
        }
        Ok(())
    }

    fn poll(
        &mut self,
        session: &mut Session<Sent>,
        cx: &mut Context<'_>,
    ) -> Poll<rdma_async::Result<()>> {
        // A call that is not taken now is known never to have been sent.
        let is_usable = session.has_room() && session.shared.pair.error().is_none();
        loop {
            while self.draining.is_some() {
                let in_use = session.calls.len() + self.preparing.len();
                match self.queue.next(is_usable && in_use < session.shared.agreed.max_calls, cx) {
                    Next::Call(key, job) => self.start(session, key, job)?,
                    // An `Incoming` can outlive its client, and needs the connection.
                    Next::Close if !session.calls.has_offers(Side::Server) => {
                        return Poll::Ready(Ok(()));
                    }
                    Next::Close | Next::Wait => break,
                }
            }
            if self.tasks.is_empty() {
                break;
            }
            let Poll::Ready(Some((key, progress))) = self.tasks.poll_next_unpin(cx) else { break };
            self.on_progress(session, key, progress)?;
        }
        let is_idle = session.calls.len() == 0 && self.tasks.is_empty();
        if self.draining.is_none() && is_idle { Poll::Ready(Ok(())) } else { Poll::Pending }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let ClientRole { queue, preparing, reading, tasks, .. } = &mut self.role;
        tasks.clear();
        let lost = self.cause.take().map_or_else(
            || Error::new(ErrorKind::ConnectionLost, "the connection's runtime has shut down"),
            Error::connection_lost,
        );
        let sent = self.session.calls.take_unanswered().map(|call| call.key);
        sent.chain(reading.drain(..)).for_each(|key| queue.finish(key, Err(lost.clone())));
        std::mem::take(preparing).into_iter().for_each(|(key, job)| queue.requeue(key, job));
    }
}
