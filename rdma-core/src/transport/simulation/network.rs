//! The link and the clock.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::buffer::Span;
use crate::transport::{
    Arrival, Engine, Flow, Packet, PairSettings, SendBatch, SendRequest, SocketBuffers,
};
use crate::wire::extensions::Features;
use crate::wire::icrc::Icrc;
use crate::work::{RawCompletion, WorkId};

/// One queue pair's completions.
pub type Completions = Rc<RefCell<VecDeque<RawCompletion>>>;

/// An engine's queue pairs share its output, so the network puts each one's number in its ids.
const NUMBER_SHIFT: u32 = 40;

/// What Linux gives a socket that asks for more, unless its limits have been raised.
const DEFAULT_BUFFER: usize = 425_984;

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

/// The way to each end. Packets from all other ends share it.
#[derive(Clone, Copy)]
pub struct SimulatedLink {
    /// The time that a packet takes from one end to the other, once it has been sent.
    pub latency: Duration,
    /// How long the link takes to send 1,000 bytes.
    pub time_per_kilobyte: Duration,
    /// A packet that would wait longer than this for its turn is dropped.
    pub queue: Duration,
    /// A late packet is late by up to this, with each power of two as likely as the next.
    pub lateness: Duration,
}

impl SimulatedLink {
    const SHORT: Self = Self {
        latency: Duration::from_micros(20),
        time_per_kilobyte: Duration::ZERO,
        queue: Duration::MAX,
        lateness: Duration::from_micros(8192),
    };

    /// Its queue holds one round trip's worth.
    pub fn new(round_trip: Duration, megabits_per_second: u32) -> Self {
        let time_per_kilobyte = Duration::from_millis(8) / megabits_per_second;
        Self {
            latency: round_trip / 2,
            time_per_kilobyte,
            queue: round_trip,
            lateness: round_trip / 8,
        }
    }

    /// Half of the links are short and have no limit of rate. The others have a round trip of up to
    /// 320 ms, at least 10 Mbit/s, and a queue of at least 4 ms.
    fn random(rng: &mut Rng) -> Self {
        if rng.bool() {
            return Self::SHORT;
        }
        let link = Self::new(Duration::from_micros(40 << rng.u8(..14)), 10 << rng.u8(..10));
        Self { queue: Duration::from_millis(4 << rng.u8(..6)), lateness: 4 * link.latency, ..link }
    }
}

/// A packet's time of arrival, a number that keeps ties in order, the ends that it goes from and to,
/// its position in its segmented send, and its bytes.
type InFlight = (Instant, u64, [usize; 2], u16, Vec<u8>);

/// End 1 is the server, and every other end is a client of it.
pub struct Network {
    pub engines: Vec<Engine>,
    addresses: Vec<SocketAddr>,
    pub buffers: SocketBuffers,
    pub now: Instant,
    pub faults: Faults,
    pub link: SimulatedLink,
    /// What the ends of new connections agree on.
    pub features: Features,
    /// How many packets the engines have sent, and how many bytes.
    pub sent: u64,
    pub sent_bytes: u64,
    /// When the link towards each end will have sent all that it has been given.
    busy_until: Vec<Instant>,
    under_way: BinaryHeap<Reverse<InFlight>>,
    /// The keys are an end and a queue pair's number.
    completions: HashMap<(usize, u64), Completions>,
    batch: SendBatch,
    rng: Rng,
}

impl Network {
    /// A random link between random kinds of address. A third of the time, the peers are of a
    /// version without extensions.
    pub fn random(mut rng: Rng) -> Self {
        let (mut network, faults) =
            (Self::new(rng.fork(), Faults::default()), Faults::random(&mut rng));
        (network.faults, network.link) = (faults, SimulatedLink::random(&mut rng));
        network.features = if rng.u8(..3) == 0 { Features::empty() } else { Features::all() };
        network
    }

    /// A short link with no limit of rate, between random kinds of address.
    pub fn new(mut rng: Rng, faults: Faults) -> Self {
        let (addresses, buffer) = [
            (["192.0.2.1:5000", "192.0.2.2:6000"], DEFAULT_BUFFER),
            (["[fd00::1]:5000", "[fd00::2]:6000"], DEFAULT_BUFFER),
            (["127.0.0.1:5000", "127.0.0.1:6000"], 8 << 20),
        ][rng.usize(..3)];
        let (addresses, is_segmenting) = (addresses.map(|it| it.parse().unwrap()), rng.bool());
        Self::with_addresses(rng, faults, addresses.into(), buffer, is_segmenting)
    }

    /// Hosts whose sockets have Linux's default buffers.
    pub fn between_hosts(count: u8, faults: Faults, link: SimulatedLink) -> Self {
        let addresses = (1..=count).map(|last| ([192, 0, 2, last], 5000).into()).collect();
        let network =
            Self::with_addresses(Rng::with_seed(0), faults, addresses, DEFAULT_BUFFER, true);
        Self { link, ..network }
    }

