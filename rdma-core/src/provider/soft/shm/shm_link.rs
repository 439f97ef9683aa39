//! One end of a link: an engine, its lock, and the socket through which the peer is woken.

use std::io;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use super::link_output::{LinkKey, LinkOutput, Notice};
use super::mapping::MappedRing;
use super::socket::LinkSocket;
use crate::buffer::Span;
use crate::description::DeviceEvent;
use crate::provider::soft::link::{DEVICE_EVENTS, PollMode};
use crate::sync::lock;
use crate::transport::shm::{Engine, PairSettings, RingMemory, Violation};
use crate::transport::{Fault, SendRequest};
use crate::work::{Posted, Reason, WorkId};

/// Wake-ups are edge-triggered, so they need to be read only before they fill the socket.
const MAX_UNREAD_WAKE_UPS: u32 = 16;

/// Who sees to it that a link makes progress.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Attention {
    /// The application polls it, and the standby thread checks every tick that it still does. So
    /// what can wait for a moment is left to the next poll.
    Polled,
    /// The standby thread is woken by the peer, and by the link's timeouts.
    Watched,
    /// The standby thread is woken by the peer alone, and has to be told if the link is used.
    Idle,
}

pub(super) struct State {
    pub engine: Engine<MappedRing>,
    pub attention: Attention,
    /// The shortest peer timeout that any of the link's channels has had.
    pub peer_timeout: Duration,
    pub violation: Option<Violation>,
}

pub(crate) struct ShmLink {
    pub(super) key: LinkKey,
    pub(super) socket: LinkSocket,
    incoming: MappedRing,
    pub(super) outgoing: MappedRing,
    link_output: Arc<LinkOutput>,
    state: Mutex<State>,
    /// These three mirror the engine, so that a poll with nothing to do need not lock it.
    watched_offset: AtomicUsize,
    has_unsent: AtomicBool,
    is_starved: AtomicBool,
    unread_wake_ups: AtomicU32,
}

impl ShmLink {
    pub(super) fn new(
        key: LinkKey,
        socket: LinkSocket,
        [incoming, outgoing]: [MappedRing; 2],
        link_output: &Arc<LinkOutput>,
    ) -> Arc<Self> {
        let state = Mutex::new(State {
            engine: Engine::new(incoming.clone(), outgoing.clone()),
            attention: Attention::Watched,
            peer_timeout: Duration::MAX,
            violation: None,
        });
        let (watched_offset, has_unsent, is_starved, unread_wake_ups) = Default::default();
        Arc::new(Self {
            key,
            socket,
            incoming,
            outgoing,
            link_output: link_output.clone(),
            state,
            watched_offset,
            has_unsent,
            is_starved,
            unread_wake_ups,
        })
    }

    /// Runs `action` under the lock, and then delivers and sends all that there is.
    pub(super) fn run<R>(&self, action: impl FnOnce(&mut State) -> R) -> R {
        let mut state = lock(&self.state);
        let result = action(&mut state);
        self.finish(state, true);
        result
    }

    /// Runs `action`, which must leave nothing new to deliver or to send.
    pub(super) fn locked<R>(&self, action: impl FnOnce(&mut State) -> R) -> R {
        action(&mut lock(&self.state))
    }

    /// Returns whether anything was received or sent.
    #[inline]
    pub(super) fn poll(&self, mode: PollMode) -> bool {
        let has_work = || {
            self.has_unsent.load(Relaxed)
                || self.incoming.has_record(self.watched_offset.load(Relaxed))
        };
        let mut state = match mode {
            PollMode::BeforeSleep => lock(&self.state),
            PollMode::Busy if !has_work() => return false,
            PollMode::Busy => match self.state.try_lock() {
                Ok(state) => state,
                Err(_) => return false,
            },
        };
        let (before, had_unsent) = (state.engine.progress(), state.engine.has_unsent());
        self.receive(&mut state);
        self.finish(state, had_unsent) != before
    }

    #[inline]
    pub(super) fn receive(&self, state: &mut State) {
        if let Err(violation) = state.engine.receive() {
            self.on_violation(state, violation);
        }
        self.watched_offset.store(state.engine.watched_offset(), Relaxed);
    }

    /// The standby thread sees the hang-up, and ends the link.
    #[cold]
    pub(super) fn on_violation(&self, state: &mut State, violation: Violation) {
        state.engine.halt();
        if state.violation.is_none() {
            state.violation = Some(violation);
            self.socket.shut_down();
        }
    }

    /// Asks the peer for a wake-up. The caller polls once more before it sleeps.
    ///
    /// Wake-ups are discarded only here, just before asking for another. So a thread that sleeps on
    /// the socket loses nothing when another thread takes the wake-up that was meant for it.
    pub(super) fn arm(&self, must_discard: bool) {
        if must_discard || self.unread_wake_ups.load(Relaxed) >= MAX_UNREAD_WAKE_UPS {
            self.unread_wake_ups.store(0, Relaxed);
            self.socket.discard_wake_ups();
        }
        if self.incoming.arm() {
            self.unread_wake_ups.fetch_add(1, Relaxed);
        }
    }

    pub(super) fn resume_starved(&self) {
        if self.is_starved.load(Relaxed) {
            self.finish(lock(&self.state), false);
        }
    }

