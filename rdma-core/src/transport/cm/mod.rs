//! The connection manager's protocol (IBTA volume 1, 12.9). Its handshakes agree on the numbers of
//! queue pairs, and leave it to the caller to connect or fail those.
//!
//! ```text
//! active:   RequestSent --REP--> ReplyReceived --confirm--.
//!                                                          Established --> DisconnectSent --> Closed
//! passive:  RequestReceived --accept--> ReplySent --RTU---'
//! ```
//!
//! A rejection, a timeout or the peer's disconnect leads straight to `Closed`.

mod reset;
mod service;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use self::reset::Resets;
use self::service::Service;
use super::packet::{Flow, Packet};
use super::send_batch::SendBatch;
use super::stats::Counter;
use super::tables::shrink_if_sparse;
use crate::address::Guid;
use crate::wire::cm::{Body, Message, Offer, RejectReason, Rejected, Request};
use crate::wire::mad::GSI_Q_KEY;
use crate::wire::roce::{GSI, Header, Operation};

const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(1);
/// A request that has been sent this many times is reported as unanswered, at each further try.
const UNANSWERED_TRIES: u32 = 3;
/// This many tries take about a minute.
const HANDSHAKE_TRIES: u32 = 64;
const DISCONNECT_TRIES: u32 = 7;
/// A session that its owner has released stays this long after closing, to answer a peer that
/// repeats itself. At most `MAX_RELEASED` stay at once.
const TIME_WAIT: Duration = Duration::from_secs(4);
const MAX_RELEASED: usize = 4096;
/// While this many messages wait to be sent, arriving ones are dropped: each could add another.
const MAX_OUTGOING: usize = 1024;

/// An event for the owner of a listening service, or of the session with this id.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum ManagerEvent {
    Requested(SocketAddr),
    Session(u32, SessionEvent),
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum SessionEvent {
    /// The peer accepts. Bring the queue pair up, then [confirm](ConnectionManager::confirm).
    Replied(Offer),
    Established,
    Rejected(RejectReason, Vec<u8>),
    /// The network cannot reach the peer, and gave this error number.
    Undeliverable(i32),
    /// The peer has not answered so far. The request is still being repeated.
    Unanswered,
    TimedOut,
    Disconnected,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    RequestSent,
    ReplyReceived,
    RequestReceived,
    ReplySent,
    Established,
    DisconnectSent,
    Closed,
}

/// Tells a request from all others. Its id alone does not, because each UDP port on the peer's host
/// draws its own ids, and among 10,000 of them two are equal about once in a hundred times.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct RequestKey {
    host: IpAddr,
    id: u32,
    transaction: u64,
}

struct Session {
    flow: Flow,
    state: State,
    /// The handshake's transaction. A disconnect is another.
    transaction: u64,
    remote_id: u32,
    /// The numbers of the two queue pairs.
    local_number: u32,
    remote_number: u32,
    guid: Guid,
    /// The address that a passive session's peer gave as its own.
    source: Option<SocketAddr>,
    /// This message is sent again when the timer expires, or when the peer repeats its own.
    last_sent: Option<Message>,
    tries: u32,
    timer: Option<Instant>,
    /// The peer has said that it has the request, and will answer later (MRA).
    has_receipt: bool,
    /// The owner has no more use for the session.
    is_released: bool,
}

#[derive(Default)]
pub(crate) struct ConnectionManager {
    sessions: HashMap<u32, Session>,
    /// The ids of the passive sessions by their requests, to recognise those that are repeated.
    by_peer: HashMap<RequestKey, u32>,
    /// The ids of the passive sessions that still have an owner, by their `source`.
    by_source: BTreeSet<(SocketAddr, u32)>,
    /// The ids of the sessions by their own queue pair's number.
    by_number: BTreeSet<(u32, u32)>,
    /// The ids of the sessions that are repeating a message, by where it goes.
    repeating: BTreeSet<(SocketAddr, u32)>,
    resets: Resets,
    services: HashMap<SocketAddr, Service>,
    timers: BTreeSet<(Instant, u32)>,
    outgoing: VecDeque<(Flow, Message)>,
    pub events: Vec<ManagerEvent>,
    /// How many of the sessions have been released.
    released: usize,
    /// With `counter`, this gives ids that a stranger cannot guess.
    secret: RandomState,
    counter: u32,
}

