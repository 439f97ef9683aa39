//! A ring of records with one writer and one reader, in memory that the other end may corrupt.
//!
//! ```text
//! | records, CAPACITY bytes | overhang | consumed | is_asleep |
//! ```
//!
//! The reader watches the first word of the next header, which is zero until the record is whole. A
//! record that starts near the end runs on into the overhang, so none is ever split. Each end keeps
//! its position to itself, and copies what it reads from the other before it checks it.

use std::hint::black_box;

use crate::buffer::Span;
use crate::sync::primitive::{Ordering, fence};
use crate::wire::shm::Header;

/// Processors fetch cache lines in pairs, so words that different ends write are this far apart.
const LINE: usize = 128;
/// A short record and the zero after it reach into the cache lines at these distances from its start.
const FOLLOWING_LINES: [usize; 2] = [64, 128];

/// The memory of one ring. It starts as zeros. Offsets of words are multiples of 8.
pub(crate) trait RingMemory {
    /// A power of two, and at least eight times the largest payload.
    const CAPACITY: usize;
    /// A multiple of a header's length.
    const MAX_PAYLOAD: usize;

    /// The word in which the reader says how many bytes it has consumed.
    const CONSUMED: usize = Self::CAPACITY + Self::MAX_PAYLOAD + LINE;
    /// The word that the reader sets to be woken. The writer clears it, and then owes a wake-up.
    const IS_ASLEEP: usize = Self::CONSUMED + LINE;
    const LEN: usize = Self::IS_ASLEEP + 8;

    fn load(&self, offset: usize, ordering: Ordering) -> u64;
    fn store(&self, offset: usize, value: u64, ordering: Ordering);
    fn swap(&self, offset: usize, value: u64, ordering: Ordering) -> u64;
    fn copy_in(&self, offset: usize, from: Span);
    fn copy_out(&self, offset: usize, to: Span);

    /// A hint, for a reader that has not taken its lock, at the offset that it last watched.
    #[inline]
    fn has_record(&self, offset: usize) -> bool {
        let has_record = self.load(offset, Ordering::Relaxed) != 0;
        if has_record {
            // Reading these now lets them travel from the writer's core together, and not in turn.
            black_box(FOLLOWING_LINES.map(|at| self.load(offset + at, Ordering::Relaxed)));
        }
        has_record
    }

    /// The reader asks to be woken by the next record, or by more room in the ring that runs the
    /// other way. It must look at both once more before it sleeps. Returns whether its last request
    /// had been taken up.
    fn arm(&self) -> bool {
        let was_taken = self.swap(Self::IS_ASLEEP, 1, Ordering::Relaxed) == 0;
        fence(Ordering::SeqCst);
        was_taken
    }
}

/// The peer has written something that no correct peer writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Violation(pub &'static str);

#[inline]
fn record_len(payload: usize) -> u64 {
    (Header::LEN + payload.next_multiple_of(Header::LEN)) as u64
}

#[inline]
fn offset_of<M: RingMemory>(position: u64) -> usize {
    position as usize % M::CAPACITY
}

/// Where the payload of one record lies.
pub(super) struct Payload<'a, M> {
    memory: &'a M,
    offset: usize,
}

impl<M: RingMemory> Payload<'_, M> {
    /// The parts must together be no longer than the payload, here and in `copy_to`.
    #[inline]
    pub fn copy_from(mut self, parts: impl IntoIterator<Item = Span>) {
        for part in parts {
            self.memory.copy_in(self.offset, part);
            self.offset += part.len();
        }
    }

    #[inline]
    pub fn copy_to(mut self, parts: impl IntoIterator<Item = Span>) {
        for part in parts {
            self.memory.copy_out(self.offset, part);
            self.offset += part.len();
        }
    }

    pub fn set_operands(self, operands: [u64; 2]) {
        self.memory.store(self.offset, operands[0], Ordering::Relaxed);
        self.memory.store(self.offset + 8, operands[1], Ordering::Relaxed);
    }

    pub fn operands(self) -> [u64; 2] {
        [0, 8].map(|at| self.memory.load(self.offset + at, Ordering::Relaxed))
    }
}

pub(super) struct Writer<M> {
    memory: M,
    /// How many bytes have ever been written, and how many of those the reader is known to have read.
    written: u64,
    consumed: u64,
    /// The position of the first unpublished record, and its first word, which is held back.
    held: Option<(u64, u64)>,
}

impl<M: RingMemory> Writer<M> {
    /// Once this much is unpublished, the reader can start on it while more is written.
    const PUBLISH_AFTER: u64 = M::CAPACITY as u64 / 64;

