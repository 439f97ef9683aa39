//! Whatever the link does, each request takes effect once and in order, or fails rightly.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::for_each_seed;
use super::network::{Completions, Faults, Network};
use crate::buffer::{Access, Span};
use crate::transport::LocalSettings;
use crate::transport::{KeyTable, PairSettings, Retries, SendRequest};
use crate::wire::extensions::Extensions;
use crate::wire::roce::MASK_24;
use crate::work::{RawCompletion, RequestKind, Status, WorkId};

pub const PEER_TIMEOUT: Duration = Duration::from_secs(30);
pub const DEPTH: usize = 16;
const RECEIVE: u64 = 1 << 32;

/// One end's queue pair, and the memory that the test lends to it.
pub struct End {
    number: u32,
    completions: Completions,
    keys: Arc<KeyTable>,
    memory: Vec<Vec<u8>>,
}

impl End {
    pub fn lend(&mut self, bytes: Vec<u8>) -> Span {
        Span::lend(self.memory.push_mut(bytes))
    }

    /// Returns the memory with its remote key.
    pub fn expose(&mut self, bytes: Vec<u8>) -> (Span, u32) {
        let span = self.lend(bytes);
        (span, self.keys.expose(span, Access::all()))
    }

    fn next(&self) -> Option<RawCompletion> {
        self.completions.borrow_mut().pop_front()
    }
}

/// Joins a queue pair at each end. Half of the time, sequence numbers wrap soon.
fn connect(network: &mut Network, number: u32, rng: &mut Rng) -> [End; 2] {
    let psns =
        [(); 2].map(|()| if rng.bool() { MASK_24 - rng.u32(..40) } else { rng.u32(..MASK_24) });
    connect_with(network, (0, number), psns, 256 << rng.u8(..5), rng.u8(1..=16))
}

/// Joins a queue pair at end `client` to one at end 1.
pub fn connect_with(
    network: &mut Network,
    (client, number): (usize, u32),
    psns: [u32; 2],
    mtu: usize,
    read_depth: u8,
) -> [End; 2] {
    [[client, 1], [1, client]].map(|[from, to]| {
        let end = usize::from(from == 1);
        let keys = Arc::<KeyTable>::default();
        let settings = PairSettings {
            local: LocalSettings {
                peer_timeout: PEER_TIMEOUT,
                keys: keys.clone(),
                ..LocalSettings::for_tests(number, DEPTH)
            },
            flow: network.flow(from, to),
            remote_number: number,
            send_psn: psns[end],
            receive_psn: psns[1 - end],
            mtu,
            read_depth,
            retries: Retries { rnr_timer: 10, ..Retries::default() },
            peer: Extensions { features: network.features, ..Extensions::default() },
        };
        let completions = network.add(from, settings);
        End { number, completions, keys, memory: Vec::new() }
    })
}

pub fn work(id: u64, kind: RequestKind, (memory, remote_key): (Span, u32)) -> SendRequest {
    let remote_address = memory.address();
    SendRequest {
        id: WorkId(id),
        signalled: true,
        // Some are fenced, to show that a fence never stalls, whatever is lost.
        fenced: id % 5 == 4,
        kind,
        remote_address,
        remote_key,
        immediate: None,
        operands: [0; 2],
    }
}

/// A request, and the bytes that must be at `destination` once it has completed.
struct Planned {
    work: SendRequest,
    local: Span,
    destination: Span,
    bytes: Vec<u8>,
}

/// The requests from one end to the other, and how far they have got.
struct Direction {
    plan: Vec<Planned>,
    posted: usize,
    completed: usize,
    /// The requests that need a receive, which is not posted yet or has not completed.
    unposted: VecDeque<usize>,
    awaited: VecDeque<usize>,
}

