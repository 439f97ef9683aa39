//! Makes and ends a rendezvous's links, and serves them while the application is busy or asleep.
//!
//! The standby thread runs this. So does a thread that connects a queue pair, to catch up with what
//! the peer has already asked or answered.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use super::link_output::{LinkKey, LinkOutput, Notice};
use super::mapping::{self, MappedRing};
use super::shm_link::{Channel, JoinRequest, ShmLink};
use super::socket::{self, LinkSocket};
use super::upkeep::{TICK, Upkeep, Verdict};
use crate::log;
use crate::provider::soft::link::PollMode;
use crate::provider::soft::link::unix::UnixSocket;
use crate::sync::lock;
use crate::transport::shm::{Handshake, PairSettings};
use crate::transport::shrink_if_sparse;
use crate::wire::shm::RendezvousId;
use crate::work::Reason;

/// With no more links than this, the application polls the idle ones too. A record on such a link
/// then wakes it directly, and not through the standby thread.
const MAX_ALWAYS_POLLED: usize = 8;
/// One turn takes at most this many events, and accepts at most this many sockets.
const BATCH: usize = 64;
const LISTENER: LinkKey = 0;

/// A queue pair that has offered shared memory to its peer.
pub(crate) trait Member: Send + Sync {
    fn on_request(&self, request: JoinRequest);
    /// The peer has answered the request for the channel with this [name](Channel::is_named).
    fn on_answer(&self, name: (u64, u32), is_accepted: bool);
    fn on_deadline(&self);
    /// The link has ended under the queue pair's open channel, which has failed.
    fn on_lost(&self, reason: Reason);
}

/// What the application's threads use without waiting for the standby thread.
pub(super) struct Polling {
    pub links: Mutex<Vec<Arc<ShmLink>>>,
    /// An epoll descriptor over the sockets of those links.
    pub wake_ups: OwnedFd,
    /// The application sets this when it polls, and the standby thread clears it.
    pub was_polled: AtomicBool,
    pub members: Mutex<HashMap<u32, Weak<dyn Member>>>,
    /// Some member has allowed a peer of another user.
    pub admits_other_users: AtomicBool,
    pub is_listening: AtomicBool,
}

struct Entry {
    link: Arc<ShmLink>,
    /// Whom this end has connected to, if it is the one that made the link.
    peer: Option<RendezvousId>,
    is_listed: bool,
    released_at: u64,
}

pub(crate) struct Standby {
    link_output: Arc<LinkOutput>,
    polling: Arc<Polling>,
    /// An epoll descriptor over the listener and every socket.
    events: Arc<OwnedFd>,
    listener: Option<UnixSocket>,
    /// The sockets whose hello has yet to come.
    accepted: HashMap<LinkKey, LinkSocket>,
    links: HashMap<LinkKey, Entry>,
    /// Only a link that this end has made is known to lead to the owner of an id.
    by_peer: HashMap<RendezvousId, LinkKey>,
    active: HashMap<LinkKey, Upkeep>,
    deadlines: BinaryHeap<Reverse<(Instant, u32)>>,
    last_key: LinkKey,
    /// These two are empty between turns, and are kept so that a turn allocates nothing.
    due: Vec<LinkKey>,
    notices: Vec<Notice>,
    /// When `was_polled` was last cleared, and what it had been.
    sample: (Instant, bool),
}

impl Standby {
    pub(super) fn new(
        id: RendezvousId,
        link_output: Arc<LinkOutput>,
        polling: Arc<Polling>,
        events: Arc<OwnedFd>,
    ) -> io::Result<Self> {
        let listener = socket::listen(id)?;
        epoll::add(&events, &listener, EventData::new_u64(LISTENER), EventFlags::IN)?;
        let (accepted, links, by_peer, active, deadlines) = Default::default();
        Ok(Self {
            link_output,
            polling,
            events,
            listener: Some(listener),
            accepted,
            links,
            by_peer,
            active,
            deadlines,
            last_key: LISTENER,
            due: Vec::with_capacity(MAX_ALWAYS_POLLED),
            notices: Vec::with_capacity(MAX_ALWAYS_POLLED),
            sample: (Instant::now(), false),
        })
    }

    /// Does all that is due, and returns when the next turn is.
    pub(super) fn turn(&mut self, has_events: bool, now: Instant) -> Option<Instant> {
        if now >= self.sample.0 + TICK {
            self.sample = (now, self.polling.was_polled.swap(false, Relaxed));
        }
        if has_events {
            self.take_events(now);
        }
        self.take_notices(now);
        let due = self.active.iter().filter(|(_, upkeep)| upkeep.next_check() <= now);
        self.due.extend(due.map(|(&key, _)| key));
        while let Some(key) = self.due.pop() {
            self.check(key, now);
        }
        while let Some(&Reverse((_, number))) = self.deadlines.peek().filter(|it| it.0.0 <= now) {
            self.deadlines.pop();
            self.member(number).inspect(|member| member.on_deadline());
        }
        let deadline = self.deadlines.peek().map(|Reverse((deadline, _))| *deadline);
        self.active.values().map(Upkeep::next_check).chain(deadline).min()
    }

