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

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use super::packet::Flow;
use super::send_batch::SendBatch;
use super::stats::Counter;
use super::tables::shrink_if_sparse;
use crate::address::Guid;
use crate::wire::cm::{Body, Message, Offer, RejectReason, Rejected, Request};
use crate::wire::mad::GSI_Q_KEY;
use crate::wire::roce::{GSI, Header, Operation, ROCE_PORT};

/// The upper half of every embedded device's GUID; locally administered. It tells a listener to
/// answer the port that a request came from, where a standard peer is answered on 4791.
pub(crate) const EMBEDDED_GUID_PREFIX: u32 = 0x0252_4153;

const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(1);
/// A request is reported as unanswered once it has been sent this many times.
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

struct Session {
    flow: Flow,
    state: State,
    transaction: u64,
    remote_id: u32,
    /// The numbers of the two queue pairs.
    local_number: u32,
    remote_number: u32,
    guid: Guid,
    /// This message is sent again when the timer expires, or when the peer repeats its own.
    last_sent: Option<Message>,
    tries: u32,
    timer: Option<Instant>,
    /// The peer has said that it has the request, and will answer later (MRA).
    has_receipt: bool,
    /// The owner has no more use for the session.
    is_released: bool,
}

struct Service {
    backlog: usize,
    waiting: VecDeque<(u32, Request)>,
}

#[derive(Default)]
pub(crate) struct ConnectionManager {
    sessions: HashMap<u32, Session>,
    /// The passive sessions by their peer's address and id, to recognise repeated requests.
    by_peer: HashMap<(IpAddr, u32), u32>,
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
    /// Returns false if something listens on the service already.
    pub fn listen(&mut self, service: SocketAddr, backlog: usize) -> bool {
        let vacant = !self.services.contains_key(&service);
        self.services.entry(service).or_insert(Service { backlog, waiting: VecDeque::new() });
        vacant
    }

    pub fn unlisten(&mut self, service: SocketAddr, now: Instant) {
        for (id, _) in
            self.services.remove(&service).into_iter().flat_map(|service| service.waiting)
        {
            self.reject(id, RejectReason::NO_SUCH_SERVICE, &[]);
            self.release(id, now);
        }
    }

    /// Takes the oldest waiting request. The caller then owns its session, and must
    /// [release](Self::release) it in the end.
    pub fn next_request(
        &mut self,
        service: SocketAddr,
        now: Instant,
    ) -> Option<(u32, Flow, Request)> {
        loop {
            let waiting = &mut self.services.get_mut(&service)?.waiting;
            let (id, request) = waiting.pop_front()?;
            waiting.shrink_to(2 * waiting.len().next_power_of_two());
            match self.sessions.get(&id) {
                Some(session) if session.state == State::RequestReceived => {
                    return Some((id, session.flow, request));
                }
                _ => self.release(id, now),
            }
        }
    }

    /// Sends a request, and returns its session's id. The caller owns the session, and must
    /// [release](Self::release) it in the end.
    pub fn connect(&mut self, flow: Flow, request: Request, now: Instant) -> u32 {
        let id = self.open(flow, State::RequestSent);
        self.update(id, |session| {
            (session.local_number, session.guid) = (request.offer.number, request.offer.guid);
        });
        self.send(id, State::RequestSent, Body::Request(request), Some(now));
        id
    }

