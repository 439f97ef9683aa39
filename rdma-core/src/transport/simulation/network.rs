//! The link and the clock.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::rc::Rc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::buffer::Span;
use crate::transport::{Arrival, Engine, Flow, Packet, PairSettings, SendBatch, SendRequest};
use crate::work::{RawCompletion, WorkId};

/// One queue pair's completions.
pub type Completions = Rc<RefCell<VecDeque<RawCompletion>>>;

/// An engine's queue pairs share its output, so the network puts each one's number in its ids.
const NUMBER_SHIFT: u32 = 40;

/// Each field is the chance that this happens to a packet.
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

/// A packet's time of arrival, a number that keeps ties in order, the end that it goes to, its
/// position in its segmented send, and its bytes.
type InFlight = (Instant, u64, usize, u16, Vec<u8>);

pub struct Network {
    pub engines: [Engine; 2],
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
    under_way: BinaryHeap<Reverse<InFlight>>,
    /// The keys are an end and a queue pair's number.
    completions: HashMap<(usize, u64), Completions>,
    batch: SendBatch,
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
            engines: [(); 2].map(|()| Engine::new(buffer)),
            flows: [Flow::new(local, remote), Flow::new(remote, local)],
            now,
            faults,
            sent: 0,
            latency: Duration::from_micros(20),
            time_per_kilobyte: Duration::ZERO,
            busy_until: [now; 2],
            under_way: BinaryHeap::new(),
            completions: HashMap::new(),
            batch: SendBatch::new(is_segmenting),
            rng,
        }
    }

    pub fn add(&mut self, end: usize, settings: PairSettings) -> Completions {
        let completions = self.completions.entry((end, settings.number.into())).or_default();
        self.engines[end].rc.add(settings);
        completions.clone()
    }

    pub fn post_send<I: IntoIterator<Item = Span>>(
        &mut self,
        end: usize,
        number: u32,
        requests: impl Iterator<Item = (SendRequest, I)>,
    ) {
        let Engine { rc, output, .. } = &mut self.engines[end];
        let requests = requests.map(|(request, spans)| {
            (SendRequest { id: with_number(request.id, number), ..request }, spans)
        });
        rc.post_send(number, requests, output);
    }

    pub fn post_receive(
        &mut self,
        end: usize,
        number: u32,
        id: WorkId,
        spans: impl IntoIterator<Item = Span>,
    ) {
        let Engine { rc, output, .. } = &mut self.engines[end];
        rc.post_receive(number, with_number(id, number), spans, output);
    }

    fn collect_completions(&mut self) {
        for (end, engine) in self.engines.iter_mut().enumerate() {
            for mut completion in engine.output.completions.drain(..) {
                let completions = &self.completions[&(end, completion.id.0 >> NUMBER_SHIFT)];
                completion.id.0 %= 1 << NUMBER_SHIFT;
                completions.borrow_mut().push_back(completion);
            }
        }
    }

    /// Sends what there is, and jumps to the next arrival or timer. Returns false if there is none.
    pub fn step(&mut self) -> bool {
        (0..2).for_each(|end| self.transmit(end));
        self.collect_completions();
        let arrival = self.under_way.peek().map(|Reverse(packet)| packet.0);
        let Some(next) = self.engines.iter().filter_map(Engine::deadline).chain(arrival).min()
        else {
            return false;
        };
        self.now = self.now.max(next);
        while self.under_way.peek().is_some_and(|Reverse(packet)| packet.0 <= self.now) {
            let Reverse((.., end, position, bytes)) = self.under_way.pop().unwrap();
            let arrival = Arrival { flow: &self.flows[end], position, timestamp: None };
            if let Some(packet) = Packet::parse(arrival, &bytes) {
                let _ = self.engines[end].receive(&packet, self.now);
            }
        }
        self.collect_completions();
        true
    }

    fn transmit(&mut self, end: usize) {
        self.engines[end].rc.flush_deferred();
        loop {
            self.engines[end].transmit(&mut self.batch, self.now);
            if self.batch.is_empty() {
                return;
            }
            self.batch.write_icrcs();
            let SendBatch { bytes, groups, .. } = &self.batch;
            let packets = groups
                .iter()
                .flat_map(|group| (0..).zip(bytes[group.bytes.clone()].chunks(group.segment_len)));
            for (position, bytes) in
                packets.map(|(at, bytes)| (at, bytes.to_vec())).collect::<Vec<_>>()
            {
                self.carry(1 - end, position, bytes);
            }
            self.batch.clear();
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

fn with_number(id: WorkId, number: u32) -> WorkId {
    WorkId(u64::from(number) << NUMBER_SHIFT | id.0)
}
