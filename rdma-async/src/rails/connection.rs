//! One connection of a rail, and the task that receives on it and sends its control messages.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use futures::future::{Either, join, select};
use rdma_core::{
    Buffers, Completion, Error, ErrorKind, NoticeFilter, RemoteMemory, RemoteRegion, Request,
    Result,
};
use tokio::sync::mpsc;

use super::state::Shared;
use super::wire::Message;
use super::{RailEvent, RailStatus};
use crate::connection::Connection;
use crate::log::{self, contain_panic};
use crate::queue::QueuePair;
use crate::task::shutdown_error;
use crate::time::timeout;

/// The most control messages that wait to be sent. Only a peer that floods gets near it.
const MAX_QUEUED: usize = 1024;
/// The most keys that are being asked for, and that are remembered.
const MAX_ASKED: usize = 128;
const MAX_KEYS: usize = 4096;

pub(super) struct RailConnection {
    pub rail: usize,
    pub id: u64,
    pub connection: Connection,
    /// The `uid` of the peer's domain, and whether that is its home domain.
    remote_domain: OnceLock<(u64, bool)>,
    keys: Mutex<AskedKeys>,
    tasks: mpsc::Sender<Task>,
}

/// The keys of grants that are older than the connection.
#[derive(Default)]
struct AskedKeys {
    unanswered: Vec<u64>,
    answers: HashMap<u64, Option<u32>>,
}

pub(super) enum Task {
    Send(Message),
    Probe,
    AnswerKey(u64),
}

pub(super) enum Key {
    Known(u32),
    /// The peer is being asked.
    Pending,
    Missing,
}

impl RailConnection {
    pub fn pair(&self) -> &QueuePair {
        self.connection.queue_pair()
    }

    pub fn queue(&self, task: Task) {
        if let Err(mpsc::error::TrySendError::Full(_)) = self.tasks.try_send(task) {
            let message = "the peer sends requests faster than it takes their answers";
            self.pair().fail(Error::new(ErrorKind::Protocol, message));
        }
    }

    /// The key of `remote` on this connection. The peer is asked if it may have one.
    pub fn key(&self, remote: &RemoteMemory) -> Key {
        let Some(&(domain, is_home)) = self.remote_domain.get() else { return Key::Pending };
        let scopes = [Some(self.id), Some(domain), is_home.then_some(RemoteMemory::UNKNOWN_SCOPE)];
        if let Some(region) = scopes.into_iter().find_map(|scope| remote.region(scope?)) {
            return Key::Known(region.key());
        }
        let Some(grant) = remote.grant() else { return Key::Missing };
        let mut keys = self.keys();
        if let Some(answer) = keys.answers.get(&grant) {
            return answer.map_or(Key::Missing, Key::Known);
        } else if keys.unanswered.len() < MAX_ASKED && !keys.unanswered.contains(&grant) {
            keys.unanswered.push(grant);
            drop(keys);
            self.queue(Task::Send(Message::AskKey(grant)));
        }
        Key::Pending
    }

    fn keys(&self) -> MutexGuard<'_, AskedKeys> {
        self.keys.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn learn_key(&self, grant: u64, key: Option<u32>) {
        let mut keys = self.keys();
        if keys.answers.len() == MAX_KEYS {
            keys.answers.clear();
        }
        keys.unanswered.retain(|&asked| asked != grant);
        keys.answers.insert(grant, key);
    }
}

/// What is known about a connection when it has been established.
pub(super) struct Established {
    pub rail: usize,
    pub id: u64,
    pub connection: Connection,
    /// The addresses to tell the peer of.
    pub addresses: Vec<SocketAddr>,
    /// How long the peer has to say that it is ready.
    pub ready_timeout: Duration,
}

/// Makes a connection its rail's, and serves it until it ends.
pub(super) async fn serve(shared: &Shared, established: Established) {
    let Established { rail, id, connection, addresses, ready_timeout } = established;
    let (tasks, mut queued) = mpsc::channel(MAX_QUEUED);
    let (remote_domain, keys) = Default::default();
    let this = Arc::new(RailConnection { rail, id, connection, remote_domain, keys, tasks });
    let Some(serving) = Serving::start(shared, &this) else { return };
    let domain = this.connection.domain();
    let is_home = shared.home.get_or_init(|| domain.clone()) == domain;
    // This is sent before anything is received, so the rail cannot come up and be used before it.
    let ready = Message::Ready { domain: domain.uid(), is_home, addresses };
    serving.run(Task::Send(ready)).await.unwrap_or_else(|cause| shared.fail(&this, cause));

    let (stop, mut stopped) = futures::channel::oneshot::channel::<()>();
    let receiving = async {
        shared.fail(&this, serving.receive_all(ready_timeout).await);
        drop(stop);
    };
    let sending = async {
        while let Either::Right((Some(task), _)) = select(&mut stopped, pin!(queued.recv())).await {
            if let Err(cause) = serving.run(task).await {
                shared.fail(&this, cause);
            }
        }
    };
    join(receiving, sending).await;
}

/// Takes the rail down when the task ends, even by the runtime's shutdown.
struct Serving<'a> {
    shared: &'a Shared,
    this: &'a Arc<RailConnection>,
}

