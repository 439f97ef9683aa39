//! What a peer's handle, its transfers and its tasks share.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use futures::future::{Either, select};
use rdma_core::{Error, ErrorKind, ProtectionDomain, Result};
use tokio::sync::{Notify, broadcast};

use super::connection::{RailConnection, Task};
use super::grant::Grants;
use super::load::Load;
use super::receive_window::ReceiveWindow;
use super::wire::Message;
use super::{PeerOptions, RailEvent, RailStatus};
use crate::counter::WriteCounter;
use crate::log::{self, contain_panic};

/// Past this many requests to end a connection that it has not answered, the peer is at fault.
const MAX_UNFENCED: usize = 256;

pub(super) struct Shared {
    pub options: PeerOptions,
    /// The domain of the first connection.
    pub home: OnceLock<ProtectionDomain>,
    pub notices: WriteCounter,
    pub grants: Grants,
    pub events: broadcast::Sender<RailEvent>,
    /// Tells of a change in the rails, their keys, the fences or the peer's end.
    pub changed: Notify,
    /// Tells of a message, of room for one, or of the peer's end.
    pub messages_changed: Notify,
    /// Wakes the monitor when a rail gets work.
    pub became_busy: Notify,
    state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub rails: Vec<Rail>,
    /// Connections that have ended here, and that the peer has not yet said it has ended too. Until
    /// then a delayed packet of theirs could still land.
    pub unfenced: HashSet<u64>,
    pub receive_window: ReceiveWindow,
    /// How many of this end's messages the peer's user has taken.
    pub taken_by_peer: u64,
    /// The addresses that the server has named.
    pub advertised: Vec<SocketAddr>,
    /// Connection tasks that may still deliver something.
    pub receivers: usize,
    pub is_monitored: bool,
    pub has_been_up: bool,
    pub has_heard_goodbye: bool,
    pub end: Option<Error>,
}

#[derive(Default)]
pub(super) struct Rail {
    /// It is usable only while the status is up.
    pub connection: Option<Arc<RailConnection>>,
    pub load: Load,
    pub status: RailStatus,
}

impl State {
    pub fn rail(&mut self, index: usize) -> &mut Rail {
        if self.rails.len() <= index {
            self.rails.resize_with(index + 1, Rail::default);
        }
        &mut self.rails[index]
    }

    /// The rail of `connection`, unless that has ended.
    pub fn rail_of(&mut self, connection: &RailConnection) -> Option<&mut Rail> {
        let is_current = |it: &Arc<RailConnection>| std::ptr::eq(&**it, connection);
        self.rails
            .get_mut(connection.rail)
            .filter(|it| it.connection.as_ref().is_some_and(is_current))
    }

    pub fn up(&self) -> impl Iterator<Item = (&Arc<RailConnection>, &Load)> + Clone {
        let up = self.rails.iter().filter(|rail| rail.status.is_up);
        up.filter_map(|rail| Some((rail.connection.as_ref()?, &rail.load)))
    }

    /// Fails, with the cause of each rail, unless one is up.
    pub fn check_up(&self) -> Result<()> {
        self.end.clone().map_or(Ok(()), Err)?;
        if self.up().next().is_some() {
            return Ok(());
        } else if self.has_heard_goodbye {
            return Err(closed_by_peer());
        }
        let describe = |(index, Rail { status, .. }): (usize, &Rail)| {
            let address = status.peer_addr.map(|it| format!(" to {it}")).unwrap_or_default();
            let cause = status.last_error.as_ref().map(Error::to_string);
            format!("rail {index}{address}: {}", cause.as_deref().unwrap_or("not connected yet"))
        };
        let causes = Vec::from_iter(self.rails.iter().enumerate().map(describe)).join("; ");
        Err(Error::new(ErrorKind::PeerLost, format!("no rail is up: {causes}")))
    }

    /// Why the peer has ended, once everything that had arrived has been delivered.
    pub fn drained_end(&self) -> Option<&Error> {
        self.end.as_ref().filter(|_| self.receivers == 0)
    }
}

impl Shared {
    pub fn new(options: &PeerOptions) -> Arc<Self> {
        let (home, grants, changed, messages_changed, became_busy, state) = Default::default();
        let (options, notices, events) =
            (options.clone(), WriteCounter::new(), broadcast::Sender::new(64));
        notices.attach();
        Arc::new(Self {
            options,
            home,
            notices,
            grants,
            events,
            changed,
            messages_changed,
            became_busy,
            state,
        })
    }

    /// Wakers, log subscribers and queue pairs must be called only after this lock is released.
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn notify(&self) {
        contain_panic(|| self.changed.notify_waiters());
        contain_panic(|| self.messages_changed.notify_waiters());
    }

    /// Waits until `check` gives something. It is tried again whenever `signal` is notified.
    pub async fn until<T>(
        &self,
        signal: &Notify,
        mut check: impl FnMut(&mut State) -> Option<T>,
    ) -> T {
        loop {
            let notified = signal.notified();
            if let Some(value) = check(&mut self.state()) {
                return value;
            }
            notified.await;
        }
    }

