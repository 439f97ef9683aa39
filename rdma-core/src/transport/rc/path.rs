//! The way to one peer's socket. All queue pairs towards it share one window, and take turns, so a
//! thousand connections load the network and the peer's buffer as one does.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use super::congestion::Controller;
use super::pacer::{MAX_BURST, Pacer};
use super::rtt::RttEstimator;
use super::settings::PairSettings;

/// A path whose probes have gone unanswered for this long, and for a few round trips, is silent.
const SILENT_AFTER: Duration = Duration::from_millis(400);
/// The receive buffer that Linux gives by default to a socket that asks for more: twice 208 KiB.
const DEFAULT_BUFFER: usize = 2 * 212_992;
/// The bounds of the packets that one READ request asks for. Nothing paces the response, but the
/// read depth's worth of requests must be able to fill the window.
const MIN_READ_CHUNK: u64 = 16;
const MAX_READ_CHUNK: u64 = 255;
/// A response's first and last packets are longer than the rest, so this many fit four segmented
/// sends.
const MAX_LOCAL_READ_CHUNK: u64 = 63;

pub(super) struct Path {
    pub rtt: RttEstimator,
    pub controller: Controller,
    pacer: Pacer,
    /// The peer is on this host.
    pub is_local: bool,
    /// The packets that the queue pairs have in flight.
    pub in_flight: u64,
    /// The first timeout since the peer last answered any queue pair.
    unanswered_since: Option<Instant>,
    is_silent: bool,
    /// The numbers of each queue pair: the peer's, and then its own.
    pub pairs: BTreeSet<(u32, u32)>,
    /// The queue pairs that wait for the window or the pacer, which are served in turn.
    pub waiting: VecDeque<u32>,
    /// The queue pairs that may be awaiting an answer, so that an error need not visit the others.
    pub active: Vec<u32>,
}

impl Path {
    /// `own_buffer` is the size of this end's socket receive buffer, which READ responses fill.
    pub fn new(settings: &PairSettings, own_buffer: usize) -> Self {
        let is_local = settings.flow.is_local();
        // A peer on this host got the same buffer as this end did.
        let assumed = if is_local { own_buffer } else { DEFAULT_BUFFER };
        let buffer = settings.peer.receive_buffer.unwrap_or(assumed).min(own_buffer);
        Self {
            rtt: RttEstimator::default(),
            controller: Controller::new((buffer * 3 / 4 / settings.packet_cost()) as u64, is_local),
            pacer: Pacer::default(),
            is_local,
            in_flight: 0,
            unanswered_since: None,
            is_silent: false,
            pairs: BTreeSet::new(),
            waiting: VecDeque::new(),
            active: Vec::new(),
        }
    }

    #[inline]
    fn is_paced(&self) -> bool {
        !self.is_local && self.rtt.smoothed() > MAX_BURST
    }

    /// Returns how many packets may leave now. If it is the pacer that allows none, also when it will.
    #[inline]
    pub fn allowance(&mut self, now: Instant) -> (u64, Option<Instant>) {
        let room = self.controller.window().saturating_sub(self.in_flight);
        if room == 0 || !self.is_paced() {
            return (room, None);
        }
        let rate = self.controller.pacing_rate(self.rtt.smoothed());
        match self.pacer.allowance(rate, self.in_flight == 0, now) {
            Ok(paced) => (room.min(paced), None),
            Err(later) => (0, Some(later)),
        }
    }

    #[inline]
    pub fn on_sent(&mut self, packets: u64) {
        if self.is_paced() {
            self.pacer.on_sent(packets);
        }
    }

    #[inline]
    pub fn read_chunk(&self) -> u64 {
        match self.is_local {
            true => (self.controller.window() / 8).clamp(MIN_READ_CHUNK, MAX_LOCAL_READ_CHUNK),
            false => (self.controller.window() / 4).clamp(MIN_READ_CHUNK, MAX_READ_CHUNK),
        }
    }

    /// On a silent path no queue pair waits for its turn. Each sends its own probes, and so gives up
    /// after its own peer timeout.
    #[inline]
    pub fn is_silent(&self) -> bool {
        self.is_silent
    }

    #[inline]
    pub fn on_answer(&mut self) {
        (self.unanswered_since, self.is_silent) = (None, false);
    }

    pub fn on_timeout(&mut self, now: Instant) {
        let unanswered_for = now - *self.unanswered_since.get_or_insert(now);
        if !self.is_silent && unanswered_for >= SILENT_AFTER.max(self.rtt.smoothed() * 3) {
            self.is_silent = true;
            self.controller.restart();
        }
    }
}