impl Direction {
    fn new(from: &mut End, to: &mut End, rng: &mut Rng) -> Self {
        // Each atomic operation must find what the one before it left.
        let (word, mut value) = (to.expose(vec![0; 8]), 0u64);
        let planned = |id| {
            if rng.u8(..4) == 0 {
                let (operand, guess) = (rng.u64(..), value ^ rng.u64(..2));
                let (kind, operands, new) = match rng.bool() {
                    true => (RequestKind::FetchAdd, [operand, 0], value.wrapping_add(operand)),
                    false if guess == value => {
                        (RequestKind::CompareSwap, [guess, operand], operand)
                    }
                    false => (RequestKind::CompareSwap, [guess, operand], value),
                };
                let bytes = std::mem::replace(&mut value, new).to_ne_bytes().to_vec();
                let (work, local) =
                    (SendRequest { operands, ..work(id, kind, word) }, from.lend(vec![0; 8]));
                return Planned { work, local, destination: local, bytes };
            }
            let mut bytes = vec![0; rng.usize(..1 << 15) >> rng.u8(..16)];
            rng.fill(&mut bytes);
            let kind = [RequestKind::Send, RequestKind::Write, RequestKind::Read][rng.usize(..3)];
            let (blank, read) = (vec![0; bytes.len()], kind == RequestKind::Read);
            let (near, far) = if read { (blank, bytes.clone()) } else { (bytes.clone(), blank) };
            let (local, remote) = (from.lend(near), to.expose(far));
            let immediate = (!read && rng.bool()).then(|| rng.u32(..));
            let work = SendRequest { immediate, ..work(id, kind, remote) };
            Planned { work, local, destination: if read { local } else { remote.0 }, bytes }
        };
        let plan: Vec<_> = (0..24).map(planned).collect();
        let needs_receive = |&id: &usize| {
            plan[id].work.kind == RequestKind::Send || plan[id].work.immediate.is_some()
        };
        let unposted = (0..plan.len()).filter(needs_receive).collect();
        Self { plan, posted: 0, completed: 0, unposted, awaited: VecDeque::new() }
    }

    /// Posts at a random pace, so that the receiver is often not ready.
    fn post(&mut self, network: &mut Network, from: usize, number: u32, rng: &mut Rng) {
        let mut halves = |span: Span| {
            let cut = rng.usize(..=span.len());
            [span.get(0, cut).unwrap(), span.get(cut, span.len() - cut).unwrap()]
        };
        let room = (DEPTH + self.completed).min(self.plan.len()) - self.posted;
        let batch: Vec<_> = self.plan[self.posted..][..room]
            .iter()
            .map(|next| (next.work, halves(next.local)))
            .collect();
        let receive = self.unposted.front().map(|&id| (id, halves(self.plan[id].destination)));
        if rng.u8(..3) == 0 {
            let count = rng.usize(..=room);
            network.post_send(from, number, batch.into_iter().take(count));
            self.posted += count;
        }
        if let Some((id, spans)) = receive.filter(|_| self.awaited.len() < DEPTH && rng.bool()) {
            network.post_receive(1 - from, number, WorkId(RECEIVE | id as u64), spans);
            self.awaited.extend(self.unposted.pop_front());
        }
    }

    fn check(&mut self, completion: RawCompletion) {
        let report = completion.report;
        assert_eq!(report.status(), Status::SUCCESS);
        let id = (completion.id.0 % RECEIVE) as usize;
        let Planned { work, destination, bytes, .. } = &self.plan[id];
        assert!(destination.to_vec() == *bytes, "request {id} has the wrong bytes");
        if completion.id.0 < RECEIVE {
            assert_eq!(id, self.completed);
            self.completed += 1;
        } else {
            assert_eq!(Some(id), self.awaited.pop_front());
            let expected = (bytes.len() as u32, work.immediate, work.kind == RequestKind::Write);
            assert_eq!((report.len, report.immediate(), report.is_remote_write()), expected);
        }
    }

    fn is_done(&self) -> bool {
        self.completed == self.plan.len() && self.unposted.is_empty() && self.awaited.is_empty()
    }

    fn can_post(&self) -> bool {
        self.posted < self.plan.len().min(self.completed + DEPTH)
    }
}

