//! Wakes an object's owner from whichever thread took in its packet.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crate::error::Result;
use crate::event_fd::EventFd;
use crate::sync::lock;
use crate::transport::LinkNews;

/// The news of a link's sessions, each with the session's id. A session has only a few.
pub(crate) struct Mailbox {
    news: Mutex<VecDeque<(u32, LinkNews)>>,
    pub bell: EventFd,
}

impl Mailbox {
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self { news: Mutex::default(), bell: EventFd::new()? }))
    }

    pub(super) fn deliver(&self, session: u32, news: LinkNews) {
        lock(&self.news).push_back((session, news));
        self.bell.signal();
    }

    pub fn next(&self) -> Option<(u32, LinkNews)> {
        let mut news = lock(&self.news);
        if news.is_empty() {
            self.bell.clear();
        }
        news.pop_front()
    }
}
