//! The receiving half of a reliable connection (IBTA volume 1, 9.7).

use std::collections::VecDeque;

use super::queue_pair::{Fault, PairSettings, distance};
use crate::buffer::{Access, MAX_LEN, Span};
use crate::options::QueuePairOptions;
use crate::transport::{Outbox, Receives, Setback, Sink};
use crate::wire::roce::{
    Aeth, AtomicEth, Header, MASK_24, Nak, Operation, Position, Reth, Syndrome, statable_credits,
};
use crate::work::{RawCompletion, Reason, Report, Status, WorkId};

/// So many messages at once are a stream, whose sender waits for the acknowledgement and no reply.
const PATIENT_MESSAGES: u32 = 16;

/// A key, an address and a length.
type Range = (u32, u64, u32);

fn range_of(reth: Reth) -> Range {
    (reth.key.get(), reth.address.get(), reth.len.get())
}

/// Cuts the first `len` bytes off `range`, which has that many.
fn take_front(range: &mut Range, len: u32) -> Range {
    let (key, address, rest) = *range;
    *range = (key, address.wrapping_add(len.into()), rest - len);
    (key, address, len)
}

/// The message whose first packet has arrived and whose last has not.
#[derive(Clone, Copy)]
enum Arriving {
    Nothing,
    Send { filled: usize },
    Write { rest: Range, len: u32 },
}

/// What remains to be sent of one READ's response, or an atomic operation's.
struct Reply {
    psn: u32,
    rest: Range,
    started: bool,
    duplicate: bool,
    original: Option<u64>,
}

impl Reply {
    fn of_read(psn: u32, source: Reth) -> Self {
        Self { psn, rest: range_of(source), started: false, duplicate: false, original: None }
    }

    fn of_atomic(psn: u32, original: u64) -> Self {
        Self { psn, rest: (0, 0, 0), started: false, duplicate: false, original: Some(original) }
    }
}