#[test]
fn every_request_takes_effect_once_and_in_order() {
    for_each_seed(150, |mut rng| {
        let mut network = Network::random(rng.fork());
        let connection = |number| {
            let [mut near, mut far] = connect(&mut network, number, &mut rng);
            let directions = [
                Direction::new(&mut near, &mut far, &mut rng),
                Direction::new(&mut far, &mut near, &mut rng),
            ];
            ([near, far], directions)
        };
        let mut connections: Vec<_> = (2..4).map(connection).collect();
        let start = network.now;
        while connections.iter().any(|(_, directions)| !directions.iter().all(Direction::is_done)) {
            for (ends, directions) in &mut connections {
                (0..2).for_each(|from| {
                    directions[from].post(&mut network, from, ends[from].number, &mut rng)
                });
            }
            let may_post =
                connections.iter().flat_map(|(_, directions)| directions).any(Direction::can_post);
            assert!(network.step() || may_post, "nothing more will happen");
            assert!(network.now - start < 10 * PEER_TIMEOUT, "no end in sight");
            for (ends, directions) in &mut connections {
                for (at, end) in ends.iter().enumerate() {
                    while let Some(completion) = end.next() {
                        directions[if completion.id.0 < RECEIVE { at } else { 1 - at }]
                            .check(completion);
                    }
                }
            }
        }
        // Stragglers must not write again what the application has since changed.
        let plans = || {
            connections
                .iter()
                .flat_map(|(_, directions)| directions)
                .flat_map(|direction| &direction.plan)
        };
        plans().for_each(|planned| planned.destination.write(&vec![0xee; planned.bytes.len()]));
        while network.step() {}
        assert!(
            plans().all(|planned| planned.destination.to_vec().iter().all(|&byte| byte == 0xee))
        );
        assert!(connections.iter().flat_map(|(ends, _)| ends).all(|end| end.next().is_none()));
    });
}

pub fn statuses(end: &End) -> Vec<Status> {
    std::iter::from_fn(|| end.next()).map(|completion| completion.report.status()).collect()
}

#[test]
fn a_refused_request_gives_its_cause_and_flushes_what_follows() {
    for_each_seed(150, |mut rng| {
        let mut network = Network::random(rng.fork());
        let [mut near, mut far] = connect(&mut network, 2, &mut rng);
        let (source, first, guarded) =
            (near.lend(vec![1; 5000]), far.expose(vec![0; 5000]), far.expose(vec![0; 5000]));
        let kind = [RequestKind::Write, RequestKind::Read, RequestKind::Send][rng.usize(..3)];
        let mut bad = work(1, kind, guarded);
        if rng.bool() {
            bad.remote_key ^= 1
        } else {
            bad.remote_address += 1
        }
        network.post_receive(1, 2, WorkId(RECEIVE), [far.lend(vec![0; 4999])]);
        let works = [work(0, RequestKind::Write, first), bad, work(2, RequestKind::Write, guarded)];
        network.post_send(0, 2, works.into_iter().map(|work| (work, [source])));
        while network.step() {}

        let (at_sender, at_receiver) = match kind {
            RequestKind::Send => (Status::REMOTE_INVALID_REQUEST, Status::LOCAL_LENGTH_ERROR),
            _ => (Status::REMOTE_ACCESS_ERROR, Status::FLUSHED),
        };
        assert_eq!(statuses(&near), [Status::SUCCESS, at_sender, Status::FLUSHED]);
        assert_eq!(statuses(&far), [at_receiver]);
        assert_eq!((first.0.to_vec(), guarded.0.to_vec()), (vec![1; 5000], vec![0; 5000]));
    });
}