    fn with_addresses(
        rng: Rng,
        faults: Faults,
        addresses: Vec<SocketAddr>,
        buffer: usize,
        is_segmenting: bool,
    ) -> Self {
        let (now, buffers) = (Instant::now(), SocketBuffers { send: buffer, receive: buffer });
        Self {
            engines: addresses.iter().map(|_| Engine::new(buffers)).collect(),
            busy_until: vec![now; addresses.len()],
            addresses,
            buffers,
            now,
            faults,
            link: SimulatedLink::SHORT,
            features: Features::all(),
            sent: 0,
            sent_bytes: 0,
            under_way: BinaryHeap::new(),
            completions: HashMap::new(),
            batch: SendBatch::new(is_segmenting),
            rng,
        }
    }

    pub fn flow(&self, from: usize, to: usize) -> Flow {
        Flow::new(self.addresses[from], self.addresses[to])
    }

    pub fn add(&mut self, end: usize, settings: PairSettings) -> Completions {
        let completions = self.completions.entry((end, settings.local.number.into())).or_default();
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
        rc.post_receives(number, [(with_number(id, number), spans)], output);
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
        (0..self.engines.len()).for_each(|end| self.transmit(end));
        self.collect_completions();
        let arrival = self.under_way.peek().map(|Reverse(packet)| packet.0);
        let Some(next) = self.engines.iter().filter_map(Engine::deadline).chain(arrival).min()
        else {
            return false;
        };
        self.now = self.now.max(next);
        while self.under_way.peek().is_some_and(|Reverse(packet)| packet.0 <= self.now) {
            let Reverse((.., [from, to], position, bytes)) = self.under_way.pop().unwrap();
            self.deliver([from, to], position, &bytes);
        }
        self.collect_completions();
        true
    }

    pub fn deliver(&mut self, [from, to]: [usize; 2], position: u16, bytes: &[u8]) {
        let arrival = Arrival { flow: &self.flow(to, from), position, timestamp: None };
        let Some(packet) = Packet::parse(arrival, bytes, &mut Icrc::default()) else { return };
        let _ = self.engines[to].receive_unclaimed(&packet, self.now);
        let Engine { rc, output, .. } = &mut self.engines[to];
        std::mem::take(&mut output.resets).into_iter().for_each(|reset| rc.on_reset(reset, output));
    }

    fn transmit(&mut self, end: usize) {
        loop {
            self.engines[end].rc.flush_deferred();
            // The link's queue is in a router, so nothing stays in a socket's send buffer.
            self.engines[end].rc.send_buffer.set_used(0);
            self.engines[end].transmit(&mut self.batch, self.now);
            if self.batch.is_empty() && !self.engines[end].rc.has_deferred() {
                return;
            }
            self.batch.write_icrcs();
            let SendBatch { bytes, groups, .. } = &self.batch;
            let packets = groups.iter().flat_map(|group| {
                let to = self.addresses.iter().position(|&it| it == group.flow.remote).unwrap();
                let packets = (0..).zip(bytes[group.bytes.clone()].chunks(group.segment_len));
                packets.map(move |(position, bytes)| (to, position, bytes.to_vec()))
            });
            for (to, position, bytes) in packets.collect::<Vec<_>>() {
                self.carry([end, to], position, bytes);
            }
            self.batch.clear();
        }
    }

    fn carry(&mut self, ends @ [_, to]: [usize; 2], position: u16, mut bytes: Vec<u8>) {
        let Self { rng, faults, link, .. } = self;
        self.sent += 1;
        self.sent_bytes += bytes.len() as u64;
        // Without some chance in it, a full queue locks out the senders whose timing is unlucky.
        let sending = link.time_per_kilobyte * bytes.len() as u32 / 1000;
        let wait = self.busy_until[to] - self.now;
        if wait + 2 * sending > link.queue && wait + sending.mul_f32(2.0 * rng.f32()) > link.queue {
            return;
        }
        self.busy_until[to] = self.busy_until[to].max(self.now) + sending;
        if rng.f32() < faults.corruption {
            let index = rng.usize(..bytes.len());
            bytes[index] ^= 1 << rng.u8(..8);
        }
        let copies =
            usize::from(rng.f32() >= faults.loss) + usize::from(rng.f32() < faults.duplication);
        for _ in 0..copies {
            let late = if rng.f32() < faults.delay {
                link.lateness / (1 << rng.u8(..14))
            } else {
                Duration::ZERO
            };
            let arrival = self.busy_until[to] + link.latency + late;
            self.under_way.push(Reverse((arrival, self.sent, ends, position, bytes.clone())));
        }
    }
}

fn with_number(id: WorkId, number: u32) -> WorkId {
    WorkId(u64::from(number) << NUMBER_SHIFT | id.0)
}
