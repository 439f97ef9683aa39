//! One engine on a port, with its lock. The lock covers the engine and nothing else: packets are
//! checked before it is taken, and are sent, like wake-ups and events, after it is released.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;

use super::backlog::Backlog;
use super::cm_channel::CmChannels;
use super::port_socket::PortSocket;
use super::sender;
use super::socket::ReceiveBatch;
use crate::description::DeviceEvent;
use crate::log;
use crate::provider::soft::link::{CompletionRing, DEVICE_EVENTS, DEVICE_STATS};
use crate::sync::lock;
use crate::transport::{Arrival, Counter, Engine, Packet, SendBatch, earliest};
use crate::wire::icrc::Icrc;

/// While the application polls, the standby thread only checks this often that it still does. Each
/// check can preempt the application, and two must fit in a peer's shortest retransmission timeout.
pub(super) const TICK: Duration = Duration::from_millis(2);
/// One call sends at most this many batches, so that a large transfer cannot keep its thread.
const MAX_BATCHES: usize = 16;
/// While the socket's send buffer has no room, it is checked this often.
const ROOM_CHECK: Duration = Duration::from_micros(500);
/// This many packets are checked at a time. They are still in the cache when they are copied.
const CHUNK: usize = 16;

pub(crate) struct State {
    pub engine: Engine,
    pub channels: CmChannels,
    /// `None` while a thread is sending it. That thread runs the engine again afterwards, so others
    /// leave their packets to it, and the packets stay in order.
    batch: Option<Box<SendBatch>>,
    /// The batch was too small, or the engine may have changed while the batch was being sent.
    may_have_more: bool,
    /// The socket's timer expires by this time.
    timer_set_for: Option<Instant>,
    /// The standby thread checks the shard every tick, so what is deferred needs no timer. Setting
    /// one that often would cost a busy application several percent.
    is_watched: bool,
}

enum Step {
    Send(Box<SendBatch>),
    /// The engine waits to hear how full the socket's send buffer is.
    Measure,
    /// There is nothing more to send now. The timer must be moved forward to this deadline, if any.
    Finished(Option<Instant>),
    OtherThreadIsSending,
}

impl State {
    /// Takes back the batch that the caller has just `sent`, if any, and lends it out again if the
    /// engine fills it. `queued` is what the caller has just measured, if anything.
    #[inline]
    fn next_step(
        &mut self,
        (sent, queued): (Option<Box<SendBatch>>, Option<usize>),
        may_send: bool,
        now: Instant,
    ) -> Step {
        let is_returned = sent.is_some();
        let Some(mut batch) = sent.or_else(|| self.batch.take()) else {
            self.may_have_more = true;
            return Step::OtherThreadIsSending;
        };
        queued.inspect(|&queued| self.engine.rc.send_buffer.set_used(queued));
        // What the socket had no room for goes first, and not before the next call.
        let is_blocked = is_returned && !batch.is_empty();
        if !is_returned && !batch.is_empty() {
            self.may_have_more = true;
            return Step::Send(batch);
        }
        if (!is_returned || self.may_have_more) && may_send && !is_blocked {
            self.engine.transmit(&mut batch, now);
            self.may_have_more = batch.is_full();
            if !batch.is_empty() {
                return Step::Send(batch);
            }
        }
        self.batch = Some(batch);
        let awaits_room = self.engine.rc.send_buffer.is_awaited();
        if awaits_room && queued.is_none() && !is_blocked {
            return Step::Measure;
        }
        // The next poll normally sends what is deferred. The timer is in case none comes.
        let must_flush = !self.is_watched && self.engine.rc.has_deferred();
        let own = if self.may_have_more { Some(now) } else { must_flush.then(|| now + TICK) };
        let deadline = match is_blocked {
            true => Some(now + ROOM_CHECK),
            false => {
                let room_check = awaits_room.then(|| now + ROOM_CHECK);
                earliest(earliest(own, room_check), self.engine.deadline())
            }
        };
        let earlier = deadline.filter(|&new| self.timer_set_for.is_none_or(|old| new < old));
        self.timer_set_for = earlier.or(self.timer_set_for);
        Step::Finished(earlier)
    }
}

