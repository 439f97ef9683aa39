//! The sending half of a reliable connection (IBTA volume 1, 9.7): go-back-N.
//!
//! Packets are numbered from 0 without wrapping; only the wire sees 24-bit sequence numbers.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::queue_pair::{Fault, PairSettings, distance};
use super::recovery::{Timeout, Window};
use super::write_bounds::Accepted;
use crate::buffer::Span;
use crate::transport::scatter_gather::{Extent, SpanQueue};
use crate::transport::stats::{Setback, Setbacks};
use crate::transport::{Outbox, Sink};
use crate::wire::roce::{
    AtomicEth, Header, MASK_24, Nak, Operation, Position, Reth, Syndrome, rnr_delay,
};
use crate::work::{RawCompletion, Reason, RequestKind, Status, WorkId};

/// A long message asks for an acknowledgement this often, to keep the window moving.
const ACK_INTERVAL: u64 = 16;
/// The most that repeated receiver-not-ready answers stretch the wait to.
const MAX_RNR_BACKOFF: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub(crate) struct SendWork {
    pub id: WorkId,
    pub signalled: bool,
    /// It starts only once every earlier READ and atomic operation has been answered.
    pub fenced: bool,
    pub kind: RequestKind,
    pub remote_address: u64,
    pub remote_key: u32,
    pub immediate: Option<u32>,
    /// Of an atomic operation: what is added or expected, and what is swapped in.
    pub operands: [u64; 2],
}

struct Job {
    work: SendWork,
    data: Extent,
    /// Its packets, or for a READ those of the response.
    first: u64,
    end: u64,
    /// How many earlier jobs used up one of the peer's receives.
    rank: u64,
    /// A WRITE that goes as one WRITE for each packet. See [`Accepted`].
    is_sliced: bool,
}

impl Job {
    fn needs_receive(&self) -> bool {
        self.work.kind == RequestKind::Send || self.work.immediate.is_some()
    }

    /// The offset and length of the bytes that packets `from` to `to` carry.
    fn bytes(&self, from: u64, to: u64, mtu: usize) -> (usize, usize) {
        let offset = |packet| ((packet - self.first) as usize * mtu).min(self.data.len);
        (offset(from), offset(to) - offset(from))
    }

    fn atomic(&self) -> Operation {
        let SendWork { kind, remote_address, remote_key, operands: [first, second], .. } =
            self.work;
        let swaps = kind == RequestKind::CompareSwap;
        let (swap_or_add, compare) = if swaps { (second, first) } else { (first, 0) };
        let operands = AtomicEth {
            address: remote_address.into(),
            key: remote_key.into(),
            swap_or_add: swap_or_add.into(),
            compare: compare.into(),
        };
        Operation::Atomic { swaps, operands }
    }

    fn reth(&self, (offset, len): (usize, usize)) -> Reth {
        Reth {
            address: self.work.remote_address.wrapping_add(offset as u64).into(),
            key: self.work.remote_key.into(),
            len: (len as u32).into(),
        }
    }
}

/// Why [`Requester::transmit`] stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stop {
    /// Only a post, an answer or a timer can change anything.
    Idle,
    Allowance,
    OutboxFull,
}

pub(crate) struct Requester {
    jobs: VecDeque<Job>,
    spans: SpanQueue,
    /// The job that `next` is in.
    cursor: usize,
    /// The oldest unacknowledged packet, the next to send, the first never sent, and the first
    /// not posted.
    oldest: u64,
    next: u64,
    fresh: u64,
    end: u64,
    /// Where each READ or atomic request in flight ends.
    reads: VecDeque<u64>,
    /// A READ is asked for in pieces of this many packets, since nothing else paces the response.
    pub read_piece: u64,
    accepted: Accepted,
    ranks: u64,
    /// Jobs ranked below this will find a receive, by the peer's credits (9.7.7.2).
    rank_limit: Option<u64>,
    window: Window,
    timeout: Timeout,
    timed_packet: Option<(u64, Instant)>,
    /// The window has shrunk for losses before this packet.
    recovery_end: u64,
    /// A gap in READ responses has been acted on, and its stragglers mean nothing new.
    rewound: bool,
    rnr_streak: u32,
    paused: bool,
    setbacks: Arc<Setbacks>,
    pub deadline: Option<Instant>,
}

