//! The link and the clock.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::rc::Rc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::transport::{Arrival, Engine, Flow, Outbox, Sink};
use crate::work::RawCompletion;

pub type Completions = Rc<RefCell<VecDeque<RawCompletion>>>;

impl Sink for Completions {
    fn complete(&self, completion: RawCompletion) {
        self.borrow_mut().push_back(completion);
    }
}

/// Each is the chance for one packet.
#[derive(Clone, Copy, Default)]
pub struct Faults {
    pub loss: f32,
    pub duplication: f32,
    /// A late packet is overtaken.
    pub delay: f32,
    pub corruption: f32,
}

impl Faults {
    /// Each fault is absent from a third of the runs.
    pub fn random(rng: &mut Rng) -> Self {
        let mut up_to = |most: f32| if rng.u8(..3) == 0 { 0.0 } else { rng.f32() * most };
        Self {
            loss: up_to(0.2),
            duplication: up_to(0.1),
            delay: up_to(0.2),
            corruption: up_to(0.02),
        }
    }
}

/// When it arrives, a number that keeps ties in order, at which end, and its place in its batch.
type Packet = (Instant, u64, usize, u16, Vec<u8>);

pub struct Network {
    pub engines: [Engine<Completions>; 2],
    pub flows: [Flow; 2],
    pub now: Instant,
    pub faults: Faults,
    /// How many packets the engines have sent.
    pub sent: u64,
    /// The time that a packet takes from one end to the other, once it has been sent.
    latency: Duration,
    /// How long the link takes to send 1,000 bytes. Packets wait their turn in an unbounded queue.
    time_per_kilobyte: Duration,
    /// When the link towards each end will have sent all that it has been given.
    busy_until: [Instant; 2],
    under_way: BinaryHeap<Reverse<Packet>>,
    outbox: Outbox,
    rng: Rng,
}

impl Network {
    /// A short link with no limit of rate, between random kinds of address.
    pub fn new(mut rng: Rng, faults: Faults) -> Self {
        // Only on loopback does a buffer larger than Linux's default count.
        let (addresses, buffer) = [
            (["192.0.2.1:5000", "192.0.2.2:6000"], 425_984),
            (["[fd00::1]:5000", "[fd00::2]:6000"], 425_984),
            (["127.0.0.1:5000", "127.0.0.1:6000"], 8 << 20),
        ][rng.usize(..3)];
        let is_segmenting = rng.bool();
        Self::with_addresses(rng, faults, addresses, buffer, is_segmenting)
    }

    /// A link of 10 Gb/s between two hosts whose sockets have Linux's default buffers.
    pub fn between_hosts(rng: Rng, faults: Faults, latency: Duration) -> Self {
        let addresses = ["192.0.2.1:5000", "192.0.2.2:6000"];
        let network = Self::with_addresses(rng, faults, addresses, 425_984, true);
        Self { latency, time_per_kilobyte: Duration::from_nanos(800), ..network }
    }

    fn with_addresses(
        rng: Rng,
        faults: Faults,
        addresses: [&str; 2],
        buffer: usize,
        is_segmenting: bool,
    ) -> Self {
        let now = Instant::now();
        let [local, remote] = addresses.map(|address| address.parse().unwrap());
        Self {
            engines: [(); 2].map(|()| Engine::for_tests(buffer)),
            flows: [Flow::new(local, remote), Flow::new(remote, local)],
            now,
            faults,
            sent: 0,
            latency: Duration::from_micros(20),
            time_per_kilobyte: Duration::ZERO,
            busy_until: [now; 2],
            under_way: BinaryHeap::new(),
            outbox: Outbox::new(is_segmenting),
            rng,
        }
    }

    /// Sends what there is, and jumps to the next arrival or timer. False if there is none.
    pub fn step(&mut self) -> bool {
        (0..2).for_each(|end| self.transmit(end));
        let arrival = self.under_way.peek().map(|Reverse(packet)| packet.0);
        let Some(next) = self.engines.iter().filter_map(Engine::deadline).chain(arrival).min()
        else {
            return false;
        };
        self.now = self.now.max(next);
        while self.under_way.peek().is_some_and(|Reverse(packet)| packet.0 <= self.now) {
            let Reverse((.., end, position, bytes)) = self.under_way.pop().unwrap();
            let arrival = Arrival { flow: &self.flows[end], position, stamp: None };
            self.engines[end].receive(arrival, &bytes, self.now);
        }
        true
    }

    fn transmit(&mut self, end: usize) {
        self.engines[end].transport.release();
        let mut more = true;
        while more {
            more = self.engines[end].transmit(&mut self.outbox, self.now);
            let Outbox { bytes, batches, .. } = &self.outbox;
            let packets = batches
                .iter()
                .flat_map(|batch| (0..).zip(bytes[batch.bytes.clone()].chunks(batch.segment_len)));
            for (position, bytes) in
                packets.map(|(at, bytes)| (at, bytes.to_vec())).collect::<Vec<_>>()
            {
                self.carry(1 - end, position, bytes);
            }
            self.outbox.clear();
        }
    }

    fn carry(&mut self, to: usize, position: u16, mut bytes: Vec<u8>) {
        let Self { rng, faults, .. } = self;
        self.sent += 1;
        let sending = self.time_per_kilobyte * bytes.len() as u32 / 1000;
        self.busy_until[to] = self.busy_until[to].max(self.now) + sending;
        if rng.f32() < faults.corruption {
            let index = rng.usize(..bytes.len());
            bytes[index] ^= 1 << rng.u8(..8);
        }
        let copies =
            usize::from(rng.f32() >= faults.loss) + usize::from(rng.f32() < faults.duplication);
        for _ in 0..copies {
            let late = if rng.f32() < faults.delay { 1 << rng.u8(..14) } else { 0 };
            let arrival = self.busy_until[to] + self.latency + Duration::from_micros(late);
            self.under_way.push(Reverse((arrival, self.sent, to, position, bytes.clone())));
        }
    }
}
