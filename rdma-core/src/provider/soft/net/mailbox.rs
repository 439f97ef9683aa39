//! Wakes an object's owner from whichever thread took in its packet.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use rustix::event::{EventfdFlags, eventfd};

use crate::provider::soft::engine::LinkNews;
use crate::sync::lock;
use crate::{Error, Result};

/// A descriptor that is readable from a ring until it is cleared.
pub(crate) struct Bell(OwnedFd);

impl Bell {
    pub fn new() -> Result<Self> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map(Self)
            .map_err(|error| Error::os("make an event descriptor", error))
    }

    pub fn ring(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The news of a link's sessions, each with the session's id. A session has only a few.
pub(crate) struct Mailbox {
    news: Mutex<VecDeque<(u32, LinkNews)>>,
    pub bell: Bell,
}

impl Mailbox {
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self { news: Mutex::default(), bell: Bell::new()? }))
    }

    pub(super) fn deliver(&self, session: u32, news: LinkNews) {
        lock(&self.news).push_back((session, news));
        self.bell.ring();
    }

    pub fn next(&self) -> Option<(u32, LinkNews)> {
        let mut news = lock(&self.news);
        if news.is_empty() {
            self.bell.clear();
        }
        news.pop_front()
    }
}
