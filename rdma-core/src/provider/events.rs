//! Hands each of a device's events to every subscriber. Whichever of them looks first reads the
//! device for all.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

use rustix::event::epoll;

use super::bell::{Bell, watch};
use super::{either, soft, verbs};
use crate::sync::lock;
use crate::{DeviceEvent, Error, Result};

const BACKLOG: usize = 1024;

pub(super) struct Inbox {
    events: Mutex<VecDeque<DeviceEvent>>,
    bell: Bell,
}

impl Inbox {
    pub fn deliver(&self, event: DeviceEvent) {
        let mut events = lock(&self.events);
        if events.len() < BACKLOG || event == DeviceEvent::DeviceLost {
            events.push_back(event);
        } else if events.back() != Some(&DeviceEvent::Overflowed) {
            events.push_back(DeviceEvent::Overflowed);
        }
        self.bell.ring();
    }
}

pub(super) struct Subscribers(Mutex<Vec<Weak<Inbox>>>);

impl Subscribers {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    pub fn announce(&self, event: DeviceEvent) {
        lock(&self.0).iter().filter_map(Weak::upgrade).for_each(|inbox| inbox.deliver(event));
    }

    fn add(&self, inbox: &Arc<Inbox>) {
        let mut inboxes = lock(&self.0);
        inboxes.retain(|inbox| inbox.strong_count() > 0);
        inboxes.push(Arc::downgrade(inbox));
    }
}

pub(super) enum Origin {
    Verbs(Arc<verbs::Device>),
    Soft(soft::HostWatch),
}

impl Origin {
    fn descriptor(&self) -> BorrowedFd<'_> {
        either!(self, origin => origin.event_descriptor())
    }

    fn subscribers(&self) -> &Subscribers {
        either!(self, origin => origin.subscribers())
    }

    fn read(&self, own: &Inbox) {
        match self {
            Self::Verbs(device) => device.events.dispatch(),
            Self::Soft(host) => host.changes().for_each(|event| own.deliver(event)),
        }
    }
}

pub(crate) struct Subscription {
    channel: OwnedFd,
    inbox: Arc<Inbox>,
    origin: Origin,
}

impl Subscription {
    pub(super) fn new(origin: Origin) -> Result<Self> {
        let inbox = Arc::new(Inbox { events: Mutex::default(), bell: Bell::new()? });
        let open = || {
            let channel = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            watch(&channel, inbox.bell.as_fd())?;
            watch(&channel, origin.descriptor()).map(|()| channel)
        };
        let channel = open().map_err(|error| Error::os("subscribe to device events", error))?;
        // What an adapter has queued so far is from before this subscription.
        origin.read(&inbox);
        origin.subscribers().add(&inbox);
        Ok(Self { channel, inbox, origin })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    pub fn next(&self) -> Option<DeviceEvent> {
        self.origin.read(&self.inbox);
        let mut events = lock(&self.inbox.events);
        if events.len() <= 1 {
            self.inbox.bell.clear();
        }
        events.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subscriber_that_does_not_read_is_told_of_the_gap_and_stays_bounded() {
        let inbox = Inbox { events: Mutex::default(), bell: Bell::new().unwrap() };
        (0..5000).for_each(|number| inbox.deliver(DeviceEvent::QueuePairFailed(number)));
        inbox.deliver(DeviceEvent::DeviceLost);
        let last = lock(&inbox.events).split_off(BACKLOG - 1);
        let newest = DeviceEvent::QueuePairFailed(1023);
        assert_eq!(last, [newest, DeviceEvent::Overflowed, DeviceEvent::DeviceLost]);
    }
}
