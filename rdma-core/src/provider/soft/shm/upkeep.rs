//! What the standby thread does for one link as time passes: it takes over when the application
//! stops polling, notices a peer that has been stopped, and lets an unused link go idle.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::shm_link::{Attention, ShmLink};
use crate::provider::soft::link::PollMode;

/// While the application polls, the thread checks this often that it still does.
pub(super) const TICK: Duration = Duration::from_millis(2);
/// A link that has carried nothing for this long goes idle.
const IDLE_AFTER: Duration = Duration::from_millis(100);
/// The thread polls a link at most this many times before it turns to the others.
const MAX_POLLS: usize = 16;
/// An idle link keeps its pages if it has written less than this since it last gave them back.
const KEPT_BYTES: u64 = 4096;

/// The state of a link that is not idle.
pub(super) struct Upkeep {
    pub link: Arc<ShmLink>,
    pub is_polled: bool,
    /// The link's bytes received and sent, and whether it had requests in flight, at `checked_at`.
    progress: (u64, u64),
    was_busy: bool,
    checked_at: Instant,
    active_at: Instant,
    /// How long requests have waited with nothing coming from the peer.
    silence: Duration,
    interval: Duration,
}

pub(super) enum Verdict {
    Active,
    Idle,
    /// The link is idle, and has no channels.
    Unused,
}

impl Upkeep {
    pub fn new(link: Arc<ShmLink>, now: Instant) -> Self {
        let (progress, silence) = Default::default();
        let (is_polled, was_busy, interval) = (false, false, TICK);
        Self {
            link,
            is_polled,
            progress,
            was_busy,
            checked_at: now,
            active_at: now,
            silence,
            interval,
        }
    }

    pub fn next_check(&self) -> Instant {
        self.checked_at + if self.is_polled { TICK } else { self.interval }
    }

    /// The link has work. If the application is polling, it is left to that from now on.
    pub fn serve(&mut self, is_polled: bool, now: Instant) {
        (self.is_polled, self.active_at) = (is_polled, now);
        self.attend();
    }

    fn attend(&self) {
        let link = &self.link;
        link.locked(|state| {
            state.attention = if self.is_polled { Attention::Polled } else { Attention::Watched };
        });
        if !self.is_polled {
            // While there is work, going on saves the peer a wake-up for each record.
            (0..MAX_POLLS).all(|_| link.poll(PollMode::Busy));
            link.arm(true);
        }
        link.poll(PollMode::BeforeSleep);
    }

    /// `released_at` is how much the link had written when it last gave its pages back.
    pub fn check(&mut self, was_polled: bool, released_at: &mut u64, now: Instant) -> Verdict {
        let link = self.link.clone();
        let (progress, is_busy, peer_timeout) = link
            .locked(|state| (state.engine.progress(), state.engine.is_busy(), state.peer_timeout));
        self.interval = (peer_timeout / 16).clamp(TICK, IDLE_AFTER);
        // A long gap may mean that it was this process that was stopped, so it counts as a short one.
        let elapsed = now.saturating_duration_since(self.checked_at).min(2 * self.interval);
        let is_silent = self.was_busy && is_busy && progress.0 == self.progress.0;
        self.silence = if is_silent { self.silence + elapsed } else { Duration::ZERO };
        if progress != self.progress {
            self.active_at = now;
        }
        (self.progress, self.was_busy, self.checked_at) = (progress, is_busy, now);
        if is_silent && self.silence >= peer_timeout / 4 {
            link.run(|state| state.engine.on_silence(self.silence));
        }
        let is_quiet = now.saturating_duration_since(self.active_at) >= IDLE_AFTER;
        if self.is_polled && (is_quiet || !was_polled) {
            self.is_polled = false;
            self.attend();
        }
        if !is_quiet {
            return Verdict::Active;
        }
        link.locked(|state| {
            let is_settled = state.engine.settle().unwrap_or_else(|violation| {
                link.on_violation(state, violation);
                false
            });
            if !is_settled || state.engine.progress() != progress {
                return Verdict::Active;
            }
            // This has to be under the lock, or it could erase a new record.
            if progress.1 - *released_at > KEPT_BYTES {
                *released_at = progress.1;
                link.outgoing.release_pages();
            }
            state.attention = Attention::Idle;
            if state.engine.has_channels() { Verdict::Idle } else { Verdict::Unused }
        })
    }
}