impl Requester {
    pub fn new(settings: &PairSettings, read_piece: u64) -> Self {
        Self {
            jobs: VecDeque::with_capacity(settings.send_depth),
            spans: SpanQueue::new(settings.send_depth * settings.max_segments),
            cursor: 0,
            oldest: 0,
            next: 0,
            fresh: 0,
            end: 0,
            reads: VecDeque::with_capacity(settings.reads_issued.into()),
            read_piece,
            accepted: Accepted::default(),
            ranks: 0,
            rank_limit: None,
            window: Window::new(),
            timeout: Timeout::new(settings.patience, settings.retries.on_timeout),
            timed_packet: None,
            recovery_end: 0,
            rewound: false,
            rnr_streak: 0,
            paused: false,
            setbacks: settings.setbacks.clone(),
            deadline: None,
        }
    }

    #[inline]
    pub fn post(&mut self, work: SendWork, spans: impl IntoIterator<Item = Span>, mtu: usize) {
        let data = self.spans.push(spans);
        let end = self.end + data.len.div_ceil(mtu).max(1) as u64;
        let is_plain_write = work.kind == RequestKind::Write && work.immediate.is_none();
        let is_sliced = data.len > mtu && is_plain_write && self.accepted.covers(&work, data.len);
        let job = Job { work, data, first: self.end, end, rank: self.ranks, is_sliced };
        self.end = end;
        self.ranks += u64::from(job.needs_receive());
        self.jobs.push_back(job);
    }

    pub fn in_flight(&self) -> u64 {
        self.next - self.oldest
    }

    pub fn unsent(&self) -> u64 {
        self.end - self.next
    }

    /// After a timeout, one packet at a time goes out until the peer answers.
    pub fn is_probing(&self) -> bool {
        self.timeout.has_expired()
    }

    /// Sends what the window, the peer's credits and `allowance` (in packets) permit.
    pub fn transmit(
        &mut self,
        settings: &PairSettings,
        mut allowance: u64,
        outbox: &mut Outbox,
        now: Instant,
    ) -> Stop {
        let (mtu, window) = (settings.mtu, if self.is_probing() { 1 } else { self.window.size() });
        while let Some(job) = self.jobs.get(self.cursor).filter(|_| !self.paused) {
            let (in_flight, first) = (self.in_flight(), self.next == job.first);
            let read = job.work.kind.fetches();
            // Pieces keep their bounds when asked for again, so the peer sees duplicates.
            let piece =
                if read { self.read_piece - (self.next - job.first) % self.read_piece } else { 1 };
            let end = job.end.min(self.next + piece);
            let packets = end - self.next;
            let no_credit = first
                && job.needs_receive()
                && self.rank_limit.is_some_and(|limit| job.rank >= limit);
            let no_read = read && self.reads.len() >= settings.reads_issued.into();
            let is_fenced = first && job.work.fenced && !self.reads.is_empty();
            // Only a second request shows, before a timeout, that the first or its last answer
            // was lost.
            let is_second_read = read && self.reads.len() == 1 && !self.is_probing();
            let no_window = in_flight + packets > window && !is_second_read;
            // With nothing in flight no answer is coming, so go on regardless.
            if in_flight > 0 && (no_window || no_credit || no_read || is_fenced) {
                break;
            } else if packets > allowance {
                return Stop::Allowance;
            } else if outbox.is_full() {
                return Stop::OutboxFull;
            }
            allowance -= packets;

            let (last, (offset, len)) = (end == job.end, job.bytes(self.next, end, mtu));
            let immediate = job.work.immediate.filter(|_| last);
            let (operation, len) = match job.work.kind {
                RequestKind::Read => (Operation::Read(job.reth((offset, len))), 0),
                RequestKind::FetchAdd | RequestKind::CompareSwap => (job.atomic(), 0),
                RequestKind::Write if job.is_sliced => {
                    let target = Some(job.reth((offset, len)));
                    (Operation::Write { target, last: true, immediate }, len)
                }
                RequestKind::Write => {
                    let target = first.then(|| job.reth((0, job.data.len)));
                    (Operation::Write { target, last, immediate }, len)
                }
                _ => (Operation::Send { position: Position { first, last }, immediate }, len),
            };
            let stalls = in_flight + packets >= window || allowance == 0;
            let ack_request = last || read || stalls || end % ACK_INTERVAL == 0;
            let psn = settings.send_psn.wrapping_add(self.next as u32) & MASK_24;
            let header =
                Header { destination: settings.remote_number, psn, ack_request, operation };
            outbox.push(&settings.flow, &header, len, self.spans.parts(job.data, offset, len));

            if read {
                self.reads.push_back(end);
            }
            if ack_request && self.next >= self.fresh {
                self.timed_packet.get_or_insert((self.next, now));
            }
            self.cursor += usize::from(last);
            (self.next, self.fresh) = (end, self.fresh.max(end));
            self.deadline.get_or_insert_with(|| now + self.timeout.duration());
        }
        Stop::Idle
    }

