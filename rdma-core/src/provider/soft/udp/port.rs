//! Reads a port's sockets, and gets each packet to the shard that has its queue pair.
//!
//! A thread reads a socket on behalf of the shard that it is polling. It copies the packets of
//! other shards to their backlogs, lets the next thread read, and then processes its own packets
//! where they lie. Afterwards it processes any backlog that no other thread has taken on, so a
//! packet never waits for a shard's owner to poll.
//!
//! Each queue pair gets its packets in the order in which they were read from a socket, because
//! backlogs are filled, and the reader's own is taken, only while the socket's `reading` is held.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{Ordering, Ordering::Relaxed, fence};
use std::sync::{
    Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, TryLockError,
};
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::backlog::Backlog;
use super::port_socket::PortSocket;
use super::shard::{Receiver, Shard, State};
use super::socket::{Sharing, Socket};
use super::steering::SocketGroup;
use crate::log;
use crate::provider::soft::link::{DEVICE_STATS, PollMode, Polled};
use crate::sync::lock;
use crate::transport::{Counter, Engine, Fault};
use crate::wire::extensions::{Extensions, Features};
use crate::wire::roce::{Destination, GSI};
use crate::work::Reason;

/// One poll takes at most this many entries from the socket's error queue.
const MAX_ERRORS: usize = 256;
/// A backlog that other threads keep refilling is left to the timer after this many rounds.
const MAX_BACKLOG_ROUNDS: usize = 4;
/// This many reads empty the largest receive buffer, however short its packets are.
const MAX_DRAIN_READS: usize = 1024;

pub(super) struct Routes {
    /// The connection manager's shard is the first.
    pub shards: Vec<Arc<Shard>>,
    pub by_destination: FxHashMap<Destination, Arc<Shard>>,
}

pub(crate) struct Port {
    /// The socket that the port was opened with.
    pub(super) first: Arc<PortSocket>,
    pub(super) group: Mutex<SocketGroup>,
    /// The shard of the connection manager, which is on that socket.
    pub cm: Arc<Shard>,
    routes: RwLock<Routes>,
}

impl Port {
    pub(super) fn bind(address: SocketAddr, sharing: Sharing) -> io::Result<Self> {
        let first = PortSocket::new(Socket::bind(address, sharing)?, 0)?;
        let mut group = SocketGroup::default();
        if sharing == Sharing::Shared {
            first.socket.set_shared(false)?;
            // The kernel looks at sockets on a single address before any on a wildcard.
            if !address.ip().is_unspecified() {
                group = SocketGroup::beside_connected(&first.socket);
            }
        }
        let cm = Shard::new(&first, None);
        let by_destination = FxHashMap::from_iter([(Destination::Datagram(GSI), cm.clone())]);
        let routes = RwLock::new(Routes { shards: vec![cm.clone()], by_destination });
        Ok(Self { first, group: Mutex::new(group), cm, routes })
    }

    pub fn address(&self) -> SocketAddr {
        self.first.socket.address
    }

    /// Whether a socket that asks to may bind the port's address too.
    pub(super) fn set_shared(&self, is_shared: bool) -> io::Result<()> {
        lock(&self.group).set_shared(&self.first, is_shared)
    }

    /// What this end offers to an embedded peer.
    pub fn extensions(&self) -> Extensions {
        let receive_buffer = Some(self.first.socket.buffers.receive);
        Extensions { features: Features::all(), receive_buffer, socket_index: 0 }
    }

    pub(super) fn routes(&self) -> RwLockReadGuard<'_, Routes> {
        self.routes.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn routes_mut(&self) -> RwLockWriteGuard<'_, Routes> {
        self.routes.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Visits the shards without holding a lock. One may be visited twice if another is removed
    /// meanwhile, but going backwards skips none.
    pub(super) fn for_each_shard(&self, mut visit: impl FnMut(&Shard)) {
        let count = self.routes().shards.len();
        for index in (0..count).rev() {
            let shard = self.routes().shards.get(index).cloned();
            shard.inspect(|shard| visit(shard));
        }
    }

    pub(super) fn for_each_shard_on(&self, socket: &PortSocket, mut visit: impl FnMut(&Shard)) {
        self.for_each_shard(|shard| {
            if shard.is_on(socket) {
                visit(shard);
            }
        });
    }

    /// Polls `socket`, and the timer of `home`, for a thread that has no shard of its own.
    pub(super) fn poll_in_background(&self, home: &PortSocket, socket: &Socket) {
        // Most sockets have one completion queue, and reading for its shard saves copying its packets.
        let newest = self.routes().shards.iter().rfind(|shard| shard.is_on(home)).cloned();
        self.poll(home, socket, newest.as_ref().unwrap_or(&self.cm), PollMode::BeforeSleep);
        self.for_each_shard(Shard::flush_deferred);
    }

