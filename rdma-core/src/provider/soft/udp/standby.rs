//! Serves an adapter while the application is busy or asleep, as hardware would.

use std::sync::atomic::Ordering;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};

use super::port::Core;
use crate::provider::soft::completion_queue::Poller;

/// While the application polls, the thread only checks this often that it still does. Each check
/// can preempt it, and two must fit in a peer's shortest timeout.
pub(super) const TICK: Duration = Duration::from_millis(2);

pub(super) fn run(core: &Core) {
    let is_closing = || core.is_closing.load(Ordering::Acquire);
    let mut polls = 0;
    let mut application_polled = || {
        let now = core.polls.load(Ordering::Relaxed);
        std::mem::replace(&mut polls, now) != now
    };
    while !is_closing() {
        // With nothing to do there is no timeout, so an idle adapter costs nothing.
        let mut descriptors =
            core.descriptors().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let _ = poll(&mut descriptors, None);
        if descriptors[0].revents().contains(PollFlags::ERR) {
            core.has_errors.store(true, Ordering::Relaxed);
        }
        // Waiting on the socket meanwhile would cost a wake-up for every packet.
        if application_polled() {
            core.with(|station, _| station.is_watched = true);
            while !is_closing() && {
                std::thread::park_timeout(TICK);
                application_polled()
            } {}
            core.with(|station, _| station.is_watched = false);
        }
        core.take_in(Poller::Sleepy);
        core.release();
    }
}
