//! An engine on its socket. Packets leave from the thread that posts, and are taken in by
//! whichever thread polls.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::socket::{Inlet, Socket};
use super::standby::TICK;
use super::{EventFd, Mailbox};
use crate::log;
use crate::provider::soft::completion_queue::{Entries, Found, Poller};
use crate::provider::soft::device::SETBACKS;
use crate::sync::lock;
use crate::transport::{Engine, News, Outbox, Transport};

/// Outboxes sent in one call. What remains waits for the next poll, after others' packets.
const MAX_BURSTS: usize = 16;
/// A send fails once for each error that is queued about any peer.
const SEND_TRIES: usize = 4;
/// Errors read in one poll.
const MAX_ERRORS: usize = 256;

/// An engine, and whom it reports to.
pub(crate) struct Station {
    pub engine: Engine<Arc<Entries>>,
    pub links: HashMap<u32, Arc<Mailbox>>,
    pub listeners: HashMap<SocketAddr, Arc<EventFd>>,
    outbox: Outbox,
    /// When the timer is set to fire.
    alarm: Option<Instant>,
    /// The standby thread is looking in every tick, so nothing held back needs the timer.
    pub(super) is_watched: bool,
}

pub(crate) struct Core {
    socket: Socket,
    timer: OwnedFd,
    /// Held from receiving until the engine has the packets, which keeps them in order. An empty
    /// poll takes only this lock, so spinning does not get in the way of posting.
    inlet: Mutex<Inlet>,
    station: Mutex<Station>,
    epoch: Instant,
    /// Copies of the station's state. The alarm is in nanoseconds since the epoch.
    alarm: AtomicU64,
    is_holding: AtomicBool,
    pub(super) has_errors: AtomicBool,
    /// Changes whenever the application polls.
    pub(super) polls: AtomicU64,
    pub(super) is_closing: AtomicBool,
}

impl Core {
    pub(super) fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = Socket::bind(address)?;
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let station = Station {
            engine: Engine::new(socket.receive_buffer()?, &SETBACKS),
            links: HashMap::new(),
            listeners: HashMap::new(),
            outbox: Outbox::new(socket.can_segment()),
            alarm: None,
            is_watched: false,
        };
        Ok(Self {
            socket,
            timer: rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?,
            inlet: Mutex::new(Inlet::new()),
            station: Mutex::new(station),
            epoch: Instant::now(),
            alarm: AtomicU64::new(u64::MAX),
            is_holding: AtomicBool::new(false),
            has_errors: AtomicBool::new(false),
            polls: AtomicU64::new(0),
            is_closing: AtomicBool::new(false),
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.socket.address
    }

    pub fn stamp_arrivals(&self) -> io::Result<()> {
        self.socket.stamp_arrivals()
    }

    /// One of these is readable whenever [`poll`](Self::poll) has something to do.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.socket.as_fd(), self.timer.as_fd()]
    }

    /// Runs `action` on the station, and sends whatever results.
    #[inline]
    pub fn with<R>(&self, action: impl FnOnce(&mut Station, Instant) -> R) -> R {
        let mut station = lock(&self.station);
        let now = Instant::now();
        let result = action(&mut station, now);
        self.pump(&mut station, now);
        result
    }

    /// [`with`](Self::with) for a post, which often leaves nothing new to send or to time.
    #[inline]
    pub fn post<R>(&self, post: impl FnOnce(&mut Transport<Arc<Entries>>) -> R) -> R {
        let mut station = lock(&self.station);
        let transport = &mut station.engine.transport;
        let result = post(transport);
        if transport.has_ready() || transport.is_holding() != self.is_holding.load(Relaxed) {
            self.pump(&mut station, Instant::now());
        }
        result
    }

    /// Polls for the application.
    #[inline]
    pub fn poll(&self, poller: Poller) -> Found {
        self.polls.store(self.polls.load(Relaxed).wrapping_add(1), Relaxed);
        self.release();
        self.take_in(poller)
    }

    /// Sends what was held back for company.
    #[inline]
    pub(super) fn release(&self) {
        if self.is_holding.load(Relaxed) {
            self.with(|station, _| station.engine.transport.release());
        }
    }