#[test]
fn writes_to_known_memory_land_in_order_and_one_past_its_end_changes_nothing() {
    const LEN: usize = 30_000;
    for_each_seed(150, |mut rng| {
        let mut network = Network::random(rng.fork());
        let [mut near, mut far] = connect(&mut network, 2, &mut rng);
        let (target, mut expected) = (far.expose(vec![0; LEN]), vec![0; LEN]);
        let mut write = |network: &mut Network, near: &mut End, offset: usize, len: usize| {
            let mut bytes = vec![0; len];
            rng.fill(&mut bytes);
            if let Some(part) = expected.get_mut(offset..offset + len) {
                part.copy_from_slice(&bytes);
            }
            let mut work = work(0, RequestKind::Write, target);
            work.remote_address += offset as u64;
            let request = (work, [near.lend(bytes)]);
            network.post_send(0, 2, [request].into_iter());
        };
        write(&mut network, &mut near, 0, 1);
        write(&mut network, &mut near, LEN - 1, 1);
        while network.step() {}
        for (offset, len) in [(0, LEN), (3, 8193), (5000, 12_288), (LEN - 9000, 9000), (1, LEN)] {
            write(&mut network, &mut near, offset, len);
        }
        while network.step() {}
        let refusal = [Status::REMOTE_ACCESS_ERROR];
        assert_eq!(statuses(&near), [&[Status::SUCCESS; 6][..], &refusal].concat());
        assert!(target.0.to_vec() == expected);
    });
}

#[test]
fn a_silent_peer_is_given_up_after_the_peer_timeout_and_few_packets() {
    let mut rng = Rng::with_seed(0);
    let mut network = Network::new(rng.fork(), Faults { loss: 1.0, ..Faults::default() });
    let ([mut near, _], start) = (connect(&mut network, 2, &mut rng), network.now);
    let source = near.lend(vec![0; 8]);
    let works = [0, 1].map(|id| (work(id, RequestKind::Send, (source, 0)), [source]));
    network.post_send(0, 2, works.into_iter());
    while network.step() {}
    assert_eq!(statuses(&near), [Status::RETRY_EXCEEDED, Status::FLUSHED]);
    assert!((PEER_TIMEOUT..PEER_TIMEOUT * 9 / 8).contains(&(network.now - start)));
    assert!(network.sent < 30);
}

#[test]
fn a_receiver_that_was_not_ready_is_served_as_soon_as_it_is() {
    let mut rng = Rng::with_seed(0);
    let mut network = Network::new(rng.fork(), Faults::default());
    let ([mut near, mut far], start) = (connect(&mut network, 2, &mut rng), network.now);
    let source = near.lend(vec![0; 8]);
    network.post_send(0, 2, [(work(0, RequestKind::Send, (source, 0)), [source])].into_iter());
    while network.now - start < 2 * PEER_TIMEOUT {
        assert!(network.step());
    }
    network.post_receive(1, 2, WorkId(RECEIVE), [far.lend(vec![0; 8])]);
    let posted = network.now;
    while near.completions.borrow().is_empty() {
        network.step();
    }
    assert_eq!(statuses(&near), [Status::SUCCESS]);
    assert!(network.now - posted < Duration::from_millis(1), "{:?}", network.now - posted);
}

#[test]
fn a_stream_of_reads_repairs_light_loss_with_few_timeouts() {
    const READS: usize = 1000;
    let mut rng = Rng::with_seed(0);
    let mut network = Network::new(rng.fork(), Faults { loss: 0.01, ..Faults::default() });
    let [mut near, mut far] = connect(&mut network, 2, &mut rng);
    let read =
        (work(0, RequestKind::Read, far.expose(vec![7; 1 << 16])), [near.lend(vec![0; 1 << 16])]);
    let (mut posted, mut completed, mut timeouts) = (0, 0, 0);
    while completed < READS {
        let room = completed + DEPTH - posted;
        network.post_send(0, 2, std::iter::repeat_n(read, room));
        posted += room;
        let before = network.now;
        assert!(network.step());
        timeouts += usize::from(network.now - before > Duration::from_millis(1));
        completed += statuses(&near).iter().inspect(|&&s| assert_eq!(s, Status::SUCCESS)).count();
    }
    assert!(timeouts < 15, "{timeouts} timeouts in {} packets", network.sent);
}
