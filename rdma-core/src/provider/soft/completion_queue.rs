//! An embedded completion queue. Polling it polls the adapters of its queue pairs, and its channel
//! is an epoll descriptor over them, so a packet wakes a sleeper with no other thread involved.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};
use std::sync::{Arc, Mutex, Weak};

use arrayvec::ArrayVec;
use crossbeam_queue::ArrayQueue;
use rustix::event::epoll;

use super::device::{EVENTS, read_clock};
use super::udp::{Adapter, EventFd};
use crate::description::DeviceEvent;
use crate::error::{Error, Result};
use crate::event_fd::watch;
use crate::provider::api::POLL_BATCH;
use crate::sync::lock;
use crate::transport::Sink;
use crate::work::{Fields, RawCompletion};

const TIMES: Fields = Fields::TIMESTAMP.union(Fields::WALL_CLOCK);

/// What a poll took in.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Found {
    Nothing,
    Some,
    /// And it may have left some behind.
    More,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Poller {
    /// It polls again before it sleeps, so leaving something behind costs no event.
    Awake,
    Sleepy,
}

/// What completes requests only when it is polled.
pub(super) trait Feed: Send + Sync {
    fn poll(&self, poller: Poller) -> Found;

    /// One of these is readable whenever there is something to poll for.
    fn descriptors(&self) -> ArrayVec<BorrowedFd<'_>, 2>;

    /// From now on, completions carry the kernel's times of arrival.
    fn stamp_arrivals(&self) -> io::Result<()>;
}

impl Feed for Adapter {
    fn poll(&self, poller: Poller) -> Found {
        (**self).poll(poller)
    }

    fn descriptors(&self) -> ArrayVec<BorrowedFd<'_>, 2> {
        (**self).descriptors().into()
    }

    fn stamp_arrivals(&self) -> io::Result<()> {
        (**self).stamp_arrivals()
    }
}

/// The side of the queue that engines see.
pub(crate) struct Entries {
    queue: ArrayQueue<RawCompletion>,
    fields: Fields,
    is_armed: AtomicBool,
    /// The queue's own poll is running, and will find what is added without being told.
    is_polling: AtomicBool,
    has_rung: AtomicBool,
    bell: EventFd,
}

impl Entries {
    fn ring_if_armed(&self) {
        if self.is_armed.load(Ordering::Relaxed) && self.is_armed.swap(false, Ordering::Relaxed) {
            self.bell.signal();
            self.has_rung.store(true, Ordering::Release);
        }
    }
}

impl Sink for Arc<Entries> {
    #[inline]
    fn complete(&self, mut completion: RawCompletion) {
        let report = &mut completion.report;
        if self.fields.intersects(TIMES) {
            let time = report.ticks().unwrap_or_else(read_clock);
            report.set_ticks(time);
            report.set_wall_clock(time);
        }
        report.keep_only(self.fields);
        // Each queue pair has reserved room for all that it can have in flight.
        let _ = self.queue.push(completion);
        fence(Ordering::SeqCst);
        if !self.is_polling.load(Ordering::Relaxed) {
            self.ring_if_armed();
        }
    }

    fn failed_silently(&self, number: u32) {
        EVENTS.announce(DeviceEvent::QueuePairFailed(number));
    }
}

pub(crate) struct CompletionQueue {
    pub(super) entries: Arc<Entries>,
    channel: OwnedFd,
    /// Polls that took something in. One-sided operations leave no completion to show for it.
    arrivals: AtomicU64,
    /// Each with the number of queue pairs here that use it.
    feeds: Mutex<Vec<(Arc<dyn Feed>, usize)>>,
    /// The feeds' descriptors are in the channel. Changed only under their lock.
    is_watching: AtomicBool,
    /// This queue's outgoing connections share one port for each source address.
    own: Mutex<Vec<(SocketAddr, Weak<Adapter>)>>,
}

impl CompletionQueue {
    pub(super) fn new(capacity: usize, fields: Fields) -> Result<Arc<Self>> {
        let bell = EventFd::new()?;
        let channel = epoll::create(epoll::CreateFlags::CLOEXEC)
            .and_then(|channel| watch(&channel, bell.as_fd()).map(|()| channel))
            .map_err(channel_error)?;
        let [is_armed, is_polling, has_rung, is_watching] = Default::default();
        let entries = Entries {
            queue: ArrayQueue::new(capacity),
            fields,
            is_armed,
            is_polling,
            has_rung,
            bell,
        };
        let (feeds, own, arrivals) = Default::default();
        Ok(Arc::new(Self {
            entries: Arc::new(entries),
            channel,
            arrivals,
            feeds,
            is_watching,
            own,
        }))
    }