    /// Takes in the packets and errors of `socket`, and acts on the timer of `home`.
    pub(super) fn poll(
        &self,
        home: &PortSocket,
        socket: &Socket,
        shard: &Shard,
        mode: PollMode,
    ) -> Polled {
        let had_errors = socket.may_have_errors.load(Relaxed);
        let Some(Read { polled, now, .. }) = self.read_and_serve(socket, shard, mode) else {
            return Polled::Nothing;
        };
        // Errors wait for the packets before them: a peer disconnects, and then its port closes.
        if had_errors && polled != Polled::Partly {
            self.take_errors(socket);
        }
        if home.timer.take_expired(now) {
            self.for_each_shard_on(home, |shard| {
                self.serve_backlog(shard);
                shard.on_timer(now);
            });
        }
        polled
    }

    /// Reads the socket once, and serves the backlogs that this may have left.
    #[inline]
    fn read_and_serve(&self, socket: &Socket, shard: &Shard, mode: PollMode) -> Option<Read> {
        let read = self.read(socket, shard, mode);
        self.serve_backlog(shard);
        if read.as_ref().is_some_and(|read| read.has_forwarded) {
            self.for_each_shard(|shard| self.serve_backlog(shard));
        }
        read
    }

    /// Reads all that a shard's socket holds, unless that is `overtaker`. What arrived on that socket
    /// may have overtaken the shard's packets.
    #[cold]
    fn drain(&self, shard: &Shard, overtaker: &Socket) {
        if std::ptr::eq(&shard.home.socket, overtaker) {
            return;
        }
        let read = || self.read_and_serve(&shard.home.socket, shard, PollMode::BeforeSleep);
        // Peers can keep the socket full, but whatever follows a whole buffer's worth is new.
        let mut left = shard.home.socket.buffers.receive;
        std::iter::from_fn(read).take(MAX_DRAIN_READS).find(|read| {
            left = left.saturating_sub(read.len);
            read.polled != Polled::Partly || left == 0
        });
    }

    /// Reads the socket once. Returns `None` if a busy poll found another thread at work.
    #[inline]
    fn read(&self, socket: &Socket, shard: &Shard, mode: PollMode) -> Option<Read> {
        let mut receiver = lock_for(mode, &shard.receiver)?;
        let reading = lock_for(mode, &socket.reading)?;
        let polled = socket.receive(&mut receiver.batch, mode);
        if receiver.batch.is_empty() {
            drop(reading);
            return Some(Read { polled, len: 0, has_forwarded: false, now: Instant::now() });
        }
        let has_backlog = take_backlog(shard, &mut receiver);
        self.forward(shard, &mut receiver);
        drop(reading);

        let now = Instant::now();
        if has_backlog {
            self.process_backlog(shard, &mut receiver, now);
        }
        let Receiver { batch, forwarded, icrc, .. } = &mut *receiver;
        let (packets, len, has_forwarded) = (batch.packets(), batch.len(), !forwarded.is_empty());
        let must_transmit = if has_forwarded {
            let mut forwarded = forwarded.iter().peekable();
            let own = packets.enumerate().filter(|(at, _)| forwarded.next_if_eq(&at).is_none());
            shard.receive(own.map(|(_, packet)| packet), icrc, now)
        } else {
            shard.receive(packets, icrc, now)
        };
        self.fail_disconnected(shard);
        drop(receiver);
        if must_transmit || has_backlog {
            shard.transmit(now);
        }
        Some(Read { polled, len, has_forwarded, now })
    }

    /// Copies the packets of other shards to their backlogs. A packet for no known queue pair stays
    /// with `own`, which counts it as dropped, unless the connection manager may answer it.
    #[inline]
    fn forward(&self, own: &Shard, Receiver { batch, forwarded, .. }: &mut Receiver) {
        forwarded.clear();
        let routes = self.routes();
        // Most packets are for the same queue pair as the one before.
        let (mut last_destination, mut backlog) = (None, None);
        for (index, (arrival, packet)) in batch.packets().enumerate() {
            let destination = Destination::peek(packet);
            if destination != last_destination {
                drop(backlog.take());
                last_destination = destination;
                let shard = destination.and_then(|to| routes.by_destination.get(&to));
                let shard =
                    shard.or_else(|| Destination::accepts_reset(packet).then_some(&self.cm));
                backlog = shard.filter(|shard| !std::ptr::eq(&***shard, own)).map(|shard| {
                    let backlog = lock(&shard.backlog);
                    shard.has_backlog.store(true, Relaxed);
                    backlog
                });
            }
            if let Some(backlog) = &mut backlog {
                forwarded.push(index);
                if !backlog.push(arrival, packet) {
                    DEVICE_STATS.count(Counter::Shed);
                }
            }
        }
    }

    /// Processes a shard's backlog, unless another thread holds its receiver. Every thread calls
    /// this after it has added to a backlog or released a receiver, so no packet is left behind.
    #[inline]
    fn serve_backlog(&self, shard: &Shard) {
        for _ in 0..MAX_BACKLOG_ROUNDS {
            // Either the thread that added packets gets the receiver, or its holder sees the flag.
            fence(Ordering::SeqCst);
            if !shard.has_backlog.load(Relaxed) {
                return;
            }
            let Some(receiver) = lock_for(PollMode::Busy, &shard.receiver) else { return };
            self.serve_backlog_once(shard, receiver);
        }
        shard.home.timer.expire_by(Instant::now());
    }