    /// The packet that `psn` names, if it is one from `oldest - 1` to the last sent, plus one.
    fn successor_of(&self, psn: u32, settings: &PairSettings) -> Option<u64> {
        let ahead = distance(settings.send_psn.wrapping_add(self.oldest as u32), psn) + 1;
        u64::try_from(ahead).ok().map(|ahead| self.oldest + ahead).filter(|&end| end <= self.fresh)
    }

    pub fn on_acknowledge(
        &mut self,
        settings: &PairSettings,
        (psn, syndrome): (u32, Syndrome),
        sink: &impl Sink,
        now: Instant,
    ) -> Result<(), Fault> {
        let Some(end) = self.successor_of(psn, settings) else { return Ok(()) };
        if let Syndrome::Ack { credits } = syndrome {
            if self.acknowledge(end, sink, now) {
                self.take_credits(credits);
            }
            return Ok(());
        }
        // A negative answer is about its own packet, and acknowledges those before it.
        if end == self.oldest {
            return Ok(());
        }
        let reached = self.acknowledge(end - 1, sink, now);
        match syndrome {
            Syndrome::NotReady { timer } if reached && !self.paused => {
                self.pause(rnr_delay(timer), settings.retries.on_not_ready, now)?
            }
            Syndrome::Nak(Nak::SEQUENCE) if reached && !self.paused => self.recover(),
            Syndrome::Nak(Nak::SEQUENCE) | Syndrome::NotReady { .. } | Syndrome::Ack { .. } => {}
            Syndrome::Nak(Nak::INVALID_REQUEST) => {
                return Err(Fault::send(Status::REMOTE_INVALID_REQUEST));
            }
            Syndrome::Nak(Nak::ACCESS) => return Err(Fault::send(Status::REMOTE_ACCESS_ERROR)),
            Syndrome::Nak(_) => return Err(Fault::send(Status::REMOTE_OPERATION_ERROR)),
        }
        Ok(())
    }

    /// Takes a packet of a READ's response, or the word that an atomic operation found.
    pub fn on_response(
        &mut self,
        settings: &PairSettings,
        (psn, payload, is_atomic): (u32, &[u8], bool),
        sink: &impl Sink,
        now: Instant,
    ) -> Result<(), Fault> {
        let Some(end) = self.successor_of(psn, settings).filter(|&end| end > self.oldest) else {
            return Ok(());
        };
        if !self.acknowledge(end - 1, sink, now) {
            return Ok(());
        }
        let Some(job) = self.jobs.front() else { return Ok(()) };
        let (offset, len) = job.bytes(end - 1, end, settings.mtu);
        let kind = job.work.kind;
        if !kind.fetches() || kind.is_atomic() != is_atomic || payload.len() != len {
            return Err(Fault::send(Status::BAD_RESPONSE));
        }
        self.spans.scatter(job.data, offset, payload);
        self.advance(end, sink, now);
        Ok(())
    }

