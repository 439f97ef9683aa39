//! Descriptors with which one thread wakes another that sleeps in `epoll`.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::event::{EventfdFlags, epoll, eventfd};

use crate::error::{Error, Result};

/// A descriptor that is readable from a signal until it is cleared.
pub(crate) struct EventFd(OwnedFd);

impl EventFd {
    pub fn new() -> Result<Self> {
        Self::open().map_err(|error| Error::os("make an event descriptor", error))
    }

    /// For a caller that says itself what the descriptor was for.
    pub fn open() -> std::io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn signal(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A descriptor that is readable whenever another one is, and from a signal until it is reset.
pub(crate) struct WakeUp {
    set: OwnedFd,
    event: EventFd,
    /// This saves `reset` its system call, nearly always.
    is_signalled: AtomicBool,
}

impl WakeUp {
    pub fn beside(other: BorrowedFd<'_>) -> Result<Self> {
        let event = EventFd::new()?;
        let create = || {
            let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            watch(&set, event.as_fd()).and_then(|()| watch(&set, other)).map(|()| set)
        };
        let set = create().map_err(|error| Error::os("set up a channel's descriptor", error))?;
        Ok(Self { set, event, is_signalled: AtomicBool::new(false) })
    }

    pub fn signal(&self) {
        self.event.signal();
        self.is_signalled.store(true, Ordering::Release);
    }

    pub fn reset(&self) {
        if self.is_signalled.swap(false, Ordering::Acquire) {
            self.event.clear();
        }
    }
}

impl AsFd for WakeUp {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }
}

/// Makes the epoll descriptor `set` readable whenever `descriptor` is.
pub(crate) fn watch(set: &OwnedFd, descriptor: BorrowedFd<'_>) -> rustix::io::Result<()> {
    epoll::add(set, descriptor, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
}