impl ConnectionManager {
    /// Sends a request, and returns its session's id. The caller owns the session, and must
    /// [release](Self::release) it in the end.
    pub fn connect(&mut self, flow: Flow, request: Request, now: Instant) -> u32 {
        let id = self.open(flow, State::RequestSent);
        self.note_offer(id, &request.offer);
        self.send(id, State::RequestSent, Body::Request(request), Some(now));
        id
    }

    /// Returns false if the peer has given up meanwhile.
    pub fn accept(&mut self, id: u32, offer: Offer, now: Instant) -> bool {
        let wanted = self.state(id) == Some(State::RequestReceived);
        if wanted {
            self.note_offer(id, &offer);
            self.send(id, State::ReplySent, Body::Reply(offer), Some(now));
        }
        wanted
    }

    fn note_offer(&mut self, id: u32, own: &Offer) {
        self.update(id, |session| (session.local_number, session.guid) = (own.number, own.guid));
        self.by_number.insert((own.number, id));
    }

    pub fn confirm(&mut self, id: u32) {
        if self.state(id) == Some(State::ReplyReceived) {
            self.send(id, State::Established, Body::Ready, None);
        }
    }

    /// Ends a handshake that has not finished.
    pub fn reject(&mut self, id: u32, reason: RejectReason, private_data: &[u8]) {
        let Some(session) = self.sessions.get(&id) else { return };
        let (rejected, reason) = match session.state {
            State::RequestReceived => (Rejected::Request, reason),
            State::ReplyReceived => (Rejected::Reply, reason),
            State::RequestSent | State::ReplySent => (Rejected::Nothing, RejectReason::TIMEOUT),
            _ => return,
        };
        let info = if reason == RejectReason::TIMEOUT { session.guid.get() } else { 0 };
        let body = Body::Reject { rejected, reason, info, private_data: private_data.to_vec() };
        self.send(id, State::Closed, body, None);
    }

    /// Ends the session in whatever way its state calls for.
    pub fn disconnect(&mut self, id: u32, now: Instant) {
        match self.sessions.get(&id) {
            Some(&Session { state: State::Established, remote_number: number, .. }) => {
                self.send(id, State::DisconnectSent, Body::Disconnect { number }, Some(now));
            }
            _ => self.reject(id, RejectReason::CONSUMER, &[]),
        }
    }

    /// Ends the session, which is removed once the peer can no longer need an answer.
    pub fn release(&mut self, id: u32, now: Instant) {
        self.disconnect(id, now);
        let Some(session) = self.sessions.get_mut(&id) else { return };
        session.is_released = true;
        session.source.map(|source| self.by_source.remove(&(source, id)));
        self.released += 1;
        if self.released > MAX_RELEASED {
            self.remove(id);
        } else if session.state == State::Closed {
            self.set_timer(id, Some(now + TIME_WAIT));
        }
    }