    /// Takes everything before `end` as delivered. That cannot pass a READ, whose response has
    /// then been lost (9.7.5.1); returns whether it got there.
    fn acknowledge(&mut self, end: u64, sink: &impl Sink, now: Instant) -> bool {
        if end == self.oldest {
            return true;
        }
        let mut covered = self.jobs.iter().take_while(|job| job.first < end);
        let read = covered.find(|job| job.work.kind.fetches());
        let reached = read.map_or(end, |read| read.first.max(self.oldest));
        self.advance(reached, sink, now);
        if reached < end && !self.rewound {
            self.recover();
        }
        reached == end
    }

    fn advance(&mut self, to: u64, sink: &impl Sink, now: Instant) {
        if to == self.oldest {
            return;
        }
        self.window.grow(to - self.oldest);
        self.oldest = to;
        while let Some(job) = self.jobs.pop_front_if(|job| job.end <= to) {
            self.spans.release(job.data);
            self.cursor = self.cursor.saturating_sub(1);
            if job.work.kind == RequestKind::Write && job.data.len > 0 {
                self.accepted.add(&job.work, job.data.len);
            }
            if job.work.signalled {
                sink.complete(RawCompletion::of(job.work.id, Status::SUCCESS));
            }
        }
        while self.reads.pop_front_if(|end| *end <= to).is_some() {}
        self.next = self.next.max(to);
        if let Some((_, sent)) = self.timed_packet.take_if(|(packet, _)| *packet < to) {
            self.timeout.measure(now - sent);
        }
        self.timeout.heard_from_peer();
        (self.rewound, self.paused, self.rnr_streak) = (false, false, 0);
        self.deadline = (self.in_flight() > 0).then(|| now + self.timeout.duration());
    }

    fn take_credits(&mut self, credits: Option<u16>) {
        let used = self.jobs.front().map_or(self.ranks, |job| job.rank);
        let limit = credits.map(|credits| used + u64::from(credits));
        self.rank_limit = limit.map(|limit| limit.max(self.rank_limit.unwrap_or(0)));
        if self.paused && limit.is_some_and(|limit| limit > used) {
            (self.paused, self.deadline) = (false, None);
        }
    }

    fn pause(&mut self, delay: Duration, retries: Option<u8>, now: Instant) -> Result<(), Fault> {
        self.setbacks.count(Setback::NotReady);
        if retries.is_some_and(|retries| self.rnr_streak >= retries.into()) {
            return Err(Fault::send(Status::RNR_RETRY_EXCEEDED));
        }
        self.rewind();
        self.timeout.heard_from_peer();
        self.rank_limit = self.jobs.front().map(|job| job.rank);
        let stretched = (delay * (1 << self.rnr_streak.min(10))).min(MAX_RNR_BACKOFF);
        self.rnr_streak += 1;
        (self.paused, self.deadline) = (true, Some(now + delay.max(stretched)));
        Ok(())
    }

    fn recover(&mut self) {
        if self.oldest >= self.recovery_end {
            self.recovery_end = self.fresh;
            self.window.shrink();
        }
        self.retransmit();
    }

    fn retransmit(&mut self) {
        self.setbacks.count(Setback::Retransmission);
        self.rewind();
    }

    fn rewind(&mut self) {
        (self.next, self.cursor, self.rewound) = (self.oldest, 0, true);
        self.reads.clear();
        (self.timed_packet, self.deadline) = (None, None);
    }

    /// The deadline has come.
    pub fn expire(&mut self, now: Instant) -> Result<(), Fault> {
        if std::mem::take(&mut self.paused) {
            self.deadline = None;
            return Ok(());
        }
        // One timeout is usually a peer that was not scheduled, not congestion.
        if self.is_probing() {
            self.recover()
        } else {
            self.retransmit()
        }
        if self.timeout.expire(now) { Ok(()) } else { Err(Fault::lost(Reason::Unstated)) }
    }

    /// Fails every job, the oldest with `status`.
    pub fn flush(&mut self, mut status: Status, reason: Reason, sink: &impl Sink) {
        for job in self.jobs.drain(..) {
            self.spans.release(job.data);
            sink.complete(RawCompletion { reason, ..RawCompletion::of(job.work.id, status) });
            status = Status::FLUSHED;
        }
        self.oldest = self.end;
        self.fresh = self.end;
        self.rewind();
    }
}
