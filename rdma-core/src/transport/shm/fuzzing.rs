//! Two ends of a link that do what a fuzzer's bytes say, while those bytes also scribble on the rings.
//!
//! Whatever is scribbled, each request completes once and guarded memory stays as it is. If nothing
//! is, every message also arrives whole, in order and on its own channel, and every send ends.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::test_memory::{Scribble, TestMemory};
use super::{Engine, Handshake, PairSettings, RingMemory};
use crate::buffer::{Access, Span};
use crate::sync::lock;
use crate::sync::primitive::Ordering;
use crate::transport::LocalSettings;
use crate::transport::script::Script;
use crate::transport::{Fault, KeyTable, SendRequest, SharedReceiveQueue};
use crate::wire::shm::Header;
use crate::work::{Reason, RequestKind, Status, WorkId};

type Memory = TestMemory<128>;

/// The first channel has receives of its own, and the others share theirs.
const CHANNELS: u32 = 3;
const DEPTH: usize = 8;
const MAX_MESSAGE: usize = 2 * Memory::CAPACITY;
const FILLING: u8 = 0xa5;

struct End {
    engine: Engine<Memory>,
    incoming: Memory,
    shared_receives: SharedReceiveQueue,
    regions: Vec<(Span, u32)>,
    keys: Arc<KeyTable>,
    /// The requests that have yet to complete, each with its buffer if it is a receive.
    pending: BTreeMap<u64, Option<Span>>,
    /// For each channel, what the peer has posted that will take a receive here. A WRITE has no bytes.
    expected: [VecDeque<Option<Vec<u8>>>; CHANNELS as usize],
}

#[derive(Default)]
struct Harness {
    ends: Vec<End>,
    /// Each buffer is an allocation of its own, so that a sanitiser sees any overrun.
    memory: Vec<Vec<u8>>,
    /// The memory that nothing may write to, and what it holds.
    constant: Vec<(Span, Vec<u8>)>,
    is_corrupt: bool,
}

pub(crate) fn run(input: &[u8]) {
    let (mut script, mut harness) = (Script(input), Harness::connected());
    let is_hostile = script.byte() % 2 == 1;
    while !script.0.is_empty() {
        let (side, channel) = (usize::from(script.byte() % 2), u32::from(script.byte()) % CHANNELS);
        let end = &mut harness.ends[side];
        match script.byte() % 32 {
            0..=9 => harness.post_send(side, channel, &mut script),
            10..=14 => harness.post_receive(side, channel),
            15 if script.byte() > 200 => end.engine.fail(channel, Fault::flush(Reason::Unstated)),
            16 => end.engine.on_silence(Duration::ZERO),
            17 => _ = end.engine.settle(),
            18..=21 if is_hostile => harness.scribble(side, &mut script),
            _ => harness.progress(side),
        }
        harness.take_output(side);
    }
    harness.finish();
}

impl Harness {
    fn connected() -> Self {
        let (mut harness, rings) = (Self::default(), [Memory::new(), Memory::new()]);
        for side in [0, 1] {
            let (keys, mut regions) = (Arc::<KeyTable>::default(), Vec::new());
            for access in [Access::all(), Access::WRITE, Access::READ, Access::empty()] {
                let span =
                    harness.lend(vec![FILLING; MAX_MESSAGE], !access.contains(Access::WRITE));
                regions.push((span, keys.expose(span, access)));
            }
            harness.ends.push(End {
                engine: Engine::new(rings[side].clone(), rings[1 - side].clone()),
                incoming: rings[side].clone(),
                shared_receives: SharedReceiveQueue::new(DEPTH, 1),
                regions,
                keys,
                pending: BTreeMap::new(),
                expected: Default::default(),
            });
        }
        for channel in 0..CHANNELS {
            let settings = harness.ends[0].settings(channel);
            harness.ends[0].engine.join(settings, (channel, 0));
        }
        [0, 1, 1, 0].into_iter().for_each(|side| harness.progress(side));
        harness
    }

    fn lend(&mut self, bytes: Vec<u8>, is_constant: bool) -> Span {
        let span = Span::lend(self.memory.push_mut(bytes));
        self.constant.extend(is_constant.then(|| (span, span.to_vec())));
        span
    }

    fn post_send(&mut self, side: usize, channel: u32, script: &mut Script<'_>) {
        use RequestKind::{CompareSwap, FetchAdd, Read, Send, Write};
        let id = WorkId(self.memory.len() as u64);
        let kind = script.pick(&[Send, Send, Write, Read, FetchAdd, CompareSwap]);
        let lens = [MAX_MESSAGE / 2; 2].map(|most| script.number() as usize % most);
        let lens = if kind.is_atomic() { [8, 0] } else { lens };
        let bytes = |len| Vec::from_iter((0..len).map(|at| (at as u64 * 7 + id.0) as u8));
        let spans = lens.map(|len| self.lend(bytes(len), !kind.fetches()));
        // A refused request ends its channel, so most requests are made valid.
        let is_wild = script.byte() > 240;
        let peer = &mut self.ends[1 - side];
        let (region, remote_key) = peer.regions[if is_wild { id.0 as usize % 4 } else { 0 }];
        let request = SendRequest {
            id,
            signalled: true,
            fenced: id.0.is_multiple_of(3),
            kind,
            remote_address: region.address().wrapping_add(u64::from(is_wild) * script.number()),
            remote_key,
            immediate: script.pick(&[None, Some(1)]).filter(|_| !kind.fetches()),
            operands: [1, 2],
        };
        if kind == Send || request.immediate.is_some() {
            let message = (kind == Send).then(|| spans.map(Span::to_vec).concat());
            peer.expected[channel as usize].push_back(message);
        }
        self.ends[side].pending.insert(id.0, None);
        self.ends[side].engine.post_send(channel, [(request, spans.into_iter())].into_iter());
    }