/// The buffers of the one thread at a time that gives a shard its packets.
pub(super) struct Receiver {
    pub batch: ReceiveBatch,
    /// The indices of the packets in `batch` that were for other shards.
    pub forwarded: Vec<usize>,
    /// The shard's backlog is swapped with this one, so that it can refill while this is processed.
    pub backlog: Backlog,
    pub icrc: Icrc,
}

pub(crate) struct Shard {
    /// The socket that the shard sends from, and that is read when it is polled.
    pub(super) home: Arc<PortSocket>,
    /// Where completions go. The connection manager's shard has none.
    ring: Option<Arc<CompletionRing>>,
    state: Mutex<State>,
    /// Mirrors the engine, so that a poll with nothing to do need not lock it.
    has_deferred: AtomicBool,
    /// The application sets this when it polls, and the standby thread clears it.
    pub(super) was_polled: AtomicBool,
    pub(super) receiver: Mutex<Receiver>,
    pub(super) backlog: Mutex<Backlog>,
    pub(super) has_backlog: AtomicBool,
}

impl Shard {
    pub(super) fn new(home: &Arc<PortSocket>, ring: Option<Arc<CompletionRing>>) -> Arc<Self> {
        let socket = &home.socket;
        let state = State {
            engine: Engine::new(socket.buffers),
            channels: CmChannels::default(),
            batch: Some(Box::new(SendBatch::new(socket.has_gso))),
            may_have_more: false,
            timer_set_for: None,
            is_watched: false,
        };
        let (forwarded, backlog, icrc) = Default::default();
        Arc::new(Self {
            home: home.clone(),
            ring,
            state: Mutex::new(state),
            has_deferred: false.into(),
            was_polled: false.into(),
            receiver: Mutex::new(Receiver { batch: ReceiveBatch::new(), forwarded, backlog, icrc }),
            backlog: Mutex::default(),
            has_backlog: false.into(),
        })
    }

    /// Whether this is the connection manager's shard, which also gets the packets for no queue pair.
    #[inline]
    pub(super) fn is_cm(&self) -> bool {
        self.ring.is_none()
    }

    #[inline]
    pub(super) fn is_on(&self, socket: &PortSocket) -> bool {
        std::ptr::eq(&*self.home, socket)
    }

    /// Runs `action` under the lock, and delivers the completions and events that it causes.
    #[inline]
    pub fn locked<R>(&self, action: impl FnOnce(&mut State) -> R) -> R {
        let time = self.ring.as_ref().and_then(|ring| ring.time());
        let mut state = lock(&self.state);
        let result = action(&mut state);
        let Engine { rc, cm, output, .. } = &mut state.engine;
        self.has_deferred.store(rc.has_deferred(), Relaxed);
        // Completions enter the ring under the lock. That keeps them in order, and puts each one
        // there before any thread can send the acknowledgement of its message.
        let ring = self.ring.as_ref().filter(|_| !output.completions.is_empty());
        if let Some(ring) = ring {
            output.completions.drain(..).for_each(|completion| ring.push(completion, time));
        }
        if cm.events.is_empty() && output.failed.is_empty() {
            drop(state);
        } else {
            unlock_and_announce(state);
        }
        ring.inspect(|ring| ring.notify());
        result
    }

    /// Runs `action`, and returns only once the packets that it causes have been sent. A queue pair
    /// that stops relies on this to get its last acknowledgement out before its disconnect.
    pub fn run<R>(&self, action: impl FnOnce(&mut State, Instant) -> R) -> R {
        let now = Instant::now();
        let result = self.locked(|state| action(state, now));
        while !self.transmit(now) {
            std::thread::yield_now();
        }
        result
    }

    /// Runs a post on a connection. Most posts leave nothing new to send and no deadline to set.
    #[inline]
    pub fn post<R>(&self, post: impl FnOnce(&mut Engine) -> R) -> R {
        let (result, needs_transmit) = self.locked(|State { engine, is_watched, .. }| {
            // What is deferred needs a timer, unless the standby thread or an earlier one covers it.
            let is_covered = *is_watched || engine.rc.has_deferred();
            let result = post(engine);
            (result, engine.rc.has_ready() || (engine.rc.has_deferred() && !is_covered))
        });
        if needs_transmit {
            self.transmit(Instant::now());
        }
        result
    }