    /// Passes on every request and answer that peers have written so far.
    pub(super) fn catch_up(&mut self, now: Instant) {
        // A round has room for the events of this many sockets, and one that peers keep busy comes
        // round again, so this many rounds see each.
        let mut rounds = 0..=(self.links.len() + self.accepted.len()) / BATCH;
        while self.take_events(now) && rounds.next().is_some() {}
        let links = lock(&self.polling.links).clone();
        links.iter().for_each(|link| _ = link.poll(PollMode::BeforeSleep));
        self.take_notices(now);
        self.link_output.event.signal();
    }

    /// Asks for a channel to the queue pair at `peer`, over a link that is made if need be.
    pub fn join(
        &mut self,
        (peer, admits_other_users): (RendezvousId, bool),
        settings: PairSettings,
        proof: (u32, u32),
    ) -> io::Result<Channel> {
        let check_user = |socket: &LinkSocket| match socket.is_same_user() || admits_other_users {
            true => Ok(()),
            false => Err(io::Error::other("the peer is another user")),
        };
        let link = match self.by_peer.get(&peer).and_then(|key| self.links.get(key)) {
            Some(entry) => check_user(&entry.link.socket).map(|()| entry.link.clone())?,
            None => {
                let (socket, key) = (LinkSocket::connect(peer)?, self.next_key());
                let memory = check_user(&socket).and_then(|()| mapping::create())?;
                let [outgoing, incoming] = mapping::map(&memory)?;
                socket.send_hello(&memory)?;
                self.watch(&socket, key)?;
                self.by_peer.insert(peer, key);
                self.add_link(key, socket, [incoming, outgoing], Some(peer), Instant::now())
            }
        };
        link.join(settings, proof)
    }