    /// Returns false if the peer has given up meanwhile.
    pub fn accept(&mut self, id: u32, offer: Offer, now: Instant) -> bool {
        let wanted = self.state(id) == Some(State::RequestReceived);
        if wanted {
            self.update(id, |session| {
                (session.local_number, session.guid) = (offer.number, offer.guid)
            });
            self.send(id, State::ReplySent, Body::Reply(offer), Some(now));
        }
        wanted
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
                let transaction = self.random();
                self.update(id, |session| session.transaction = transaction);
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
        let passive = self.by_peer.get(&(flow.remote.ip(), sender_id)).copied();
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

    fn receive_without_session(&mut self, arrival: &Flow, message: Message) -> Result<(), Counter> {
        let Message { transaction, sender_id, receiver_id, body } = message;
        let mut flow = *arrival;
        let embedded = match &body {
            Body::Request(request) => request.offer.guid.get() >> 32 == EMBEDDED_GUID_PREFIX.into(),
            _ => flow.local.port() != ROCE_PORT,
        };
        if !embedded {
            flow.remote.set_port(ROCE_PORT);
        }
        // As in Linux, the handshake's answers travel in the class that the request names.
        if let Body::Request(request) = &body {
            flow.traffic_class = request.traffic_class;
        }
        let reject =
            |rejected, reason| Body::Reject { rejected, reason, info: 0, private_data: Vec::new() };
        let body = match body {
            Body::Request(request) => match self.admit(flow, transaction, sender_id, request) {
                Ok(admitted) => return admitted.then_some(()).ok_or(Counter::Shed),
                Err(reason) => reject(Rejected::Request, reason),
            },
            Body::Reply(_) => reject(Rejected::Reply, RejectReason::STALE),
            Body::Disconnect { .. } => Body::Disconnected,
            _ => return Ok(()),
        };
        let answer = Message { transaction, sender_id: receiver_id, receiver_id: sender_id, body };
        self.outgoing.push_back((flow, answer));
        Ok(())
    }

    /// Returns false if the backlog is full. As with TCP, nothing is sent, and the peer tries again.
    fn admit(
        &mut self,
        flow: Flow,
        transaction: u64,
        remote_id: u32,
        request: Request,
    ) -> Result<bool, RejectReason> {
        let port = request.destination.port();
        let service = [flow.local.ip(), Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()]
            .into_iter()
            .filter(|ip| ip.is_ipv6() || flow.local.is_ipv4())
            .map(|ip| SocketAddr::new(ip, port))
            .find(|service| self.services.contains_key(service))
            .ok_or(RejectReason::NO_SUCH_SERVICE)?;
        if !request.reliable_connected {
            return Err(RejectReason::INVALID_TRANSPORT);
        }
        if self.services.get(&service).is_some_and(|own| own.waiting.len() >= own.backlog) {
            return Ok(false);
        }
        let id = self.open(flow, State::RequestReceived);
        self.update(id, |session| {
            (session.transaction, session.remote_id) = (transaction, remote_id);
            session.remote_number = request.offer.number;
        });
        self.by_peer.insert((flow.remote.ip(), remote_id), id);
        self.services.entry(service).and_modify(|service| service.waiting.push_back((id, request)));
        self.events.push(ManagerEvent::Requested(service));
        Ok(true)
    }

    pub(super) fn undeliverable(&mut self, remote: SocketAddr, code: i32) {
        let waiting = self.timers.iter().map(|&(_, id)| id);
        let towards =
            |id: &u32| self.sessions.get(id).is_some_and(|session| session.flow.remote == remote);
        for id in waiting.filter(towards).collect::<Vec<_>>() {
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
            let header =
                Header { destination: GSI, psn: self.counter, ack_request: false, operation };
            let mad = message.emit();
            batch.push_with(&flow, &header, mad.len(), |bytes| bytes.extend_from_slice(&mad));
        }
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
            (State::RequestSent, UNANSWERED_TRIES) if !session.has_receipt => {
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
        let Some(session) = self.sessions.get_mut(&id) else { return };
        let (transaction, receiver_id) = (session.transaction, session.remote_id);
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
        }
        self.timers.extend(timer.map(|timer| (timer, id)));
    }

    #[cfg(any(test, fuzzing))]
    pub fn is_empty(&self) -> bool {
        self.sessions.is_empty() && self.by_peer.is_empty() && self.released == 0
    }

    /// Removes a session that has been released.
    fn remove(&mut self, id: u32) {
        self.set_timer(id, None);
        let Some(session) = self.sessions.remove(&id) else { return };
        self.released -= 1;
        let key = (session.flow.remote.ip(), session.remote_id);
        if self.by_peer.get(&key) == Some(&id) {
            self.by_peer.remove(&key);
        }
        shrink_if_sparse(&mut self.sessions);
        shrink_if_sparse(&mut self.by_peer);
    }
}