    pub(super) fn fields(&self) -> Fields {
        self.entries.fields
    }

    pub(super) fn arrivals(&self) -> u64 {
        self.arrivals.load(Ordering::Relaxed)
    }

    #[inline(never)]
    pub(super) fn poll(&self, each: impl FnMut(RawCompletion)) -> Result<usize> {
        let entries = &*self.entries;
        if entries.queue.len() < POLL_BATCH {
            self.poll_feeds();
        }
        Ok(std::iter::from_fn(|| entries.queue.pop()).take(POLL_BATCH).map(each).count())
    }

    fn poll_feeds(&self) {
        let entries = &*self.entries;
        entries.is_polling.store(true, Ordering::Relaxed);
        let is_watching = self.is_watching.load(Ordering::Relaxed);
        let poller = if is_watching { Poller::Sleepy } else { Poller::Awake };
        let found = lock(&self.feeds).iter().map(|(feed, _)| feed.poll(poller)).max();
        entries.is_polling.store(false, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        if found > Some(Found::Nothing) {
            self.arrivals.store(self.arrivals().wrapping_add(1), Ordering::Relaxed);
        }
        // Packets that were already there raise no new event.
        if found == Some(Found::More) {
            entries.ring_if_armed();
        }
    }

    pub(super) fn arm(&self) -> Result<()> {
        if self.entries.has_rung.swap(false, Ordering::Acquire) {
            self.entries.bell.clear();
        }
        self.entries.is_armed.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.set_watching(true).map_err(channel_error)
    }

    pub(super) fn wake(&self) {
        self.entries.bell.signal();
        self.entries.has_rung.store(true, Ordering::Release);
    }

    /// Stops watching, or every packet would wake a runtime's idle thread for nothing.
    pub(super) fn rest(&self) {
        self.entries.is_armed.store(false, Ordering::Relaxed);
        let _ = self.set_watching(false);
    }

    fn set_watching(&self, watching: bool) -> rustix::io::Result<()> {
        if self.is_watching.load(Ordering::Relaxed) == watching {
            return Ok(());
        }
        let feeds = lock(&self.feeds);
        self.is_watching.store(watching, Ordering::Relaxed);
        feeds.iter().try_for_each(|(feed, _)| self.watch_feed(&**feed, watching))
    }

    fn watch_feed(&self, feed: &dyn Feed, watching: bool) -> rustix::io::Result<()> {
        feed.descriptors().into_iter().try_for_each(|descriptor| match watching {
            true => watch(&self.channel, descriptor),
            false => epoll::delete(&self.channel, descriptor),
        })
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    /// The adapter for outgoing connections from `local`'s IP address.
    pub(super) fn own_adapter(&self, mut local: SocketAddr) -> Result<Arc<Adapter>> {
        local.set_port(0);
        let mut own = lock(&self.own);
        own.retain(|(_, adapter)| adapter.strong_count() > 0);
        if let Some(adapter) = own.iter().find(|own| own.0 == local).and_then(|own| own.1.upgrade())
        {
            return Ok(adapter);
        }
        let adapter = Adapter::at(local)
            .map_err(|error| Error::os(format_args!("open a UDP port on {}", local.ip()), error))?;
        own.push((local, Arc::downgrade(&adapter)));
        Ok(adapter)
    }

    pub(super) fn attach(&self, feed: &Arc<impl Feed + 'static>) -> Result<()> {
        let mut feeds = lock(&self.feeds);
        if let Some((_, users)) = feeds.iter_mut().find(|(other, _)| is_same(other, feed)) {
            *users += 1;
            return Ok(());
        }
        if self.entries.fields.intersects(TIMES) {
            feed.stamp_arrivals().map_err(|error| Error::os("ask for times of arrival", error))?;
        }
        if self.is_watching.load(Ordering::Relaxed) {
            self.watch_feed(&**feed, true).map_err(channel_error)?;
        }
        feeds.push((feed.clone(), 1));
        Ok(())
    }

    pub(super) fn detach(&self, feed: &Arc<impl Feed>) {
        lock(&self.feeds).retain_mut(|(other, users)| {
            *users -= usize::from(is_same(other, feed));
            if *users == 0 && self.is_watching.load(Ordering::Relaxed) {
                let _ = self.watch_feed(&**feed, false);
            }
            *users > 0
        });
    }
}

fn is_same(attached: &Arc<dyn Feed>, feed: &Arc<impl Feed>) -> bool {
    std::ptr::addr_eq(Arc::as_ptr(attached), Arc::as_ptr(feed))
}

fn channel_error(error: impl Into<io::Error>) -> Error {
    Error::os("set up a completion channel", error)
}