    /// Returns the local queue pair's number if the peer has ended its connection.
    pub(super) fn receive(
        &mut self,
        flow: &Flow,
        message: Message,
        now: Instant,
    ) -> Result<Option<u32>, Counter> {
        if self.outgoing.len() >= MAX_OUTGOING {
            return Err(Counter::Shed);
        }
        let Message { transaction, sender_id, receiver_id, body } = message;
        // A requester that gives up early does not know this end's id.
        let key = RequestKey { host: flow.remote.ip(), id: sender_id, transaction };
        let passive = self.by_peer.get(&key).copied();
        let id = if receiver_id == 0 { passive.unwrap_or(0) } else { receiver_id };
        let known = self.sessions.get_mut(&id).filter(|session| {
            let answered = session.state != State::RequestSent;
            session.flow.remote.ip() == flow.remote.ip()
                && (!answered || session.remote_id == sender_id)
        });
        let Some(session) = known else {
            let message = Message { transaction, sender_id, receiver_id, body };
            return self.receive_without_session(flow, message).map(|()| None);
        };
        let (flow, number) = (session.flow, session.local_number);
        let answer =
            |body| (flow, Message { transaction, sender_id: id, receiver_id: sender_id, body });
        match (body, session.state) {
            (Body::Request(_), State::RequestReceived) => {
                self.outgoing.push_back(answer(Body::Receipt))
            }
            (Body::Request(_), State::ReplySent | State::Closed)
            | (Body::Reply(_), State::Established | State::DisconnectSent | State::Closed) => {
                self.outgoing.extend(session.last_sent.clone().map(|message| (flow, message)));
            }
            (Body::Receipt, State::RequestSent) => session.has_receipt = true,
            (Body::Reply(offer), State::RequestSent) => {
                (session.remote_id, session.remote_number) = (sender_id, offer.number);
                self.enter(id, State::ReplyReceived, SessionEvent::Replied(offer), now);
            }
            (Body::Ready, State::ReplySent) => {
                self.enter(id, State::Established, SessionEvent::Established, now);
            }
            (Body::Reject { .. }, State::Closed) => {}
            (Body::Reject { .. }, State::Established | State::DisconnectSent) => {
                self.enter(id, State::Closed, SessionEvent::Disconnected, now);
                return Ok(Some(number));
            }
            (Body::Reject { reason, private_data, .. }, _) => {
                self.enter(id, State::Closed, SessionEvent::Rejected(reason, private_data), now);
            }
            (Body::Disconnect { number: named }, state) if named == number => {
                self.outgoing.push_back(answer(Body::Disconnected));
                // The peer's RTU was lost. The owner must still get the connection, since messages
                // may have arrived on it.
                if state == State::ReplySent {
                    self.enter(id, State::Established, SessionEvent::Established, now);
                }
                if state != State::Closed {
                    self.enter(id, State::Closed, SessionEvent::Disconnected, now);
                    return Ok(Some(number));
                }
            }
            (Body::Disconnected, State::DisconnectSent) => {
                self.enter(id, State::Closed, SessionEvent::Disconnected, now);
            }
            _ => {}
        }
        Ok(None)
    }

    /// Answers a request for a queue pair that does not exist. While its session does, the peer is
    /// left to learn from the handshake that the connection is new, or was closed on purpose.
    pub(super) fn reset(&mut self, packet: &Packet<'_>, now: Instant) {
        let number = packet.header.destination;
        if self.by_number.range((number, 0)..=(number, u32::MAX)).next().is_none() {
            self.resets.answer(packet, now);
        }
    }

    /// The flows of the sessions, from which packets may still come.
    pub fn flows(&self) -> impl Iterator<Item = Flow> {
        self.sessions.values().map(|session| session.flow)
    }

