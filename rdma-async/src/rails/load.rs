//! How fast each rail is, which should take the next slice, and when one has gone silent. No I/O.

use std::time::{Duration, Instant};

use rdma_core::{Affinity, SlicedTransfer};

const PIECE: u64 = SlicedTransfer::PIECE as u64;
const MAX_SLICE: u64 = 1 << 20;
/// The time of shorter work says more about the round trip than about the rate.
const MIN_SAMPLE: u64 = 4096;
/// A sample's weight falls to 1/e in this many seconds.
const MEMORY: f64 = 0.05;
/// A rate this old is measured again, in case the rail has been left unused because of a bad one.
const STALE: Duration = Duration::from_secs(1);
/// The seconds of work that a rail holds beyond two round trips, so that it never runs dry.
const QUEUE_TIME: f64 = 0.008;
/// In bytes a second, while no rail has been measured. Only ratios between rails matter then.
const FIRST_GUESS: f64 = 1e9;
/// How much slower a device on another NUMA node is taken to be.
const FAR_PENALTY: f64 = 2.0;

/// What one rail has in flight, and how it has fared.
#[derive(Clone, Debug, Default)]
pub(super) struct Load {
    queued: u64,
    requests: usize,
    /// When the rail last finished something, or was given work while it had none.
    active_at: Option<Instant>,
    /// When the peer last acknowledged something.
    answered_at: Option<Instant>,
    /// The shortest time that any request took.
    latency: Option<Duration>,
    rate: Option<Rate>,
    suspicion: Option<Suspicion>,
    /// How often in a row the rail was given up before it had finished a slice. It may just be slow.
    strikes: u32,
}

/// Bytes and the seconds that they took, with older samples counting for less.
#[derive(Clone, Copy, Debug)]
struct Rate {
    bytes: f64,
    seconds: f64,
    updated: Instant,
}

#[derive(Clone, Copy, Debug)]
enum Suspicion {
    /// All rails were probed at this time.
    Probed(Instant),
    /// By this time another rail had answered, so the peer itself is not stalled.
    Confirmed(Instant),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Wait,
    ProbeAll,
    GiveUp,
}

impl Load {
    pub fn is_busy(&self) -> bool {
        self.requests > 0
    }

    pub fn answered_at(&self) -> Option<Instant> {
        self.answered_at
    }

    pub fn add(&mut self, len: u64, now: Instant) {
        if !self.is_busy() {
            (self.active_at, self.suspicion) = (Some(now), None);
        }
        (self.queued, self.requests) = (self.queued + len, self.requests + 1);
    }

    pub fn remove(&mut self, len: u64) {
        (self.queued, self.requests) = (self.queued - len, self.requests - 1);
    }

    /// Notes that `len` bytes, which were posted at `posted`, have been acknowledged.
    pub fn acknowledge(&mut self, len: u64, posted: Instant, now: Instant) {
        let took = now - posted;
        self.latency = Some(self.latency.map_or(took, |least| least.min(took)));
        if len >= MIN_SAMPLE {
            let seconds = (now - self.active_at.unwrap_or(posted)).as_secs_f64();
            let old = self.rate.unwrap_or(Rate { bytes: 0.0, seconds: 0.0, updated: now });
            let weight = (-(now - old.updated).as_secs_f64() / MEMORY).exp();
            let (bytes, seconds) =
                (old.bytes * weight + len as f64, old.seconds * weight + seconds);
            (self.rate, self.strikes) = (Some(Rate { bytes, seconds, updated: now }), 0);
        }
        (self.active_at, self.answered_at, self.suspicion) = (Some(now), Some(now), None);
    }

    /// Forgets a connection that has ended, and keeps what is known of the rail's speed.
    pub fn reset(&mut self) {
        let strikes = self.strikes + u32::from(self.queued >= MIN_SAMPLE);
        *self = Self { rate: self.rate, strikes: strikes.min(6), ..Self::default() };
    }

