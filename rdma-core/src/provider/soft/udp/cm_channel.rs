//! Carries the connection manager's events from the thread that received a packet to the listener
//! or the connection that they concern.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use crate::error::Result;
use crate::event_fd::EventFd;
use crate::sync::lock;
use crate::transport::{ManagerEvent, SessionEvent};

/// The events of one connection's sessions, each with its session's id. A session has only a few.
/// A listener uses just the descriptor, since its requests wait in the connection manager.
pub(crate) struct CmChannel {
    events: Mutex<VecDeque<(u32, SessionEvent)>>,
    pub ready: EventFd,
}

impl CmChannel {
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self { events: Mutex::default(), ready: EventFd::new()? }))
    }

    pub fn next(&self) -> Option<(u32, SessionEvent)> {
        let pop = || lock(&self.events).pop_front();
        // An event that is added just before the descriptor is cleared must leave it readable.
        pop().or_else(|| {
            self.ready.clear();
            pop().inspect(|_| self.ready.signal())
        })
    }
}

/// The channels of a port's sessions, by id, and of its listeners, by service.
#[derive(Default)]
pub(crate) struct CmChannels {
    pub sessions: HashMap<u32, Arc<CmChannel>>,
    pub listeners: HashMap<SocketAddr, Arc<CmChannel>>,
    /// Another process may have the port by now, so it takes no more listeners.
    pub is_handed_over: bool,
}

impl CmChannels {
    /// Queues an event, and returns the channel that the caller must then make readable.
    pub(super) fn queue(&self, event: ManagerEvent) -> Option<Arc<CmChannel>> {
        match event {
            ManagerEvent::Requested(service) => self.listeners.get(&service).cloned(),
            ManagerEvent::Session(id, event) => {
                let channel = self.sessions.get(&id)?;
                lock(&channel.events).push_back((id, event));
                Some(channel.clone())
            }
        }
    }
}