/// Keeps as many as a requester may have in flight: one within its limit has had the oldest.
fn remember<T>(latest: &mut VecDeque<T>, item: T) {
    if latest.len() == QueuePairOptions::MAX_READS.into() {
        latest.pop_front();
    }
    latest.push_back(item);
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Owed {
    Nothing,
    /// An acknowledgement that can wait a moment, to ride with the application's reply.
    Later,
    Now,
    Refusal(Syndrome),
}

enum Problem {
    NotReady,
    Fatal(Nak, Fault),
}

const INVALID: Problem = Problem::Fatal(Nak::INVALID_REQUEST, Fault::flush(Reason::Unstated));
const REFUSED: Fault = Fault::flush(Reason::AccessRefused);

pub(crate) struct Responder {
    receives: Receives,
    expected: u32,
    msn: u32,
    arriving: Arriving,
    replies: VecDeque<Reply>,
    /// What the latest atomic operations found, by sequence number, for their duplicates.
    originals: VecDeque<(u32, u64)>,
    pub owed: Owed,
    /// The latest packet seen beyond a gap. One NAK answers each pass of the requester over it.
    beyond_gap: Option<u32>,
    /// The credits that the requester has left, as far as it knows.
    credits: u16,
    /// Messages since the last acknowledgement.
    unacknowledged: u32,
    /// A request was refused. The queue pair fails once earlier ones have been answered.
    verdict: Option<(Nak, Fault)>,
}

impl Responder {
    pub fn new(settings: &PairSettings) -> Self {
        Self {
            receives: Receives::new(settings.receive_depth.max(1), settings.max_segments),
            expected: settings.receive_psn,
            msn: 0,
            arriving: Arriving::Nothing,
            replies: VecDeque::with_capacity(QueuePairOptions::MAX_READS.into()),
            originals: VecDeque::with_capacity(QueuePairOptions::MAX_READS.into()),
            owed: Owed::Nothing,
            beyond_gap: None,
            credits: u16::MAX,
            unacknowledged: 0,
            verdict: None,
        }
    }

    #[inline]
    pub fn post(&mut self, id: WorkId, spans: impl IntoIterator<Item = Span>) {
        self.receives.push(id, spans);
        if self.credits == 0 && self.owed == Owed::Nothing {
            self.owed = Owed::Later;
        }
    }

    /// Whether there is something that should not wait for the application.
    pub fn is_urgent(&self) -> bool {
        !matches!(self.owed, Owed::Nothing | Owed::Later) || !self.replies.is_empty()
    }

    #[inline]
    pub fn on_request(
        &mut self,
        settings: &PairSettings,
        header: &Header,
        payload: &[u8],
        sink: &impl Sink,
    ) {
        if self.verdict.is_some() {
            return self.repeat_verdict();
        }
        match distance(self.expected, header.psn) {
            0 => {}
            1.. => {
                if self
                    .beyond_gap
                    .replace(header.psn)
                    .is_none_or(|last| distance(last, header.psn) <= 0)
                {
                    self.owed = Owed::Refusal(Syndrome::Nak(Nak::SEQUENCE));
                }
                return;
            }
            behind => return self.on_duplicate(settings, header, behind.unsigned_abs()),
        }
        if matches!(self.owed, Owed::Refusal(_)) {
            self.owed = Owed::Now;
        }
        self.beyond_gap = None;
        match self.execute(settings, header, payload, sink) {
            Ok(packets) => self.expected = (self.expected + packets) & MASK_24,
            Err(Problem::NotReady) => {
                self.owed = Owed::Refusal(Syndrome::NotReady { timer: settings.retries.rnr_timer });
                (self.beyond_gap, self.credits) = (Some(header.psn), 0);
            }
            Err(Problem::Fatal(nak, fault)) => {
                settings.setbacks.count(Setback::Refused);
                self.verdict = Some((nak, fault));
                self.repeat_verdict();
            }
        }
    }

    pub fn has_refused(&self) -> bool {
        self.verdict.is_some()
    }

    /// A requester that goes on sending has not had the NAK.
    pub fn repeat_verdict(&mut self) {
        if let Some((nak, _)) = self.verdict {
            self.owed = Owed::Refusal(Syndrome::Nak(nak));
        }
    }

    /// A duplicate READ is executed again, and an atomic operation gets its first answer. Anything
    /// else is only acknowledged again.
    fn on_duplicate(&mut self, settings: &PairSettings, header: &Header, behind: u32) {
        let psn = header.psn;
        let reply = match header.operation {
            Operation::Read(source) => {
                (packets_of(source, settings) <= behind).then(|| Reply::of_read(psn, source))
            }
            Operation::Atomic { .. } => (self.originals.iter().rfind(|done| done.0 == psn))
                .map(|&(_, original)| Reply::of_atomic(psn, original)),
            _ if matches!(self.owed, Owed::Refusal(_)) => return,
            _ => return self.owed = Owed::Now,
        };
        let Some(reply) = reply else { return };
        // The requester has gone back, and will ask for everything after this too.
        let packets = |reply: &Reply| reply.rest.2.div_ceil(settings.mtu as u32).max(1);
        self.replies.retain(|reply| distance(reply.psn + packets(reply), psn) >= 0);
        remember(&mut self.replies, Reply { duplicate: true, ..reply });
    }

    /// Carries out the expected packet, and returns how many sequence numbers it takes.
    #[inline]
    fn execute(
        &mut self,
        settings: &PairSettings,
        header: &Header,
        payload: &[u8],
        sink: &impl Sink,
    ) -> Result<u32, Problem> {
        let fits =
            |last| if last { payload.len() <= settings.mtu } else { payload.len() == settings.mtu };
        let (last, received) = match (header.operation, self.arriving) {
            (Operation::Send { position: Position { first, last }, immediate }, arriving)
                if fits(last) =>
            {
                let filled = match (first, arriving) {
                    (true, Arriving::Nothing) => 0,
                    (false, Arriving::Send { filled }) => filled,
                    _ => return Err(INVALID),
                };
                self.find_receive(settings)?;
                let filled = self.fill_receive(filled, payload)?;
                self.arriving = Arriving::Send { filled };
                (last, last.then_some((filled as u32, immediate, false)))
            }
            (Operation::Write { target, last, immediate }, arriving) if fits(last) => {
                let (rest, len) = match (target, arriving) {
                    (Some(target), Arriving::Nothing) => (range_of(target), target.len.get()),
                    (None, Arriving::Write { rest, len }) => (rest, len),
                    _ => return Err(INVALID),
                };
                if immediate.is_some() {
                    self.find_receive(settings)?;
                }
                self.arriving =
                    Arriving::Write { rest: write(settings, rest, payload, last)?, len };
                (last, immediate.map(|_| (len, immediate, true)))
            }
            (Operation::Read(source), Arriving::Nothing)
                if source.len.get() as usize <= MAX_LEN =>
            {
                let granted = settings.keys.with_range(range_of(source), Access::READ, |_| ());
                granted.ok_or(Problem::Fatal(Nak::ACCESS, REFUSED))?;
                remember(&mut self.replies, Reply::of_read(header.psn, source));
                self.msn = self.msn.wrapping_add(1);
                return Ok(packets_of(source, settings));
            }
            (Operation::Atomic { swaps, operands }, Arriving::Nothing) => {
                let original = atomic(settings, swaps, operands)?;
                remember(&mut self.originals, (header.psn, original));
                remember(&mut self.replies, Reply::of_atomic(header.psn, original));
                self.msn = self.msn.wrapping_add(1);
                return Ok(1);
            }
            _ => return Err(INVALID),
        };
        if last {
            (self.arriving, self.msn) = (Arriving::Nothing, self.msn.wrapping_add(1));
        }
        if let Some((len, immediate, remote_write)) = received
            && let Some(id) = self.receives.pop()
        {
            self.credits = self.credits.saturating_sub(1);
            self.unacknowledged += 1;
            self.owed =
                if self.unacknowledged < PATIENT_MESSAGES { Owed::Later } else { Owed::Now };
            let report = Report::received(settings.number, len, immediate, remote_write);
            sink.complete(RawCompletion::new(id, report));
        } else if header.ack_request {
            self.owed = Owed::Now;
        }
        Ok(1)
    }

    #[inline]
    fn find_receive(&mut self, settings: &PairSettings) -> Result<(), Problem> {
        if let Some(shared) = settings.shared_receives.as_ref().filter(|_| self.receives.is_empty())
        {
            shared.lend(&mut self.receives);
        }
        if self.receives.is_empty() { Err(Problem::NotReady) } else { Ok(()) }
    }

    #[inline]
    fn fill_receive(&mut self, filled: usize, payload: &[u8]) -> Result<usize, Problem> {
        if filled + payload.len() > MAX_LEN || !self.receives.fill(filled, payload) {
            return Err(Problem::Fatal(
                Nak::INVALID_REQUEST,
                Fault::receive(Status::LOCAL_LENGTH_ERROR),
            ));
        }
        Ok(filled + payload.len())
    }

    /// Sends READ responses and then what is owed, which must not overtake them. Returns whether
    /// more remains.
    #[inline]
    pub fn transmit(
        &mut self,
        settings: &PairSettings,
        outbox: &mut Outbox,
    ) -> Result<bool, Fault> {
        while !self.replies.is_empty() {
            if outbox.is_full() {
                return Ok(true);
            }
            self.send_reply_packet(settings, outbox)?;
        }
        match std::mem::replace(&mut self.owed, Owed::Nothing) {
            Owed::Nothing => return Ok(false),
            Owed::Refusal(syndrome) => self.answer(settings, self.expected, syndrome, outbox),
            Owed::Later | Owed::Now => {
                self.unacknowledged = 0;
                self.credits = statable_credits(self.receives.len());
                // Shared receives are promised to nobody.
                let credits = settings.shared_receives.is_none().then_some(self.credits);
                let syndrome = Syndrome::Ack { credits };
                self.answer(settings, self.expected.wrapping_sub(1), syndrome, outbox);
            }
        }
        self.verdict.map_or(Ok(false), |(_, fault)| Err(fault))
    }

    fn answer(&self, settings: &PairSettings, psn: u32, syndrome: Syndrome, outbox: &mut Outbox) {
        let operation = Operation::Acknowledge(Aeth { syndrome, msn: self.msn });
        let header =
            Header { destination: settings.remote_number, psn, ack_request: false, operation };
        outbox.push(&settings.flow, &header, 0, None);
    }

    fn send_reply_packet(
        &mut self,
        settings: &PairSettings,
        outbox: &mut Outbox,
    ) -> Result<(), Fault> {
        let Some(reply) = self.replies.front_mut() else { return Ok(()) };
        let len = reply.rest.2.min(settings.mtu as u32);
        let source = take_front(&mut reply.rest, len);
        let position = Position { first: !reply.started, last: reply.rest.2 == 0 };
        let aeth = Aeth { syndrome: Syndrome::Ack { credits: None }, msn: self.msn };
        let (psn, duplicate) = (reply.psn, reply.duplicate);
        let operation = match reply.original {
            Some(original) => Operation::AtomicAcknowledge { aeth, original },
            None => {
                let aeth = (position.first || position.last).then_some(aeth);
                Operation::ReadResponse { position, aeth }
            }
        };
        let header =
            Header { destination: settings.remote_number, psn, ack_request: false, operation };
        (reply.psn, reply.started) = ((psn + 1) & MASK_24, true);
        let sent = settings.keys.with_range(source, Access::READ, |memory| {
            outbox.push(&settings.flow, &header, memory.len(), Some(memory));
        });
        if position.last || sent.is_none() {
            self.replies.pop_front();
        }
        if sent.is_none() {
            self.answer(settings, psn, Syndrome::Nak(Nak::ACCESS), outbox);
            // A late duplicate may name memory that was rightly revoked after the real READ.
            if !duplicate {
                return Err(REFUSED);
            }
        }
        Ok(())
    }

    /// Fails every receive, the oldest with `status`. An owed acknowledgement waits no longer.
    pub fn flush(&mut self, status: Status, reason: Reason, sink: &impl Sink) {
        if self.owed == Owed::Later {
            self.owed = Owed::Now;
        }
        self.receives.flush(status, reason, sink);
        self.replies.clear();
    }
}

fn packets_of(source: Reth, settings: &PairSettings) -> u32 {
    source.len.get().div_ceil(settings.mtu as u32).max(1)
}

/// Writes one packet to the start of `rest`, and returns what then remains. All of `rest` is
/// checked, so that a WRITE which runs out of bounds changes nothing.
#[inline]
fn write(
    settings: &PairSettings,
    mut rest: Range,
    payload: &[u8],
    last: bool,
) -> Result<Range, Problem> {
    let len = payload.len() as u32;
    if if last { len != rest.2 } else { len >= rest.2 } {
        return Err(INVALID);
    }
    let written = settings.keys.with_range(rest, Access::WRITE, |memory| memory.write(payload));
    written.ok_or(Problem::Fatal(Nak::ACCESS, REFUSED))?;
    take_front(&mut rest, len);
    Ok(rest)
}

/// Carries out an atomic operation on a word in this host's byte order, and returns what it held.
fn atomic(settings: &PairSettings, swaps: bool, operands: AtomicEth) -> Result<u64, Problem> {
    let AtomicEth { address, key, swap_or_add, compare } = operands;
    if address.get() % 8 != 0 {
        return Err(INVALID);
    }
    let mut original = [0; 8];
    let done = settings.keys.with_range((key.get(), address.get(), 8), Access::ATOMIC, |word| {
        word.read_volatile(&mut original);
        let new = match u64::from_ne_bytes(original) {
            old if !swaps => old.wrapping_add(swap_or_add.get()),
            old if old == compare.get() => swap_or_add.get(),
            old => old,
        };
        word.write(&new.to_ne_bytes());
    });
    done.map(|()| u64::from_ne_bytes(original)).ok_or(Problem::Fatal(Nak::ACCESS, REFUSED))
}
