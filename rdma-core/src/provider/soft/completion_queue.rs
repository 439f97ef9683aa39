//! An embedded completion queue. Polling it polls the adapters of its queue pairs, and its channel
//! is an epoll descriptor over them, so a packet wakes a sleeper with no other thread involved.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::{Arc, Mutex, Weak};

use crossbeam_queue::ArrayQueue;
use rustix::event::epoll;

use super::engine::Sink;
use super::net::{Adapter, Bell};
use crate::provider::{POLL_BATCH, RawCompletion};
use crate::sync::lock;
use crate::{Error, Result};

/// The side of the queue that engines see.
pub(crate) struct Entries {
    queue: ArrayQueue<RawCompletion>,
    is_armed: AtomicBool,
    /// The queue's own poll is running, and will find what is added without being told.
    is_polling: AtomicBool,
    has_rung: AtomicBool,
    bell: Bell,
}

impl Entries {
    fn ring_if_armed(&self) {
        if self.is_armed.load(Ordering::Relaxed) && self.is_armed.swap(false, Ordering::Relaxed) {
            self.bell.ring();
            self.has_rung.store(true, Ordering::Release);
        }
    }
}

impl Sink for Arc<Entries> {
    #[inline]
    fn complete(&self, completion: RawCompletion) {
        // Each queue pair has reserved room for all that it can have in flight.
        let _ = self.queue.push(completion);
        fence(Ordering::SeqCst);
        if !self.is_polling.load(Ordering::Relaxed) {
            self.ring_if_armed();
        }
    }
}

pub(crate) struct CompletionQueue {
    pub(super) entries: Arc<Entries>,
    channel: OwnedFd,
    /// Each with the number of queue pairs here that use it.
    adapters: Mutex<Vec<(Arc<Adapter>, usize)>>,
    /// The adapters' descriptors are in the channel. Changed only under their lock.
    is_watching: AtomicBool,
    /// This queue's outgoing connections share one port for each source address.
    own: Mutex<Vec<(SocketAddr, Weak<Adapter>)>>,
}

impl CompletionQueue {
    pub fn new(capacity: usize) -> Result<Arc<Self>> {
        let bell = Bell::new()?;
        let channel = epoll::create(epoll::CreateFlags::CLOEXEC)
            .and_then(|channel| watch(&channel, bell.as_fd()).map(|()| channel))
            .map_err(channel_error)?;
        let [is_armed, is_polling, has_rung, is_watching] = Default::default();
        let entries =
            Entries { queue: ArrayQueue::new(capacity), is_armed, is_polling, has_rung, bell };
        let (adapters, own) = Default::default();
        Ok(Arc::new(Self { entries: Arc::new(entries), channel, adapters, is_watching, own }))
    }

    #[inline]
    pub fn poll(&self, each: impl FnMut(RawCompletion)) -> Result<usize> {
        let entries = &*self.entries;
        if entries.queue.len() < POLL_BATCH {
            entries.is_polling.store(true, Ordering::Relaxed);
            let more =
                lock(&self.adapters).iter().fold(false, |more, (adapter, _)| adapter.poll() | more);
            entries.is_polling.store(false, Ordering::Relaxed);
            fence(Ordering::SeqCst);
            // Packets that were already there raise no new event.
            if more {
                entries.ring_if_armed();
            }
        }
        Ok(std::iter::from_fn(|| entries.queue.pop()).take(POLL_BATCH).map(each).count())
    }

    pub fn arm(&self) -> Result<()> {
        if self.entries.has_rung.swap(false, Ordering::Acquire) {
            self.entries.bell.clear();
        }
        self.entries.is_armed.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.set_watching(true).map_err(channel_error)
    }

    /// Stops watching, or every packet would wake a runtime's idle thread for nothing.
    pub fn rest(&self) {
        self.entries.is_armed.store(false, Ordering::Relaxed);
        let _ = self.set_watching(false);
    }

    fn set_watching(&self, watching: bool) -> rustix::io::Result<()> {
        if self.is_watching.load(Ordering::Relaxed) == watching {
            return Ok(());
        }
        let adapters = lock(&self.adapters);
        self.is_watching.store(watching, Ordering::Relaxed);
        adapters.iter().try_for_each(|(adapter, _)| self.watch_adapter(adapter, watching))
    }

    fn watch_adapter(&self, adapter: &Adapter, watching: bool) -> rustix::io::Result<()> {
        adapter.descriptors().into_iter().try_for_each(|descriptor| match watching {
            true => watch(&self.channel, descriptor),
            false => epoll::delete(&self.channel, descriptor),
        })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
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

    pub(super) fn attach(&self, adapter: &Arc<Adapter>) -> Result<()> {
        let mut adapters = lock(&self.adapters);
        if let Some((_, users)) = adapters.iter_mut().find(|(other, _)| Arc::ptr_eq(other, adapter))
        {
            *users += 1;
            return Ok(());
        }
        if self.is_watching.load(Ordering::Relaxed) {
            self.watch_adapter(adapter, true).map_err(channel_error)?;
        }
        adapters.push((adapter.clone(), 1));
        Ok(())
    }

    pub(super) fn detach(&self, adapter: &Arc<Adapter>) {
        lock(&self.adapters).retain_mut(|(other, users)| {
            *users -= usize::from(Arc::ptr_eq(other, adapter));
            if *users == 0 && self.is_watching.load(Ordering::Relaxed) {
                let _ = self.watch_adapter(adapter, false);
            }
            *users > 0
        });
    }
}

fn watch(channel: &OwnedFd, descriptor: BorrowedFd<'_>) -> rustix::io::Result<()> {
    epoll::add(channel, descriptor, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
}

fn channel_error(error: impl Into<io::Error>) -> Error {
    Error::os("set up a completion channel", error)
}