    /// Returns whether there may be more.
    fn take_events(&mut self, now: Instant) -> bool {
        let mut space = [std::mem::MaybeUninit::uninit(); BATCH];
        let waited = epoll::wait(&self.events, &mut space, Some(&Timespec::default()));
        let Ok((events, unused)) = waited else { return false };
        for &mut epoll::Event { flags, data, .. } in events {
            let key = data.u64();
            if key == LISTENER {
                self.accept(now);
            } else if self.accepted.contains_key(&key) {
                self.greet(key, now);
            } else if flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR) {
                self.end_link(key);
            } else {
                self.serve(key, now);
            }
        }
        unused.is_empty()
    }

    fn accept(&mut self, now: Instant) {
        for _ in 0..BATCH {
            match self.listener.as_ref().map(UnixSocket::accept) {
                None | Some(Ok(None)) => return,
                Some(Ok(Some(socket))) => {
                    if let Err(error) = self.admit(socket, now) {
                        log::debug!(%error, "a link through shared memory is refused");
                    }
                }
                // Only closing the listener tells those who wait there to use UDP instead.
                Some(Err(error)) => {
                    log::debug!(%error, "cannot accept links through shared memory");
                    self.polling.is_listening.store(false, Relaxed);
                    self.listener.take().inspect(|it| _ = epoll::delete(&self.events, it));
                }
            }
        }
    }

    fn admit(&mut self, socket: UnixSocket, now: Instant) -> io::Result<()> {
        let (socket, key) = (LinkSocket::new(socket)?, self.next_key());
        if !socket.is_same_user() && !self.polling.admits_other_users.load(Relaxed) {
            return Err(io::Error::other("the peer is another user"));
        }
        self.watch(&socket, key)?;
        self.accepted.insert(key, socket);
        self.greet(key, now);
        Ok(())
    }

    fn greet(&mut self, key: LinkKey, now: Instant) {
        let Some(socket) = self.accepted.remove(&key) else { return };
        match socket.receive_hello().and_then(|memory| mapping::map(&memory)) {
            Ok(rings) => _ = self.add_link(key, socket, rings, None, now),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                _ = self.accepted.insert(key, socket)
            }
            Err(error) => {
                log::debug!(%error, "a link through shared memory is refused");
                let _ = epoll::delete(&self.events, &socket);
            }
        }
    }

    fn next_key(&mut self) -> LinkKey {
        self.last_key += 1;
        self.last_key
    }

    fn watch(&self, socket: &LinkSocket, key: LinkKey) -> io::Result<()> {
        Ok(epoll::add(
            &self.events,
            socket,
            EventData::new_u64(key),
            EventFlags::IN | EventFlags::RDHUP,
        )?)
    }

    fn add_link(
        &mut self,
        key: LinkKey,
        socket: LinkSocket,
        rings: [MappedRing; 2],
        peer: Option<RendezvousId>,
        now: Instant,
    ) -> Arc<ShmLink> {
        let link = ShmLink::new(key, socket, rings, &self.link_output);
        self.links
            .insert(key, Entry { link: link.clone(), peer, is_listed: false, released_at: 0 });
        if let Some(upkeep) = self.activate(key, now) {
            upkeep.serve(false, now);
        }
        link
    }

    /// Has the application poll the link, and this thread check on it.
    fn activate(&mut self, key: LinkKey, now: Instant) -> Option<&mut Upkeep> {
        let Entry { link, is_listed, .. } = self.links.get_mut(&key)?;
        if !std::mem::replace(is_listed, true) {
            // If this fails, the application is still woken, by this thread.
            let flags = EventFlags::IN | EventFlags::ET;
            let _ =
                epoll::add(&self.polling.wake_ups, &link.socket, EventData::new_u64(key), flags);
            lock(&self.polling.links).push(link.clone());
        }
        Some(self.active.entry(key).or_insert_with(|| Upkeep::new(link.clone(), now)))
    }

    fn unlist(&self, link: &ShmLink) {
        let _ = epoll::delete(&self.polling.wake_ups, &link.socket);
        lock(&self.polling.links).retain(|other| other.key != link.key);
    }

    fn was_polled(&self) -> bool {
        self.sample.1 || self.polling.was_polled.load(Relaxed)
    }

    fn serve(&mut self, key: LinkKey, now: Instant) {
        let (was_polled, events) = (self.was_polled(), self.events.clone());
        let Some(upkeep) = self.activate(key, now) else { return };
        if upkeep.is_polled != was_polled {
            set_interest(&events, &upkeep.link, was_polled);
        }
        upkeep.serve(was_polled, now);
    }

    fn check(&mut self, key: LinkKey, now: Instant) {
        let (was_polled, count) = (self.was_polled(), self.links.len());
        let (Some(upkeep), Some(entry)) = (self.active.get_mut(&key), self.links.get_mut(&key))
        else {
            return;
        };
        let had_been_polled = upkeep.is_polled;
        let verdict = upkeep.check(was_polled, &mut entry.released_at, now);
        if upkeep.is_polled != had_been_polled {
            set_interest(&self.events, &upkeep.link, upkeep.is_polled);
        }
        match verdict {
            Verdict::Active => {}
            // Only the end that adds channels can close a link without losing one.
            Verdict::Unused if entry.peer.is_some() => self.end_link(key),
            Verdict::Idle | Verdict::Unused => {
                entry.is_listed = count <= MAX_ALWAYS_POLLED;
                let upkeep = self.active.remove(&key).filter(|_| !entry.is_listed);
                upkeep.inspect(|upkeep| self.unlist(&upkeep.link));
            }
        }
    }

    fn end_link(&mut self, key: LinkKey) {
        let Some(Entry { link, peer, .. }) = self.links.remove(&key) else { return };
        let (lost, violation) = link.run(|state| {
            // What the peer wrote before it ended has arrived.
            link.receive(state);
            (state.engine.end(reason_for(state.violation.is_some())), state.violation)
        });
        link.socket.shut_down();
        let _ = epoll::delete(&self.events, link.socket.as_fd());
        self.unlist(&link);
        self.active.remove(&key);
        peer.map(|peer| self.by_peer.remove(&peer));
        shrink_if_sparse(&mut self.links);
        if let Some(violation) = violation {
            log::warn!(problem = violation.0, "a peer has corrupted its shared memory");
        }
        for member in lost.into_iter().filter_map(|number| self.member(number)) {
            member.on_lost(reason_for(violation.is_some()));
        }
    }

    fn take_notices(&mut self, now: Instant) {
        let mut notices = std::mem::take(&mut self.notices);
        notices.append(&mut lock(&self.link_output.notices));
        for notice in notices.drain(..) {
            match notice {
                Notice::Active(key) => {
                    _ = self.activate(key, now).map(|it| it.link.resume_starved())
                }
                Notice::Deadline(deadline, number) => {
                    self.deadlines.push(Reverse((deadline, number)))
                }
                Notice::Handshake(key, Handshake::Answered { channel, number, is_accepted }) => {
                    self.member(number)
                        .inspect(|member| member.on_answer((key, channel), is_accepted));
                }
                Notice::Handshake(
                    key,
                    Handshake::Requested { channel, number, first_psn, peer_number },
                ) => {
                    let Some(Entry { link, .. }) = self.links.get(&key) else { continue };
                    let request =
                        JoinRequest { link: link.clone(), id: channel, first_psn, peer_number };
                    // Once the name is free, a stranger may take it and learn what a peer would ask.
                    if let Some(member) = self.member(number).filter(|_| self.listener.is_some()) {
                        member.on_request(request);
                    }
                }
            }
        }
        notices.shrink_to(BATCH);
        self.notices = notices;
    }

    fn member(&self, number: u32) -> Option<Arc<dyn Member>> {
        lock(&self.polling.members).get(&number)?.upgrade()
    }
}

/// While the application polls a link, its wake-ups are not for this thread, but a hang-up still is.
fn set_interest(events: &OwnedFd, link: &ShmLink, is_polled: bool) {
    let flags = if is_polled { EventFlags::RDHUP } else { EventFlags::IN | EventFlags::RDHUP };
    let _ = epoll::modify(events, &link.socket, EventData::new_u64(link.key), flags);
}

fn reason_for(is_corrupt: bool) -> Reason {
    if is_corrupt { Reason::PeerCorrupt } else { Reason::PeerEnded }
}