    pub(super) fn undeliverable(&mut self, remote: SocketAddr, code: i32) {
        let towards = self.repeating.range((remote, 0)..=(remote, u32::MAX));
        for id in towards.map(|&(_, id)| id).collect::<Vec<_>>() {
            match self.state(id) {
                Some(State::DisconnectSent) => self.give_up(id, SessionEvent::Disconnected),
                Some(State::RequestSent | State::ReplySent) => {
                    self.give_up(id, SessionEvent::Undeliverable(code))
                }
                _ => {}
            }
        }
    }

    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.timers.first().map(|&(deadline, _)| deadline)
    }

    #[inline]
    pub(super) fn transmit(&mut self, batch: &mut SendBatch, now: Instant) {
        while let Some(&(_, id)) = self.timers.first().filter(|(deadline, _)| *deadline <= now) {
            self.expire(id, now);
        }
        while let Some((flow, message)) = self.outgoing.pop_front_if(|_| !batch.is_full()) {
            let operation = Operation::Datagram { q_key: GSI_Q_KEY, source: GSI, immediate: None };
            self.counter = self.counter.wrapping_add(1);
            let header = Header::new(GSI, self.counter, operation);
            let mad = message.emit();
            batch.push_with(&flow, &header, mad.len(), |bytes| bytes.extend_from_slice(&mad));
        }
        self.resets.transmit(batch);
        if self.outgoing.is_empty() && self.outgoing.capacity() > 4 {
            self.outgoing.shrink_to(4);
        }
    }

    fn expire(&mut self, id: u32, now: Instant) {
        self.set_timer(id, None);
        let Some(session) = self.sessions.get_mut(&id) else { return };
        match (session.state, session.tries) {
            (State::Closed, _) => return self.remove(id),
            (State::DisconnectSent, DISCONNECT_TRIES..) => {
                return self.give_up(id, SessionEvent::Disconnected);
            }
            (_, HANDSHAKE_TRIES..) => return self.give_up(id, SessionEvent::TimedOut),
            (State::RequestSent, UNANSWERED_TRIES..) if !session.has_receipt => {
                self.events.push(ManagerEvent::Session(id, SessionEvent::Unanswered));
            }
            _ => {}
        }
        self.outgoing.extend(session.last_sent.clone().map(|message| (session.flow, message)));
        let wait = (FIRST_RETRY * (1 << session.tries.min(8))).min(LONGEST_RETRY);
        session.tries += 1;
        self.set_timer(id, Some(now + wait));
    }

    fn random(&mut self) -> u64 {
        self.counter = self.counter.wrapping_add(1);
        self.secret.hash_one(self.counter)
    }

    fn open(&mut self, flow: Flow, state: State) -> u32 {
        let (id, transaction) = loop {
            let (id, transaction) = (self.random() as u32, self.random());
            if id != 0 && !self.sessions.contains_key(&id) {
                break (id, transaction);
            }
        };
        let session = Session {
            flow,
            state,
            transaction,
            remote_id: 0,
            local_number: 0,
            remote_number: 0,
            guid: Guid::new(0),
            source: None,
            last_sent: None,
            tries: 0,
            timer: None,
            has_receipt: false,
            is_released: false,
        };
        self.sessions.insert(id, session);
        id
    }

    fn state(&self, id: u32) -> Option<State> {
        self.sessions.get(&id).map(|session| session.state)
    }

    fn update(&mut self, id: u32, change: impl FnOnce(&mut Session)) {
        self.sessions.get_mut(&id).map(change);
    }

    /// Sends `body` and enters `state`. With `repeat_from`, it is repeated until answered.
    fn send(&mut self, id: u32, state: State, body: Body, repeat_from: Option<Instant>) {
        let own = (state == State::DisconnectSent).then(|| self.random());
        let Some(session) = self.sessions.get_mut(&id) else { return };
        let (transaction, receiver_id) = (own.unwrap_or(session.transaction), session.remote_id);
        let message = Message { transaction, sender_id: id, receiver_id, body };
        self.outgoing.push_back((session.flow, message.clone()));
        (session.state, session.last_sent, session.tries) = (state, Some(message), 1);
        self.set_timer(id, repeat_from.map(|now| now + FIRST_RETRY));
    }

    /// Enters `state` because of what the peer said.
    fn enter(&mut self, id: u32, state: State, event: SessionEvent, now: Instant) {
        let Some(session) = self.sessions.get_mut(&id) else { return };
        (session.state, session.last_sent) = (state, None);
        let time_wait = session.is_released.then(|| now + TIME_WAIT);
        self.events.push(ManagerEvent::Session(id, event));
        self.set_timer(id, time_wait);
    }

    fn give_up(&mut self, id: u32, event: SessionEvent) {
        self.events.push(ManagerEvent::Session(id, event));
        self.set_timer(id, None);
        self.update(id, |session| (session.state, session.last_sent) = (State::Closed, None));
        if self.sessions.get(&id).is_some_and(|session| session.is_released) {
            self.remove(id);
        }
    }

    fn set_timer(&mut self, id: u32, timer: Option<Instant>) {
        let Some(session) = self.sessions.get_mut(&id) else { return };
        if let Some(old) = std::mem::replace(&mut session.timer, timer) {
            self.timers.remove(&(old, id));
            self.repeating.remove(&(session.flow.remote, id));
        }
        if timer.is_some() && session.state != State::Closed {
            self.repeating.insert((session.flow.remote, id));
        }
        self.timers.extend(timer.map(|timer| (timer, id)));
    }

    #[cfg(any(test, fuzzing))]
    pub fn is_empty(&self) -> bool {
        let indexed =
            [self.by_peer.len(), self.by_source.len(), self.by_number.len(), self.repeating.len()];
        self.sessions.is_empty() && indexed == [0; 4] && self.released == 0
    }

    /// Removes a session that has been released.
    fn remove(&mut self, id: u32) {
        self.set_timer(id, None);
        let Some(session) = self.sessions.remove(&id) else { return };
        self.released -= 1;
        self.by_number.remove(&(session.local_number, id));
        let Session { flow, remote_id, transaction, .. } = session;
        let key = RequestKey { host: flow.remote.ip(), id: remote_id, transaction };
        if self.by_peer.get(&key) == Some(&id) {
            self.by_peer.remove(&key);
        }
        shrink_if_sparse(&mut self.sessions);
        shrink_if_sparse(&mut self.by_peer);
    }
}