impl<'a> Serving<'a> {
    /// Returns `None` if the peer has ended.
    fn start(shared: &'a Shared, this: &'a Arc<RailConnection>) -> Option<Self> {
        loop {
            let mut state = shared.state();
            if state.end.is_some() {
                return None;
            }
            let rail = state.rail(this.rail);
            let Some(old) = rail.connection.clone() else {
                rail.status = RailStatus {
                    device: Some(this.connection.device().clone()),
                    local_addr: Some(this.connection.local_addr()),
                    peer_addr: Some(this.connection.peer_addr()),
                    ..rail.status.clone()
                };
                rail.connection = Some(this.clone());
                state.receivers += 1;
                return Some(Self { shared, this });
            };
            drop(state);
            shared.fail(&old, Error::new(ErrorKind::Disconnected, "the peer reconnected the rail"));
        }
    }

    /// Delivers everything that arrives, and returns why nothing more will.
    async fn receive_all(&self, ready_timeout: Duration) -> Error {
        let connection = &self.this.connection;
        let mut received =
            timeout(ready_timeout, connection.recv_completion()).await.unwrap_or_else(|| {
                Err(Error::new(
                    ErrorKind::TimedOut,
                    "the peer accepted the rail, and then said nothing",
                ))
            });
        loop {
            match received {
                Ok(Some(completion)) => {
                    self.deliver(completion).unwrap_or_else(|cause| self.shared.end(cause));
                }
                Ok(None) => return Error::new(ErrorKind::Disconnected, "the peer ended the rail"),
                Err(cause) => return cause,
            }
            received = connection.recv_completion().await;
        }
    }

    fn deliver(&self, completion: Completion) -> Result<()> {
        let Self { shared, this } = *self;
        let violation = |what| Error::new(ErrorKind::Protocol, format!("the peer sent {what}"));
        if NoticeFilter::is_notice(&completion) {
            return shared.notices.add_notice(&completion);
        }
        let message = completion.into_buffer().and_then(|bytes| Message::parse(&bytes));
        match message.ok_or_else(|| violation("a message that is not a rail's"))? {
            Message::Ready { domain, is_home, addresses } => {
                this.remote_domain
                    .set((domain, is_home))
                    .map_err(|_| violation("two greetings"))?;
                self.bring_up(addresses);
            }
            _ if this.remote_domain.get().is_none() => return Err(violation("no greeting")),
            Message::Data { sequence, bytes } => {
                if !shared.state().receive_window.insert(sequence, bytes) {
                    return Err(violation("more messages than there is room for"));
                }
                contain_panic(|| shared.messages_changed.notify_waiters());
                return Ok(());
            }
            Message::Taken(count) => {
                let mut state = shared.state();
                state.taken_by_peer = state.taken_by_peer.max(count);
            }
            Message::End(id) => {
                let rails = shared.state().rails.iter().find_map(|rail| {
                    rail.connection.clone().filter(|connection| connection.id == id)
                });
                if let Some(ended) = rails {
                    shared
                        .fail(&ended, Error::new(ErrorKind::PeerLost, "the peer gave the rail up"));
                }
                shared.state().unfenced.remove(&id);
                this.queue(Task::Send(Message::Ended(id)));
            }
            Message::Ended(id) => _ = shared.state().unfenced.remove(&id),
            Message::AskKey(grant) => this.queue(Task::AnswerKey(grant)),
            Message::Key { grant, key } => this.learn_key(grant, key),
            Message::Goodbye => shared.state().has_heard_goodbye = true,
        }
        shared.notify();
        Ok(())
    }

    fn bring_up(&self, addresses: Vec<SocketAddr>) {
        let Self { shared, this } = *self;
        let data_path = Some(this.connection.data_path());
        let mut state = shared.state();
        let Some(rail) = state.rail_of(this) else { return };
        (rail.status.is_up, rail.status.data_path) = (true, data_path);
        (state.advertised, state.has_been_up) = (addresses, true);
        // What was broadcast before may have gone only to rails that have failed.
        let missed = state.unfenced.iter().map(|&id| Message::End(id));
        let taken =
            Some(state.receive_window.taken()).filter(|&count| count > 0).map(Message::Taken);
        let missed = Vec::from_iter(missed.chain(taken));
        drop(state);
        missed.into_iter().for_each(|message| this.queue(Task::Send(message)));
        log::debug!(rail = this.rail, peer = %this.connection.peer_addr(), "rail up");
        contain_panic(|| _ = shared.events.send(RailEvent::Up(this.rail)));
    }

    async fn run(&self, task: Task) -> Result<()> {
        let Self { shared, this } = *self;
        let message = match task {
            Task::Send(message) => message,
            Task::AnswerKey(grant) => {
                Message::Key { grant, key: super::grant::key_for(shared, grant, this).await }
            }
            // An empty WRITE needs no key, and nothing of the peer's program.
            Task::Probe => {
                let probe = Request::write(Buffers::default(), RemoteRegion::new(0, 0, 0));
                let probing = async { Ok(this.pair().execute(probe).await?) };
                return shared.watch(this, probing).await.map(drop);
            }
        };
        shared.watch(this, this.connection.send_slice(&message.to_bytes())).await
    }
}

impl Drop for Serving<'_> {
    fn drop(&mut self) {
        self.shared.fail(self.this, shutdown_error());
        self.shared.remove_receiver();
    }
}
