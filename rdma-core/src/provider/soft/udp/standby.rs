//! A thread that serves a port while the application is busy or asleep, as hardware would.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::port::Port;
use super::port_socket::PortSocket;
use super::shard::TICK;
use crate::event_fd::EventFd;
use crate::sync::lock;

/// Dropping this ends the thread.
pub(super) struct Standby {
    thread: Option<JoinHandle<()>>,
    signals: Arc<Signals>,
}

struct Signals {
    changed: EventFd,
    is_closing: AtomicBool,
}

impl Standby {
    pub fn start(port: &Arc<Port>) -> io::Result<Self> {
        let signals = Arc::new(Signals { changed: EventFd::open()?, is_closing: false.into() });
        let thread = std::thread::Builder::new().name("rdma-standby".into()).spawn({
            let (port, signals) = (port.clone(), signals.clone());
            move || run(&port, &signals)
        })?;
        Ok(Self { thread: Some(thread), signals })
    }

    /// Has the thread take on the sockets that have been added, and close those that are unused.
    pub fn update_sockets(&self) {
        self.signals.changed.signal();
    }
}

impl Drop for Standby {
    fn drop(&mut self) {
        self.signals.is_closing.store(true, Ordering::Release);
        self.signals.changed.signal();
        self.thread.take().map(JoinHandle::join);
    }
}

fn run(port: &Port, signals: &Signals) {
    while !signals.is_closing.load(Ordering::Acquire) {
        let sockets = lock(&port.group).close_unused(&port.first);
        serve_until_changed(port, &sockets, &signals.changed);
        signals.changed.clear();
    }
}

/// Waiting on a socket while the application polls it would cost a wake-up for every packet. Such a
/// socket is only watched: each tick checks that the application still polls it.
fn serve_until_changed(port: &Port, sockets: &[Arc<PortSocket>], changed: &EventFd) {
    let (mut is_watched, mut next_tick) = (vec![false; sockets.len()], None::<Instant>);
    let mut descriptors = Vec::with_capacity(1 + 2 * sockets.len());
    loop {
        let awaited = sockets.iter().zip(&is_watched).filter(|(_, is_watched)| !**is_watched);
        let awaited = awaited.flat_map(|(socket, _)| socket.descriptors());
        descriptors.clear();
        descriptors.extend(
            [changed.as_fd()]
                .into_iter()
                .chain(awaited)
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)),
        );
        // With nothing to watch the wait has no timeout, so an idle port costs nothing.
        let timeout = next_tick.and_then(|tick| Timespec::try_from(tick - Instant::now()).ok());
        let _ = poll(&mut descriptors, timeout.as_ref());
        let (now, is_changed) = (Instant::now(), !descriptors[0].revents().is_empty());
        let is_tick = next_tick.take_if(|tick| *tick <= now).is_some();

        let mut events = descriptors[1..].chunks(2);
        for (own, is_watched) in sockets.iter().zip(&mut is_watched) {
            let events = if *is_watched { None } else { events.next() }.unwrap_or_default();
            if events.first().is_some_and(|socket| socket.revents().contains(PollFlags::ERR)) {
                own.socket.may_have_errors.store(true, Ordering::Relaxed);
            }
            let is_ready = events.iter().any(|event| !event.revents().is_empty());
            if is_ready || (*is_watched && (is_tick || is_changed)) {
                let must_watch = !is_changed && check_shards(port, own);
                if std::mem::replace(is_watched, must_watch) != must_watch {
                    port.for_each_shard_on(own, |shard| shard.set_watched(must_watch));
                }
                if !must_watch {
                    port.poll_in_background(own, &own.socket);
                }
            }
        }
        if is_changed {
            return;
        }
        next_tick = is_watched.contains(&true).then(|| next_tick.unwrap_or(now + TICK));
    }
}

/// Returns whether the application has polled any of the socket's shards since the last check. The
/// shards that it has not polled send what they had deferred.
fn check_shards(port: &Port, own: &PortSocket) -> bool {
    let mut any_was_polled = false;
    port.for_each_shard_on(own, |shard| match shard.was_polled.swap(false, Ordering::Relaxed) {
        true => any_was_polled = true,
        false => shard.flush_deferred(),
    });
    any_was_polled
}
