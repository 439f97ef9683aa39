//! Hands each of a device's events to every subscriber. Whichever of them looks first reads the
//! device for all.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, Weak};

use crate::description::DeviceEvent;
use crate::error::Result;
use crate::event_fd::WakeUp;
use crate::sync::lock;

const BACKLOG: usize = 1024;

pub(crate) struct Subscriber {
    events: Mutex<VecDeque<DeviceEvent>>,
    ready: WakeUp,
}

impl Subscriber {
    pub fn deliver(&self, event: DeviceEvent) {
        let mut events = lock(&self.events);
        if events.len() < BACKLOG || event == DeviceEvent::DeviceLost {
            events.push_back(event);
        } else if events.back() != Some(&DeviceEvent::Overflowed) {
            events.push_back(DeviceEvent::Overflowed);
        }
        self.ready.signal();
    }
}

pub(crate) struct Subscribers(Mutex<Vec<Weak<Subscriber>>>);

impl Subscribers {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    pub fn announce(&self, event: DeviceEvent) {
        lock(&self.0)
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|subscriber| subscriber.deliver(event));
    }

    fn add(&self, subscriber: &Arc<Subscriber>) {
        let mut subscribers = lock(&self.0);
        subscribers.retain(|subscriber| subscriber.strong_count() > 0);
        subscribers.push(Arc::downgrade(subscriber));
    }
}

/// Where a device's events come from.
pub(crate) trait EventSource {
    /// This is readable while the source may have events that it has not passed on.
    fn descriptor(&self) -> BorrowedFd<'_>;

    fn subscribers(&self) -> &Subscribers;

    /// Passes on what is waiting: to all subscribers, or to `reader` if each has its own source.
    fn read(&self, reader: &Subscriber);
}

pub(crate) struct Subscription<S> {
    subscriber: Arc<Subscriber>,
    source: S,
}

impl<S: EventSource> Subscription<S> {
    pub fn new(source: S) -> Result<Self> {
        let ready = WakeUp::beside(source.descriptor())?;
        let subscriber = Arc::new(Subscriber { events: Mutex::default(), ready });
        // What an adapter has queued so far is from before this subscription.
        source.read(&subscriber);
        source.subscribers().add(&subscriber);
        Ok(Self { subscriber, source })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.subscriber.ready.as_fd()
    }

    pub fn next(&self) -> Option<DeviceEvent> {
        self.source.read(&self.subscriber);
        let mut events = lock(&self.subscriber.events);
        if events.len() <= 1 {
            self.subscriber.ready.reset();
        }
        events.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event_fd::EventFd;

    #[test]
    fn a_subscriber_that_does_not_read_is_told_of_the_gap_and_stays_bounded() {
        let ready = WakeUp::beside(EventFd::new().unwrap().as_fd()).unwrap();
        let subscriber = Subscriber { events: Mutex::default(), ready };
        (0..5000).for_each(|number| subscriber.deliver(DeviceEvent::QueuePairFailed(number)));
        subscriber.deliver(DeviceEvent::DeviceLost);
        let last = lock(&subscriber.events).split_off(BACKLOG - 1);
        let newest = DeviceEvent::QueuePairFailed(1023);
        assert_eq!(last, [newest, DeviceEvent::Overflowed, DeviceEvent::DeviceLost]);
    }
}