    /// Sends the requests and acknowledgements that were waiting to share a system call.
    #[inline]
    pub(super) fn flush_deferred(&self) {
        if self.has_deferred.load(Relaxed) {
            self.locked(|state| state.engine.rc.flush_deferred());
            self.transmit(Instant::now());
        }
    }

    /// Acts on the expiry of the socket's timer, and sets it again.
    pub(super) fn on_timer(&self, now: Instant) {
        self.locked(|state| {
            state.timer_set_for = None;
            if !state.is_watched {
                state.engine.rc.flush_deferred();
            }
        });
        self.transmit(now);
    }

    pub(super) fn set_watched(&self, is_watched: bool) {
        self.locked(|state| state.is_watched = is_watched);
    }

    /// Gives packets to the engine. The caller holds `receiver`. Returns whether it must transmit
    /// afterwards.
    #[inline]
    pub(super) fn receive<'a>(
        &self,
        mut arrivals: impl Iterator<Item = (Arrival<'a>, &'a [u8])>,
        icrc: &mut Icrc,
        now: Instant,
    ) -> bool {
        let (mut last_drop, mut must_transmit) = (None, self.is_cm());
        let mut count_drop = |arrival: Arrival<'_>, why| {
            DEVICE_STATS.count(why);
            last_drop = Some((arrival.flow.remote, why));
        };
        let mut packets = ArrayVec::<Packet<'_>, CHUNK>::new();
        loop {
            while !packets.is_full()
                && let Some((arrival, bytes)) = arrivals.next()
            {
                match Packet::parse(arrival, bytes, icrc) {
                    Some(packet) => packets.push(packet),
                    None => count_drop(arrival, Counter::Corrupt),
                }
            }
            if packets.is_empty() {
                break;
            }
            must_transmit |= self.locked(|State { engine, is_watched, .. }| {
                for packet in &packets {
                    let received = match self.is_cm() {
                        true => engine.receive_unclaimed(packet, now),
                        false => engine.receive(packet, now),
                    };
                    if let Err(why) = received {
                        count_drop(packet.arrival, why);
                    }
                }
                engine.rc.has_ready() || (!*is_watched && engine.rc.has_deferred())
            });
            if !packets.is_full() {
                break;
            }
            packets.clear();
        }
        if let Some((from, why)) = last_drop {
            log::trace!(%from, ?why, "dropped");
        }
        must_transmit
    }

    /// Sends what the engine has, and sets the timer for its next deadline. Returns false if it
    /// left that to another thread, which is sending now.
    pub fn transmit(&self, now: Instant) -> bool {
        let (mut done, mut batches) = ((None, None), 0);
        loop {
            let may_send = batches < MAX_BATCHES;
            match self.locked(|state| state.next_step(std::mem::take(&mut done), may_send, now)) {
                Step::Send(mut batch) => {
                    batch.write_icrcs();
                    sender::send(&self.home.socket, &mut batch, |to, errno| {
                        self.undeliverable(to, errno)
                    });
                    (done.0, batches) = (Some(batch), batches + 1);
                }
                Step::Measure => done.1 = Some(self.home.socket.queued_bytes()),
                Step::Finished(deadline) => {
                    deadline.inspect(|&deadline| self.home.timer.expire_by(deadline));
                    return true;
                }
                Step::OtherThreadIsSending => return false,
            }
        }
    }

    pub(super) fn undeliverable(&self, remote: SocketAddr, errno: i32) {
        self.locked(|state| {
            state.engine.undeliverable(remote, errno);
            state.may_have_more = true;
        });
    }
}

/// Queues the engine's events under the lock, which keeps them in order, and wakes their readers
/// after releasing it.
#[cold]
fn unlock_and_announce(mut state: std::sync::MutexGuard<'_, State>) {
    let failed = std::mem::take(&mut state.engine.output.failed);
    let events = std::mem::take(&mut state.engine.cm.events);
    let channels: Vec<_> = events.into_iter().filter_map(|e| state.channels.queue(e)).collect();
    drop(state);
    channels.iter().for_each(|channel| channel.ready.signal());
    for number in failed {
        DEVICE_EVENTS.announce(DeviceEvent::QueuePairFailed(number));
    }
}
