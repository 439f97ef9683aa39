//! A link with delay, a rate, a queue, loss and reordering, between two TUN interfaces.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tun_rs::SyncDevice;

pub const MTU: u16 = 1500;
/// The relay notices this soon that it should stop.
const LONGEST_WAIT: Duration = Duration::from_millis(20);

/// Both directions are alike.
#[derive(Clone, Copy)]
pub struct Link {
    pub round_trip: Duration,
    pub megabits: u32,
    /// The share of packets that are dropped at random.
    pub loss: f64,
    /// The share of packets that are late by an eighth of the round trip.
    pub reordering: f64,
}

impl Link {
    pub fn clean(milliseconds: u64, megabits: u32) -> Self {
        Self {
            round_trip: Duration::from_millis(milliseconds),
            megabits,
            loss: 0.0,
            reordering: 0.0,
        }
    }

    pub fn bandwidth_delay(&self) -> usize {
        (self.round_trip.as_secs_f64() * f64::from(self.megabits) * 1e6 / 8.0) as usize
    }

    /// The queue holds a round trip's worth, but no less than the relay itself may be late by.
    fn queue(&self) -> Duration {
        self.round_trip.max(Duration::from_millis(5))
    }
}

/// The packets on their way to one interface, by their time of arrival.
struct Direction {
    packets: BinaryHeap<Reverse<(Instant, Vec<u8>)>>,
    busy_until: Instant,
}

impl Direction {
    fn admit(&mut self, packet: &[u8], link: &Link, rng: &mut fastrand::Rng) {
        let now = Instant::now();
        if rng.f64() < link.loss || self.busy_until - now > link.queue() {
            return;
        }
        let sending = Duration::from_micros(8 * packet.len() as u64) / link.megabits;
        self.busy_until = self.busy_until.max(now) + sending;
        let lateness = link.round_trip / 8 * u32::from(rng.f64() < link.reordering);
        let arrival = self.busy_until + link.round_trip / 2 + lateness;
        self.packets.push(Reverse((arrival, packet.to_vec())));
    }

    fn next_arrival(&self) -> Option<Instant> {
        self.packets.peek().map(|Reverse((arrival, _))| *arrival)
    }
}

/// The interfaces must not block.
pub fn run(ends: &[SyncDevice; 2], link: Link, stop: &AtomicBool) {
    let mut towards =
        [(); 2].map(|()| Direction { packets: BinaryHeap::new(), busy_until: Instant::now() });
    let (mut rng, mut buffer) = (fastrand::Rng::with_seed(0), [0; MTU as usize]);
    while !stop.load(Relaxed) {
        let next = towards.iter().filter_map(Direction::next_arrival).min();
        let wait = next.map_or(LONGEST_WAIT, |next| (next - Instant::now()).min(LONGEST_WAIT));
        let mut readable = ends.each_ref().map(|end| PollFd::new(end, PollFlags::IN));
        let _ = poll(&mut readable, Timespec::try_from(wait).ok().as_ref());
        for (from, end) in ends.iter().enumerate() {
            for _ in 0..if readable[from].revents().is_empty() { 0 } else { 64 } {
                let Ok(len) = end.recv(&mut buffer) else { break };
                towards[1 - from].admit(&buffer[..len], &link, &mut rng);
            }
        }
        let now = Instant::now();
        for (direction, end) in towards.iter_mut().zip(ends) {
            while direction.next_arrival().is_some_and(|arrival| arrival <= now) {
                direction.packets.pop().map(|Reverse((_, packet))| end.send(&packet));
            }
        }
    }
}