    /// Delivers what the engine has completed, sends what should not wait, unlocks, and wakes whoever
    /// needs it. Returns the engine's progress.
    #[inline]
    fn finish(&self, mut state: MutexGuard<'_, State>, must_transmit: bool) -> (u64, u64) {
        // A message's completion is in the ring before its acknowledgement can reach the peer.
        let mut has_completed = self.deliver(&mut state.engine);
        if state.engine.is_starved() || self.is_starved.load(Relaxed) {
            self.update_starved(&mut state.engine);
        }
        let may_wait = state.attention == Attention::Polled && !state.engine.is_urgent();
        if state.engine.has_unsent() && (must_transmit || !may_wait) {
            if let Err(violation) = state.engine.transmit() {
                self.on_violation(&mut state, violation);
            }
            has_completed |= self.deliver(&mut state.engine);
        }
        let State { engine, attention, .. } = &mut *state;
        self.has_unsent.store(engine.has_unsent(), Relaxed);
        let (progress, must_wake) = (engine.progress(), engine.take_sleeper());
        let is_active_again = *attention == Attention::Idle && engine.has_been_used();
        if is_active_again || !engine.handshakes.is_empty() || !engine.output.failed.is_empty() {
            self.unlock_and_announce(state, is_active_again);
        } else {
            drop(state);
        }
        if must_wake {
            self.socket.wake_peer();
        }
        if has_completed {
            self.link_output.ring.notify();
        }
        progress
    }

    #[inline]
    fn deliver(&self, engine: &mut Engine<MappedRing>) -> bool {
        let (completions, ring) = (&mut engine.output.completions, &self.link_output.ring);
        if completions.is_empty() {
            return false;
        }
        let time = ring.time();
        completions.drain(..).for_each(|completion| ring.push(completion, time));
        true
    }

    /// The flags are set before the shared queue is looked at, and a thread that posts a receive
    /// reads them after it has added it. So one of the two resumes the channel.
    #[cold]
    fn update_starved(&self, engine: &mut Engine<MappedRing>) {
        self.is_starved.store(true, Relaxed);
        self.link_output.has_starved.store(true, Release);
        engine.resume_starved();
        self.is_starved.store(engine.is_starved(), Relaxed);
    }

    /// The notices are queued under the lock, so whoever has polled the link finds all of them.
    #[cold]
    fn unlock_and_announce(&self, mut state: MutexGuard<'_, State>, is_active_again: bool) {
        let failed = std::mem::take(&mut state.engine.output.failed);
        let handshakes = std::mem::take(&mut state.engine.handshakes);
        let has_notices = is_active_again || !handshakes.is_empty();
        let mut notices = lock(&self.link_output.notices);
        if is_active_again {
            state.attention = Attention::Watched;
            notices.push(Notice::Active(self.key));
        }
        notices.extend(handshakes.into_iter().map(|step| Notice::Handshake(self.key, step)));
        drop((notices, state));
        if has_notices {
            self.link_output.event.signal();
        }
        failed
            .into_iter()
            .for_each(|number| DEVICE_EVENTS.announce(DeviceEvent::QueuePairFailed(number)));
    }

    /// Asks for a channel to the peer's queue pair, given its number and its first sequence number.
    pub(super) fn join(
        self: &Arc<Self>,
        settings: PairSettings,
        peer: (u32, u32),
    ) -> io::Result<Channel> {
        let id = self.run(|state| {
            state.peer_timeout = state.peer_timeout.min(settings.local.peer_timeout);
            state.engine.join(settings, peer)
        });
        let id =
            id.ok_or_else(|| io::Error::other("the link to the peer is full, or has ended"))?;
        Ok(Channel { link: self.clone(), id })
    }
}

/// A peer's request for a channel. Dropping it refuses, unless it has been accepted.
pub(crate) struct JoinRequest {
    pub(super) link: Arc<ShmLink>,
    pub(super) id: u32,
    /// What the peer takes for the first sequence number of the queue pair that it wants.
    pub first_psn: u32,
    pub peer_number: u32,
}

impl JoinRequest {
    pub fn is_same_user(&self) -> bool {
        self.link.socket.is_same_user()
    }

    /// Returns `None` if the peer has given the request up.
    pub fn accept(self, settings: PairSettings, peer_first_psn: u32) -> Option<Channel> {
        let is_wanted = self.link.run(|state| {
            state.peer_timeout = state.peer_timeout.min(settings.local.peer_timeout);
            state.engine.accept(self.id, settings, peer_first_psn)
        });
        is_wanted.then(|| Channel { link: self.link.clone(), id: self.id })
    }
}

impl Drop for JoinRequest {
    fn drop(&mut self) {
        self.link.run(|state| state.engine.refuse(self.id));
    }
}

/// A queue pair's share of a link. It must be [closed](Self::close) in the end.
pub(crate) struct Channel {
    link: Arc<ShmLink>,
    id: u32,
}

impl Channel {
    pub fn is_named(&self, name: (u64, u32)) -> bool {
        (self.link.key, self.id) == name
    }

    #[inline]
    pub fn post_send(
        &self,
        requests: impl Iterator<Item = (SendRequest, impl Iterator<Item = Span>)>,
    ) -> Posted {
        let mut state = lock(&self.link.state);
        let may_wait =
            state.engine.post_send(self.id, requests) && state.attention == Attention::Polled;
        self.link.finish(state, !may_wait);
        if may_wait { Posted::AtNextPoll } else { Posted::Now }
    }

    #[inline]
    pub fn post_receives(
        &self,
        receives: impl Iterator<Item = (WorkId, impl IntoIterator<Item = Span>)>,
    ) {
        let mut state = lock(&self.link.state);
        state.engine.post_receives(self.id, receives);
        self.link.finish(state, false);
    }

    /// The queue pair may take shared receives again.
    pub fn on_unpaused(&self) {
        self.link.run(|state| state.engine.on_unpaused(self.id));
    }

    /// What the peer has answered so far still counts, though a disconnect has overtaken it.
    pub fn fail(&self) {
        self.link.run(|state| {
            self.link.receive(state);
            state.engine.fail(self.id, Fault::flush(Reason::Unstated));
        });
    }

    pub fn close(&self) {
        self.link.run(|state| state.engine.remove(self.id));
    }
}