    /// Judges a rail that has work in flight. `others_answered` is when any other rail last had an
    /// answer. Without one that is recent, the peer may be stalled, and no rail is given up.
    pub fn judge(
        &mut self,
        timeout: Duration,
        others_answered: Option<Instant>,
        now: Instant,
    ) -> Verdict {
        let Some(active_at) = self.active_at.filter(|_| self.is_busy()) else {
            return Verdict::Wait;
        };
        let slice_time = self.bytes_per_second().map_or(0.0, |it| self.slice(Some(it)) as f64 / it);
        let expected = Duration::from_secs_f64(4.0 * (self.latency() + slice_time).min(60.0));
        let half = timeout.max(expected).saturating_mul(1 << self.strikes) / 2;
        match self.suspicion {
            None if now - active_at >= half => {
                self.suspicion = Some(Suspicion::Probed(now));
                return Verdict::ProbeAll;
            }
            Some(Suspicion::Probed(then)) if others_answered > Some(then) => {
                self.suspicion = Some(Suspicion::Confirmed(now));
            }
            Some(Suspicion::Confirmed(then)) if now - then >= half => return Verdict::GiveUp,
            _ => {}
        }
        Verdict::Wait
    }

    fn latency(&self) -> f64 {
        self.latency.map_or(0.001, |latency| latency.as_secs_f64())
    }

    fn bytes_per_second(&self) -> Option<f64> {
        self.rate.map(|rate| rate.bytes / rate.seconds.max(1e-7))
    }

    /// How many bytes the rail may have in flight.
    fn window(&self, rate: Option<f64>) -> u64 {
        ((rate.unwrap_or(0.0) * (2.0 * self.latency() + QUEUE_TIME)) as u64).max(2 * PIECE)
    }

    fn slice(&self, rate: Option<f64>) -> u64 {
        (self.window(rate) / 8).clamp(PIECE, MAX_SLICE)
    }
}

/// A rail that a slice could go to.
pub(super) struct Candidate<'a> {
    pub rail: usize,
    pub load: &'a Load,
    pub affinity: Affinity,
}

