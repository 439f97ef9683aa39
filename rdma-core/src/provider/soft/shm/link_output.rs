//! Where the links of one rendezvous put their completions, and their notices for the standby thread.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::event_fd::EventFd;
use crate::provider::soft::link::CompletionRing;
use crate::transport::shm::Handshake;

/// Tells a link from all others that its rendezvous has ever had.
pub(super) type LinkKey = u64;

pub(super) enum Notice {
    Handshake(LinkKey, Handshake),
    /// An idle link is in use again.
    Active(LinkKey),
    /// The queue pair with this number wants to be called at that time.
    Deadline(Instant, u32),
}

pub(super) struct LinkOutput {
    pub notices: Mutex<Vec<Notice>>,
    /// Whoever adds a notice signals this afterwards.
    pub event: EventFd,
    /// Where the links' completions go.
    pub ring: Arc<CompletionRing>,
    /// Some link may have a channel that waits for a shared receive.
    pub has_starved: Arc<AtomicBool>,
}