    /// Runs `future` until the peer ends.
    pub async fn unless_ended<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        let ended = std::pin::pin!(self.until(&self.changed, |state| state.end.clone()));
        match select(ended, std::pin::pin!(future)).await {
            Either::Left((cause, _)) => Err(cause),
            Either::Right((value, _)) => Ok(value),
        }
    }

    /// Waits until a rail is up. Fails once the peer has ended.
    pub async fn connected(&self) -> Result<()> {
        let is_up = |state: &mut State| state.up().next().map(drop);
        self.unless_ended(self.until(&self.changed, is_up)).await
    }

    /// Waits until nothing that was posted on a failed connection can land any more.
    pub async fn fenced(&self) -> Result<()> {
        // A cancelled transfer may have seen a failure that the connection's task has not yet.
        let failed = |(it, _): (&Arc<RailConnection>, _)| Some((it.pair().error()?, it.clone()));
        let failed = Vec::from_iter(self.state().up().filter_map(failed));
        failed.into_iter().for_each(|(cause, connection)| self.fail(&connection, cause));
        let check = |state: &mut State| match state.unfenced.is_empty() {
            true => Some(Ok(())),
            false => state.check_up().err().map(Err),
        };
        self.until(&self.changed, check).await
    }

    pub fn connections_up(&self) -> Vec<Arc<RailConnection>> {
        self.state().up().map(|(connection, _)| connection.clone()).collect()
    }

    /// Sends a message on every rail, because any of them may be about to fail.
    pub fn broadcast(&self, message: &Message) {
        for connection in self.connections_up() {
            connection.queue(Task::Send(message.clone()));
        }
    }

    /// Ends a connection here, and asks the peer to end it too. Doing so again changes nothing.
    pub fn fail(&self, connection: &RailConnection, cause: Error) {
        // The queue pair stops first, because the peer takes the request as proof of that.
        connection.pair().fail(cause.clone());
        let cause = connection.pair().error().unwrap_or(cause);
        let mut state = self.state();
        let is_ending = state.end.is_some() || state.has_heard_goodbye;
        let Some(rail) = state.rail_of(connection) else { return };
        let (_current, was_up) = (rail.connection.take(), std::mem::take(&mut rail.status.is_up));
        rail.load.reset();
        if !is_ending {
            rail.status.last_error = Some(cause.clone());
            rail.status.failures += u64::from(was_up);
        }
        if was_up {
            state.unfenced.insert(connection.id);
        }
        let is_overdue = state.unfenced.len() > MAX_UNFENCED;
        drop(state);
        if is_overdue {
            let message = "the peer does not confirm that it has ended failed rails";
            self.end(Error::new(ErrorKind::Protocol, message));
        } else if was_up && !is_ending {
            log::debug!(rail = connection.rail, %cause, "rail down");
            self.broadcast(&Message::End(connection.id));
            contain_panic(|| _ = self.events.send(RailEvent::Down(connection.rail, cause)));
        }
        self.notify();
    }

    /// Ends the peer for good. The first cause counts.
    pub fn end(&self, cause: Error) {
        let mut state = self.state();
        if state.end.is_some() {
            return;
        }
        let cause = if state.has_heard_goodbye { closed_by_peer() } else { cause };
        state.end = Some(cause.clone());
        // This counts as a receiver, so that the notices end exactly once, below or in a task.
        state.receivers += 1;
        let connections = Vec::from_iter(state.rails.iter().filter_map(|it| it.connection.clone()));
        drop(state);
        connections.iter().for_each(|connection| self.fail(connection, cause.clone()));
        self.remove_receiver();
    }

    pub fn remove_receiver(&self) {
        let mut state = self.state();
        state.receivers -= 1;
        let end = state.drained_end().cloned();
        drop(state);
        end.into_iter().for_each(|cause| self.notices.detach(cause));
        self.notify();
    }

    /// Counts `len` bytes of a transfer as in flight on a connection, and has the monitor watch it.
    pub fn charge(&self, connection: &Arc<RailConnection>, len: usize) -> Charge<'_> {
        let (mut state, posted, len) = (self.state(), Instant::now(), len as u64);
        state.rail_of(connection).into_iter().for_each(|rail| rail.load.add(len, posted));
        if state.rails.len() > 1 && !std::mem::replace(&mut state.is_monitored, true) {
            drop(state);
            self.became_busy.notify_one();
        }
        Charge { shared: self, connection: connection.clone(), len, posted }
    }

    /// Awaits an operation on one connection, which is ended if the operation takes too long.
    pub async fn watch<T>(
        &self,
        connection: &Arc<RailConnection>,
        operation: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let charge = self.charge(connection, 0);
        operation.await.inspect(|_| charge.acknowledge())
    }

    /// Ends the connection and returns `None` if `result` is an error of the connection's own.
    pub fn unless_rail_failed<T>(
        &self,
        connection: &RailConnection,
        result: Result<T>,
    ) -> Option<Result<T>> {
        match connection.pair().error().filter(|_| result.is_err()) {
            Some(cause) => {
                self.fail(connection, cause);
                None
            }
            None => Some(result),
        }
    }
}

pub(super) fn closed_by_peer() -> Error {
    Error::new(ErrorKind::Disconnected, "the peer has closed")
}

/// Work that counts towards a rail's load until this is dropped.
pub(super) struct Charge<'a> {
    shared: &'a Shared,
    pub connection: Arc<RailConnection>,
    len: u64,
    posted: Instant,
}

impl Charge<'_> {
    pub fn acknowledge(&self) {
        let mut state = self.shared.state();
        state.rails[self.connection.rail].status.bytes += self.len;
        if let Some(rail) = state.rail_of(&self.connection) {
            rail.load.acknowledge(self.len, self.posted, Instant::now());
        }
    }
}

impl Drop for Charge<'_> {
    fn drop(&mut self) {
        if let Some(rail) = self.shared.state().rail_of(&self.connection) {
            rail.load.remove(self.len);
        }
    }
}
