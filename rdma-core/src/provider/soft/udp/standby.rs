//! A thread that serves a port while the application is busy or asleep, as hardware would.

use std::sync::atomic::Ordering;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};

use super::port::Port;

/// While the application polls, the thread only checks this often that it still does. Each check
/// can preempt the application, and two must fit in a peer's shortest retransmission timeout.
pub(super) const TICK: Duration = Duration::from_millis(2);

pub(super) fn run(port: &Port) {
    let is_closing = || port.is_closing.load(Ordering::Acquire);
    while !is_closing() {
        // The wait has no timeout, so an idle port costs nothing.
        let mut descriptors =
            port.descriptors().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let _ = poll(&mut descriptors, None);
        if descriptors[0].revents().contains(PollFlags::ERR) {
            port.socket.may_have_errors.store(true, Ordering::Relaxed);
        }
        // Waiting on the socket while the application polls would cost a wake-up for every packet.
        if check_shards(port) {
            port.for_each_shard(|shard| shard.set_watched(true));
            std::thread::park_timeout(TICK);
            while !is_closing() && check_shards(port) {
                std::thread::park_timeout(TICK);
            }
            port.for_each_shard(|shard| shard.set_watched(false));
        }
        port.poll_in_background(&port.socket);
    }
}

/// Returns whether the application has polled any shard since the last check. The shards that it
/// has not polled send what they had deferred.
fn check_shards(port: &Port) -> bool {
    let mut any_was_polled = false;
    port.for_each_shard(|shard| match shard.was_polled.swap(false, Ordering::Relaxed) {
        true => any_was_polled = true,
        false => shard.flush_deferred(),
    });
    any_was_polled
}