/// Chooses the rail for the next slice of `unposted` bytes, and that slice's length. Returns `None`
/// if it is better to wait for a slice in flight, which there is not if `is_idle`.
pub(super) fn choose(
    candidates: &[Candidate<'_>],
    unposted: u64,
    is_idle: bool,
    now: Instant,
) -> Option<(usize, u64)> {
    let is_last_resort = |it: &Candidate<'_>| it.affinity == Affinity::LastResort;
    let has_no_other = candidates.iter().all(is_last_resort);
    let rails = candidates.iter().filter(|it| has_no_other || !is_last_resort(it));
    // A transfer of one slice is not made to wait for an experiment.
    let is_trusted = |rate: &Rate| now - rate.updated < STALE || unposted <= PIECE;
    let measured = |load: &Load| load.rate.filter(is_trusted).and(load.bytes_per_second());
    let best = rails.clone().filter_map(|it| measured(it.load)).reduce(f64::max);
    let rate = |it: &Candidate<'_>| measured(it.load).or(best).unwrap_or(FIRST_GUESS);
    // A rail that has carried no slice has only its handshake's latency, which can be far too long.
    let least = rails.clone().map(|it| it.load.latency()).fold(f64::INFINITY, f64::min);
    let is_untried = |it: &Candidate<'_>| it.load.rate.is_none() && unposted > PIECE;
    let latency = |it: &Candidate<'_>| if is_untried(it) { least } else { it.load.latency() };
    let share = (unposted / rails.clone().count().max(1) as u64).max(PIECE).min(unposted);

    let has_room = |it: &&Candidate<'_>| it.load.queued < it.load.window(measured(it.load));
    let offers = rails.clone().filter(|it| is_idle || has_room(it)).map(|it| {
        let len = it.load.slice(measured(it.load)).min(share);
        let finish = latency(it) + (it.load.queued + len) as f64 / rate(it);
        let penalty = if it.affinity == Affinity::Far { FAR_PENALTY } else { 1.0 };
        (it.rail, len, finish, finish * penalty)
    });
    let (rail, len, finish, _) = offers.min_by(|a, b| a.3.total_cmp(&b.3))?;

    // Near the end, a slow rail would finish this slice after the others had finished all the rest.
    let others = rails.filter(|it| it.rail != rail);
    let rest = others.clone().map(|it| it.load.queued).sum::<u64>() + unposted;
    let latency = others.clone().map(latency).fold(f64::INFINITY, f64::min);
    let without_it = latency + rest as f64 / others.map(rate).sum::<f64>().max(1.0);
    (is_idle || finish <= without_it).then_some((rail, len))
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// Moves `len` bytes over links of these rates. Returns the seconds, and the bytes of each.
    fn simulate(links: &[(f64, Affinity)], len: u64) -> (f64, Vec<u64>) {
        const ROUND_TRIP: Duration = Duration::from_micros(100);
        let (start, mut unposted, mut carried) = (Instant::now(), len, vec![0; links.len()]);
        let (mut now, mut loads) = (start, vec![Load::default(); links.len()]);
        loads.iter_mut().for_each(|load| load.latency = Some(ROUND_TRIP));
        // Each slice has the time when its last byte leaves, its length, and when it was posted.
        let mut queues = vec![VecDeque::<(Instant, u64, Instant)>::new(); links.len()];
        loop {
            let candidate =
                |(rail, load): (usize, _)| Candidate { rail, load, affinity: links[rail].1 };
            let candidates = Vec::from_iter(loads.iter().enumerate().map(candidate));
            let is_idle = queues.iter().all(VecDeque::is_empty);
            let chosen = choose(&candidates, unposted, is_idle, now).filter(|_| unposted > 0);
            if let Some((rail, len)) = chosen {
                let free = queues[rail].back().map_or(now, |last| last.0.max(now));
                let sent = free + Duration::from_secs_f64(len as f64 / links[rail].0);
                queues[rail].push_back((sent, len, now));
                loads[rail].add(len, now);
                unposted -= len;
                continue;
            }
            let oldest = queues.iter().enumerate().filter_map(|(at, it)| Some((*it.front()?, at)));
            let Some(((sent, len, posted), rail)) = oldest.min() else {
                return ((now - start).as_secs_f64(), carried);
            };
            (now, _) = (sent + ROUND_TRIP, queues[rail].pop_front());
            loads[rail].acknowledge(len, posted, now);
            loads[rail].remove(len);
            carried[rail] += len;
        }
    }

    #[test]
    fn unequal_rails_add_up() {
        for rates in [&[1e8, 1e8][..], &[4e8, 1e8], &[1e8, 4e8], &[5e10, 5e10, 1e9, 2.5e10]] {
            let links = Vec::from_iter(rates.iter().map(|&rate| (rate, Affinity::Near)));
            let len = rates.iter().sum::<f64>() / 10.0;
            let (seconds, _) = simulate(&links, len as u64);
            assert!(seconds < 0.1 / 0.95, "{rates:?} took {seconds} s");
        }
    }

    #[test]
    fn a_far_rail_carries_only_large_transfers_and_a_last_resort_only_its_own() {
        use Affinity::{Far, LastResort, Near};
        assert_eq!(simulate(&[(1e9, Far), (1e9, Near)], 4096).1, [0, 4096]);
        assert!(simulate(&[(1e9, Far), (1e9, Near)], 100 << 20).1[0] > 40 << 20);
        assert_eq!(simulate(&[(1e9, LastResort), (1e8, Near)], 1 << 24).1, [0, 1 << 24]);
        assert_eq!(simulate(&[(1e9, LastResort)], 1 << 24).1, [1 << 24]);
    }

    #[test]
    fn a_rail_whose_handshake_was_slow_is_still_tried() {
        let (now, mut loads) = (Instant::now(), [Load::default(), Load::default()]);
        loads[0].acknowledge(0, now, now + Duration::from_micros(5));
        loads[1].acknowledge(0, now, now + Duration::from_millis(5));
        loads[0].add(PIECE, now);
        let candidates =
            [0, 1].map(|rail| Candidate { rail, load: &loads[rail], affinity: Affinity::Near });
        assert_eq!(choose(&candidates, 4 * PIECE, false, now), Some((1, PIECE)));
        assert_eq!(choose(&candidates, PIECE, false, now), Some((0, PIECE)));
    }

    #[test]
    fn a_silent_rail_is_given_up_only_after_another_has_answered() {
        let (start, timeout, mut load) =
            (Instant::now(), Duration::from_millis(40), Load::default());
        let at = |millis| start + Duration::from_millis(millis);
        load.add(PIECE, start);
        let mut judge = |answered, now| load.judge(timeout, Some(at(answered)), at(now));
        assert_eq!([judge(0, 19), judge(0, 20)], [Verdict::Wait, Verdict::ProbeAll]);
        assert_eq!([judge(19, 900), judge(950, 1000), judge(950, 1019)], [Verdict::Wait; 3]);
        assert_eq!(judge(950, 1020), Verdict::GiveUp);

        // A rail that is only slow gets twice as long the next time.
        load.reset();
        load.add(PIECE, start);
        assert_eq!(load.judge(timeout, None, at(39)), Verdict::Wait);
    }
}