    fn serve_backlog_once(&self, shard: &Shard, mut receiver: MutexGuard<'_, Receiver>) {
        if take_backlog(shard, &mut receiver) {
            let now = Instant::now();
            self.process_backlog(shard, &mut receiver, now);
            drop(receiver);
            shard.transmit(now);
        }
    }

    fn process_backlog(&self, shard: &Shard, receiver: &mut Receiver, now: Instant) {
        shard.receive(receiver.backlog.packets(), &mut receiver.icrc, now);
        // Handshakes come in bursts, whose memory is given back. Other shards keep theirs, so that
        // their steady state allocates nothing.
        if shard.is_cm() {
            receiver.backlog = Backlog::default();
        }
        receiver.backlog.clear();
        self.fail_disconnected(shard);
    }

    /// Waits until a shard has processed all of its packets that have been read so far.
    fn catch_up(&self, shard: &Shard) {
        self.serve_backlog_once(shard, lock(&shard.receiver));
        self.serve_backlog(shard);
    }

    /// Fails the queue pairs whose peers have disconnected or reset, after the packets that came before.
    #[inline]
    fn fail_disconnected(&self, shard: &Shard) {
        if !shard.is_cm() {
            return;
        }
        let (disconnected, resets) = shard.locked(|state| {
            let output = &mut state.engine.output;
            (std::mem::take(&mut output.disconnected), std::mem::take(&mut output.resets))
        });
        if disconnected.is_empty() && resets.is_empty() {
            return;
        }
        // These reach the first socket, so they may have overtaken a connection's packets on another.
        let mut drained: Vec<Arc<Shard>> = Vec::new();
        for number in disconnected {
            let shard = self.routes().by_destination.get(&Destination::Connected(number)).cloned();
            let Some(shard) = shard else { continue };
            if !drained.iter().any(|other| Arc::ptr_eq(other, &shard)) {
                self.drain(drained.push_mut(shard.clone()), &self.first.socket);
            }
            self.catch_up(&shard);
            let fault = Fault::flush(Reason::PeerDisconnected);
            shard.post(|engine| engine.rc.fail(number, fault, &mut engine.output));
        }
        if resets.is_empty() {
            return;
        }
        let is_concerned = |state: &mut State| {
            resets.iter().any(|&reset| state.engine.rc.target_of(reset).is_some())
        };
        self.for_each_shard(|shard| {
            if shard.locked(is_concerned) {
                self.drain(shard, &self.first.socket);
                self.catch_up(shard);
                shard.post(|Engine { rc, output, .. }| {
                    resets.iter().for_each(|&reset| rc.on_reset(reset, output));
                });
            }
        });
    }

    #[cold]
    fn take_errors(&self, socket: &Socket) {
        socket.may_have_errors.store(false, Relaxed);
        let mut errors =
            Vec::from_iter(std::iter::from_fn(|| socket.next_error()).take(MAX_ERRORS));
        if errors.len() == MAX_ERRORS {
            socket.may_have_errors.store(true, Relaxed);
        }
        errors.sort_unstable();
        errors.dedup();
        errors.iter().for_each(|(remote, errno)| log::trace!(%remote, errno, "undeliverable"));
        // The kernel reports an error to any socket of the port, not to the one that the peer uses.
        self.for_each_shard(|shard| self.drain(shard, socket));
        self.catch_up(&self.cm);
        self.for_each_shard(|shard| {
            self.catch_up(shard);
            errors.iter().for_each(|&(remote, errno)| shard.undeliverable(remote, errno));
            shard.transmit(Instant::now());
        });
    }
}

/// The outcome of [`Port::read`].
struct Read {
    polled: Polled,
    len: usize,
    has_forwarded: bool,
    now: Instant,
}

/// Moves a shard's backlog to its receiver. Returns whether there was any.
#[inline]
fn take_backlog(shard: &Shard, receiver: &mut Receiver) -> bool {
    let has_backlog = shard.has_backlog.load(Relaxed);
    if has_backlog {
        let mut backlog = lock(&shard.backlog);
        std::mem::swap(&mut *backlog, &mut receiver.backlog);
        shard.has_backlog.store(false, Relaxed);
    }
    has_backlog
}

/// A poll before sleeping must wait for the lock. The holder may have read the socket just before
/// the packet that woke this thread arrived, and that packet raises no second event.
#[inline]
fn lock_for<T>(mode: PollMode, mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::WouldBlock) if mode == PollMode::Busy => None,
        Err(TryLockError::WouldBlock) => Some(lock(mutex)),
        Err(TryLockError::Poisoned(error)) => Some(error.into_inner()),
    }
}