    pub fn new(memory: M) -> Self {
        Self { memory, written: 0, consumed: 0, held: None }
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    /// Whether a record fits, and after it the zero that ends the records.
    #[inline]
    pub fn has_room(&self, payload: usize) -> bool {
        self.written - self.consumed + record_len(payload) < M::CAPACITY as u64
    }

    /// Learns how far the reader is. Returns whether it has read everything.
    #[inline]
    pub fn refresh(&mut self) -> Result<bool, Violation> {
        let consumed = self.memory.load(M::CONSUMED, Ordering::Acquire);
        if !(self.consumed..=self.written).contains(&consumed) {
            return Err(Violation("it claims to have read what was never written"));
        }
        self.consumed = consumed;
        Ok(consumed == self.written)
    }

    /// The payload of the next record, for which there must be room.
    #[inline]
    pub fn payload(&self) -> Payload<'_, M> {
        Payload { memory: &self.memory, offset: offset_of::<M>(self.written) + Header::LEN }
    }

    /// Adds a record whose payload has been written. The reader sees it after `publish` at the latest.
    #[inline]
    pub fn push(&mut self, header: Header) {
        let (offset, words) = (offset_of::<M>(self.written), header.to_words());
        for (index, word) in words.into_iter().enumerate().skip(1) {
            self.memory.store(offset + 8 * index, word, Ordering::Relaxed);
        }
        if self.held.is_some() {
            self.memory.store(offset, words[0], Ordering::Relaxed);
        }
        let (first, _) = *self.held.get_or_insert((self.written, words[0]));
        self.written += record_len(header.len.into());
        if self.written - first >= Self::PUBLISH_AFTER {
            self.publish();
        }
    }

    /// Returns whether there was anything to publish.
    #[inline]
    pub fn publish(&mut self) -> bool {
        let Some((first, word)) = self.held.take() else { return false };
        self.memory.store(offset_of::<M>(self.written), 0, Ordering::Relaxed);
        self.memory.store(offset_of::<M>(first), word, Ordering::Release);
        true
    }

    /// Takes the next record's cache lines from the reader's core ahead of time. Otherwise the reader,
    /// which is watching that record's first line, would take it back while the others arrive.
    #[inline]
    pub fn prepare(&self) {
        if self.has_room(2 * LINE) {
            let next = offset_of::<M>(self.written);
            FOLLOWING_LINES
                .iter()
                .for_each(|at| self.memory.store(next + at, 0, Ordering::Relaxed));
        }
    }

    /// Call this after publishing records here, or a position in the ring that runs the other way.
    /// If it returns true, the caller must wake the peer.
    #[inline]
    pub fn take_sleeper(&self) -> bool {
        // This pairs with the fence in `RingMemory::arm`: either this end sees the flag, or the peer's
        // next look at the rings sees what was published.
        fence(Ordering::SeqCst);
        self.memory.load(M::IS_ASLEEP, Ordering::Relaxed) != 0
            && self.memory.swap(M::IS_ASLEEP, 0, Ordering::Relaxed) != 0
    }
}

pub(super) struct Reader<M> {
    memory: M,
    /// How many bytes have ever been read, and how many of those the writer has been told of.
    consumed: u64,
    published: u64,
}

impl<M: RingMemory> Reader<M> {
    /// The writer is told of room in steps of this size. One that lacks room has several unread.
    const STEP: u64 = M::CAPACITY as u64 / 8;

    pub fn new(memory: M) -> Self {
        Self { memory, consumed: 0, published: 0 }
    }

    pub fn consumed(&self) -> u64 {
        self.consumed
    }

    /// The offset of the word that is zero for as long as there is no record.
    #[inline]
    pub fn watched_offset(&self) -> usize {
        offset_of::<M>(self.consumed)
    }

    #[inline]
    pub fn peek(&self) -> Result<Option<(Header, Payload<'_, M>)>, Violation> {
        let offset = self.watched_offset();
        let first = self.memory.load(offset, Ordering::Acquire);
        if first == 0 {
            return Ok(None);
        }
        let word = |index: usize| self.memory.load(offset + 8 * index, Ordering::Relaxed);
        let header = Header::from_words([first, word(1), word(2), word(3)]);
        if usize::from(header.len) > M::MAX_PAYLOAD {
            return Err(Violation("a record is too long"));
        }
        Ok(Some((header, Payload { memory: &self.memory, offset: offset + Header::LEN })))
    }

    /// Passes the record that `peek` gave. Returns whether the writer has been told of more room.
    #[inline]
    pub fn pop(&mut self, header: &Header) -> bool {
        self.consumed += record_len(header.len.into());
        let is_due = self.consumed - self.published >= Self::STEP;
        if is_due {
            self.publish();
        }
        is_due
    }

    /// Tells the writer exactly how much has been read.
    #[inline]
    pub fn publish(&mut self) {
        self.memory.store(M::CONSUMED, self.consumed, Ordering::Release);
        self.published = self.consumed;
    }
}