    pub(super) fn take_in(&self, poller: Poller) -> Found {
        let mut inlet = lock(&self.inlet);
        let mut has_errors = self.has_errors.load(Relaxed);
        let failed = self.socket.receive(&mut inlet, poller).is_err();
        let more = failed || inlet.is_full();
        // Errors wait for the packets before them: a peer says goodbye, and then its port closes.
        if failed {
            self.has_errors.store(true, Relaxed);
        }
        has_errors &= !more;
        let is_due = || self.epoch.elapsed().as_nanos() as u64 >= self.alarm.load(Relaxed);
        if has_errors || !inlet.is_empty() || is_due() {
            self.with(|station, now| {
                for (arrival, datagram) in inlet.datagrams() {
                    station.engine.receive(arrival, datagram, now);
                }
                if has_errors {
                    self.take_errors(station);
                }
            });
        }
        match (more, inlet.is_empty()) {
            (true, _) => Found::More,
            (false, false) => Found::Some,
            (false, true) => Found::Nothing,
        }
    }

    #[cold]
    fn take_errors(&self, station: &mut Station) {
        self.has_errors.store(false, Relaxed);
        for _ in 0..MAX_ERRORS {
            let Some((remote, error)) = self.socket.next_error() else { return };
            log::trace!(%remote, %error, "undeliverable");
            station.engine.undeliverable(remote, &error);
        }
        self.has_errors.store(true, Relaxed);
    }

    fn pump(&self, station: &mut Station, now: Instant) {
        let mut more = true;
        for _ in 0..MAX_BURSTS {
            more = station.engine.transmit(&mut station.outbox, now);
            if !station.outbox.batches.is_empty() {
                more |= self.send(station);
            }
            if !more {
                break;
            }
        }
        if !station.engine.handshakes.news.is_empty() {
            station.spread_news();
        }
        let is_holding = station.engine.transport.is_holding();
        self.is_holding.store(is_holding, Relaxed);
        let soon =
            if more { Some(now) } else { (is_holding && !station.is_watched).then(|| now + TICK) };
        let deadline = soon.into_iter().chain(station.engine.deadline()).min();
        // Setting the timer is a system call, so a timer that is merely early is left to fire.
        let is_stale = station.alarm.is_some_and(|alarm| alarm <= now);
        if is_stale
            || deadline.is_some_and(|deadline| station.alarm.is_none_or(|alarm| deadline < alarm))
        {
            station.alarm = deadline;
            let since_epoch = deadline.map(|deadline| (deadline - self.epoch).as_nanos() as u64);
            self.alarm.store(since_epoch.unwrap_or(u64::MAX), Relaxed);
            self.set_timer(deadline.map(|deadline| deadline - now));
        }
    }

    /// Empties the outbox. A packet that cannot be sent is lost like any other. Returns whether
    /// the engine was told of a failure.
    fn send(&self, Station { outbox, engine, .. }: &mut Station) -> bool {
        let (mut next, mut tries, mut told) = (0, 0, false);
        while let Some(batch) = outbox.batches.get(next) {
            let sent = self.socket.send(&outbox.batches[next..], &outbox.bytes);
            (next, tries) = match sent {
                Ok(count) => (next + count, 0),
                Err(_) if tries + 1 < SEND_TRIES => (next, tries + 1),
                Err(error) => {
                    log::trace!(remote = %batch.flow.remote, %error, "cannot send");
                    // Some routes and devices cannot segment.
                    let segmented = batch.bytes.len() > batch.segment_len;
                    if segmented && matches!(error.raw_os_error(), Some(libc::EIO | libc::EINVAL)) {
                        outbox.segmenting = false;
                    } else if error.raw_os_error() != Some(libc::ECONNREFUSED) {
                        engine.undeliverable(batch.flow.remote, &error);
                        told = true;
                    }
                    (next + 1, 0)
                }
            };
            if next < outbox.batches.len() {
                self.has_errors.store(true, Relaxed);
            }
        }
        outbox.clear();
        told
    }

    /// Ends the standby thread's wait. It checks `is_closing` after anything that it does here.
    pub(super) fn interrupt(&self) {
        let _station = lock(&self.station);
        self.set_timer(Some(Duration::ZERO));
    }

    fn set_timer(&self, after: Option<Duration>) {
        let timespec = |duration: Duration| Timespec {
            tv_sec: duration.as_secs() as _,
            tv_nsec: duration.subsec_nanos() as _,
        };
        // Zero stops the timer.
        let after = after.map_or(Duration::ZERO, |after| after.max(Duration::from_nanos(1)));
        let setting =
            Itimerspec { it_interval: timespec(Duration::ZERO), it_value: timespec(after) };
        let _ = rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting);
    }
}

impl Station {
    #[cold]
    fn spread_news(&mut self) {
        for news in std::mem::take(&mut self.engine.handshakes.news) {
            match news {
                News::Requested(service) => self.listeners.get(&service).map(|bell| bell.signal()),
                News::Link(id, news) => {
                    self.links.get(&id).map(|mailbox| mailbox.deliver(id, news))
                }
            };
        }
    }
}