    fn post_receive(&mut self, side: usize, channel: u32) {
        let id = WorkId(self.memory.len() as u64);
        let (span, end) = (self.lend(vec![0; MAX_MESSAGE], false), &mut self.ends[side]);
        end.pending.insert(id.0, Some(span));
        match channel {
            0 => end.engine.post_receives(channel, [(id, [span])].into_iter()),
            _ => _ = end.shared_receives.post(id, [span]),
        }
    }

    /// Forges the next record's header, or overwrites any word in the midst of later accesses.
    fn scribble(&mut self, side: usize, script: &mut Script<'_>) {
        self.is_corrupt = true;
        let End { engine, incoming, regions, .. } = &self.ends[side];
        let next = engine.watched_offset();
        if script.byte().is_multiple_of(2) {
            let offset = script.pick(&[next, next, Memory::CONSUMED, Memory::IS_ASLEEP]);
            let offset = offset + 8 * script.pick(&[0, 0, 1, 2, 3, 4, 8, 20]);
            let (delay, value) = (script.byte(), script.number());
            *lock(&incoming.scribble) = Some(Scribble { delay, offset, value });
            return;
        }
        let (region, key) = script.pick(regions);
        let header = Header {
            kind: script.byte() % 17,
            flags: script.byte(),
            len: script.number() as u16,
            channel: (script.byte() % 5).into(),
            immediate: script.number() as u32,
            remaining: script.number() as u32,
            address: region.address().wrapping_add(script.number()),
            key,
            executed: script.number() as u16,
            receives: script.number() as u16,
        };
        for (index, word) in header.to_words().into_iter().enumerate() {
            incoming.store(next + 8 * index, word, Ordering::Relaxed);
        }
    }

    fn progress(&mut self, side: usize) {
        let engine = &mut self.ends[side].engine;
        let received = engine.receive();
        engine.resume_starved();
        if let Err(violation) = received.and_then(|()| engine.transmit()) {
            assert!(self.is_corrupt, "{violation:?}");
            engine.end(Reason::PeerCorrupt);
        }
        self.take_output(side);
    }

    fn take_output(&mut self, side: usize) {
        let end = &mut self.ends[side];
        for handshake in std::mem::take(&mut end.engine.handshakes) {
            match handshake {
                Handshake::Requested { channel, .. } if !self.is_corrupt => {
                    assert!(end.engine.accept(channel, end.settings(channel), 0));
                }
                Handshake::Requested { channel, .. } => end.engine.refuse(channel),
                Handshake::Answered { is_accepted, .. } => assert!(is_accepted),
            }
        }
        for completion in end.engine.output.completions.drain(..) {
            let buffer = end.pending.remove(&completion.id.0).expect("a request completed twice");
            let report = completion.report;
            if let Some(buffer) = buffer.filter(|_| report.status() == Status::SUCCESS)
                && !self.is_corrupt
            {
                let expected = end.expected[report.number() as usize].pop_front();
                let received = &buffer.to_vec()[..report.len as usize];
                assert!(expected.expect("a message was repeated").is_none_or(|it| it == received));
            }
        }
    }

    fn finish(mut self) {
        let is_sending = |end: &End| end.pending.values().any(Option::is_none);
        let mut stalls = 0;
        while !self.is_corrupt && self.ends.iter().any(is_sending) {
            let before = self.ends[0].engine.progress();
            [0, 1].into_iter().for_each(|side| self.progress(side));
            stalls = if self.ends[0].engine.progress() == before { stalls + 1 } else { 0 };
            assert!(stalls < 4, "a send never ends, although there are receives");
            for (side, channel) in [(0, 0), (0, 1), (1, 0), (1, 1)].repeat(stalls.min(1)) {
                self.post_receive(side, channel);
            }
        }
        for side in [0, 1] {
            let End { engine, shared_receives, .. } = &mut self.ends[side];
            (0..CHANNELS).for_each(|channel| engine.remove(channel));
            let mut unused = shared_receives.close().expect("it is closed once");
            engine.output.completions.extend(unused.flush(Status::FLUSHED, Reason::Unstated));
            self.take_output(side);
            assert!(self.ends[side].pending.is_empty(), "a request never completed");
            assert!(!self.ends[side].engine.is_busy());
        }
        let is_intact = |(span, bytes): &(Span, Vec<u8>)| span.to_vec() == *bytes;
        assert!(self.constant.iter().all(is_intact), "memory changed without permission");
    }
}

impl End {
    fn settings(&self, channel: u32) -> PairSettings {
        let local = LocalSettings {
            keys: self.keys.clone(),
            shared_receives: (channel > 0).then(|| self.shared_receives.for_queue_pair()),
            ..LocalSettings::for_tests(channel, DEPTH)
        };
        PairSettings { local, first_psn: 0, read_depth: 2, is_managed: true }
    }
}
