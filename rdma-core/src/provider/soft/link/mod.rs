//! What the embedded device's links have in common.
//!
//! A link is a source of completions that has to be polled: `udp/` carries RoCE v2, `shm/` the
//! connections within a host, and `packet/` raw Ethernet frames. A completion queue polls the links
//! of its queue pairs, and they put their completions in its [`CompletionRing`].

pub(super) mod cmsg;
mod ring;
pub(super) mod unix;

use std::io;
use std::os::fd::BorrowedFd;

use arrayvec::ArrayVec;
pub(super) use ring::{CompletionRing, read_clock};

use crate::provider::api::Subscribers;
use crate::transport::TransportStats;

/// The totals of the embedded device, of which a process has one.
pub(super) static DEVICE_STATS: TransportStats = TransportStats::new(None);
/// Those who have subscribed to the embedded device's events.
pub(super) static DEVICE_EVENTS: Subscribers = Subscribers::new();

/// What a poll found.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Polled {
    Nothing,
    Everything,
    /// The poll may have left packets behind, and those make no descriptor readable anew.
    Partly,
}

/// What the caller of a poll does next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PollMode {
    /// It polls again before it sleeps, so this poll may take only part of what is there, or leave
    /// everything to another thread.
    Busy,
    BeforeSleep,
}

pub(super) trait Link: Send + Sync {
    fn poll(&self, mode: PollMode) -> Polled;

    /// The caller is about to sleep on the descriptors, after one more poll.
    fn arm(&self) {}

    /// Once the link is armed, one of these is readable whenever a poll has something to do.
    fn descriptors(&self) -> ArrayVec<BorrowedFd<'_>, 2>;

    /// Shared receives have been posted, for which a peer has been waiting.
    fn resume_starved(&self) {}

    /// From now on, completions carry the kernel's times of arrival.
    fn enable_timestamps(&self) -> io::Result<()>;
}
