//! An operation's place while the device has it.
//!
//! A future keeps its buffers to itself, and moves them here only if it is dropped early. If it is
//! forgotten, they leak with it. The buffers of other operations are here from the start.
//!
//! ```text
//! free --claim, occupy--> POSTED --complete--> POSTED | DONE --release, take--> free
//! ```
//!
//! While a slot is only POSTED, its future may add WAITING or ABANDONED and a bystander WATCHED.
//! Each flag is set by one read-modify-write, as DONE is, so exactly one side sees the other.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::task::Waker;

use super::Vacancy;
use super::primitive::{AtomicU32, AtomicU64, AtomicWaker, Ordering, UnsafeCell};

const POSTED: u32 = 1;
const DONE: u32 = 1 << 1;
const WAITING: u32 = 1 << 2;
const ABANDONED: u32 = 1 << 3;
const WATCHED: u32 = 1 << 4;
const RECEIVE: u32 = 1 << 5;
const TO_INBOX: u32 = 1 << 6;
const TO_STREAM: u32 = 1 << 7;
const PROBE: u32 = 1 << 8;
const MESSAGE: u32 = 1 << 9;
const GENERATION_SHIFT: u32 = 10;
/// With any of these, the slot has the value.
const HOLDS_VALUE: u32 = ABANDONED | TO_INBOX | TO_STREAM;

/// Who takes a slot's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Future,
    Inbox,
    Stream,
}

/// What a slot holds. A whole word, so that copying what contains it needs no partial loads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub(crate) enum Kind {
    /// Work of which some goes into one of the peer's receives.
    Message,
    OneSided,
    Receive,
    /// A send that carries nothing, so nobody needs to wait for it or hear that it was lost.
    Probe,
}

/// One use of one slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SlotKey {
    pub index: u16,
    pub generation: u16,
}

impl SlotKey {
    pub const GENERATION_BITS: u32 = 12;
}

/// A future's hold on its slot. There is one for each use.
pub(crate) struct Claim(SlotKey);

impl Claim {
    pub fn key(&self) -> SlotKey {
        self.0
    }
}

/// What travels from the drainer to whoever takes the slot. The first word is zero until recorded.
pub(crate) type Outcome = [u64; 4];

/// What the drainer owes for a slot that it completed.
pub(crate) struct Handoff {
    /// `None` if the future is gone: the drainer takes the slot itself.
    pub route: Option<Route>,
    pub waker: Option<Waker>,
    pub watched: bool,
}

struct Slot<T> {
    state: AtomicU32,
    outcome: [AtomicU64; 4],
    waker: AtomicWaker,
    value: UnsafeCell<Option<T>>,
}

pub(crate) struct SlotTable<T> {
    slots: Box<[Slot<T>]>,
}

// SAFETY: a value is written by the one thread that has its vacancy or its claim,
// and moved out by the one thread that wins the exchange in `take`. The state's release and acquire
// order the two.
unsafe impl<T: Send> Sync for SlotTable<T> {}

fn is_in_flight(state: u32) -> bool {
    state & (POSTED | DONE) == POSTED
}

fn is_send(state: u32) -> bool {
    state & (RECEIVE | PROBE) == 0
}

fn vacated(state: u32) -> u32 {
    state >> GENERATION_SHIFT << GENERATION_SHIFT
}

fn generation(state: u32) -> u16 {
    (state >> GENERATION_SHIFT) as u16
}

impl<T> SlotTable<T> {
    pub fn new(len: u16) -> Self {
        let slot = |_| Slot {
            state: AtomicU32::new(0),
            outcome: std::array::from_fn(|_| AtomicU64::new(0)),
            waker: AtomicWaker::default(),
            value: UnsafeCell::new(None),
        };
        Self { slots: (0..len).map(slot).collect() }
    }

    /// Takes a free slot for a future.
    #[inline]
    pub fn claim(&self, Vacancy(index): Vacancy, kind: Kind) -> Claim {
        Claim(self.open(index, 0, kind))
    }

    /// Moves `value` into a free slot. Its result goes to the inbox or else to the stream. The
    /// pointer is valid until the slot is taken.
    #[inline(always)]
    pub fn occupy(
        &self,
        Vacancy(index): Vacancy,
        value: T,
        route: Route,
        kind: Kind,
    ) -> (SlotKey, NonNull<T>) {
        let cell = &self.slots[usize::from(index)].value;
        // SAFETY: the vacancy gave this thread the slot; it is not DONE, so `take` fails.
        let value = cell.with_mut(|cell| NonNull::from(unsafe { &mut *cell }.insert(value)));
        let route = if route == Route::Inbox { TO_INBOX } else { TO_STREAM };
        (self.open(index, route, kind), value)
    }

    #[inline]
    fn open(&self, index: u16, route: u32, kind: Kind) -> SlotKey {
        let slot = &self.slots[usize::from(index)];
        let previous = generation(slot.state.load(Ordering::Relaxed));
        let generation = (previous + 1) % (1 << SlotKey::GENERATION_BITS);
        slot.outcome[0].store(0, Ordering::Relaxed);
        let kind = match kind {
            Kind::OneSided => 0,
            Kind::Message => MESSAGE,
            Kind::Receive => RECEIVE,
            Kind::Probe => PROBE,
        };
        let flags = POSTED | route | kind;
        slot.state.store(u32::from(generation) << GENERATION_SHIFT | flags, Ordering::Release);
        SlotKey { index, generation }
    }

    /// Frees a future's slot if it has completed.
    #[inline]
    pub fn release(&self, claim: Claim) -> Result<(Outcome, Vacancy), Claim> {
        let slot = &self.slots[usize::from(claim.0.index)];
        let state = slot.state.load(Ordering::Acquire);
        if state & DONE == 0 {
            return Err(claim);
        }
        slot.state.store(vacated(state), Ordering::Relaxed);
        let outcome = slot.outcome.each_ref().map(|word| word.load(Ordering::Relaxed));
        Ok((outcome, Vacancy(claim.0.index)))
    }

    /// Completes and frees at once, for a future that is the drainer and has found its own
    /// completion. This overlooks WATCHED, so the caller answers for any watcher.
    #[inline]
    pub fn conclude(&self, Claim(key): Claim) -> Vacancy {
        let state = &self.slots[usize::from(key.index)].state;
        state.store(u32::from(key.generation) << GENERATION_SHIFT, Ordering::Release);
        Vacancy(key.index)
    }

    /// The slot, if `key` names an operation in flight. Keys come from the device.
    #[inline]
    pub fn in_flight(&self, key: SlotKey) -> Option<InFlight<'_, T>> {
        let slot = self.slots.get(usize::from(key.index))?;
        let state = slot.state.load(Ordering::Acquire);
        (is_in_flight(state) && generation(state) == key.generation)
            .then_some(InFlight { slot, state })
    }

    pub fn keys_in_flight(&self) -> impl Iterator<Item = SlotKey> {
        (0..).zip(&self.slots).filter_map(|(index, slot)| {
            let state = slot.state.load(Ordering::Acquire);
            is_in_flight(state).then_some(SlotKey { index, generation: generation(state) })
        })
    }

    /// Frees a completed slot that has the value.
    #[inline]
    pub fn take(&self, index: u16) -> Option<(T, Outcome, Vacancy)> {
        let slot = &self.slots[usize::from(index)];
        let claim =
            |state: u32| (state & DONE != 0 && state & HOLDS_VALUE != 0).then_some(vacated(state));
        slot.state.fetch_update(Ordering::Acquire, Ordering::Relaxed, claim).ok()?;
        // SAFETY: the exchange cleared DONE, so no other `take` succeeds, and the slot has no
        // vacancy yet, so no `occupy` does.
        let value = slot.value.with_mut(|cell| unsafe { (*cell).take() })?;
        let outcome = slot.outcome.each_ref().map(|word| word.load(Ordering::Relaxed));
        Some((value, outcome, Vacancy(index)))
    }

    /// Asks for a wake-up on completion. Try `release` afterwards.
    #[inline]
    pub fn register(&self, claim: &Claim, waker: &Waker) {
        let slot = &self.slots[usize::from(claim.0.index)];
        slot.waker.register(waker);
        slot.state.fetch_or(WAITING, Ordering::AcqRel);
    }

    /// Takes a future's value, so that the slot can be [abandoned](Self::abandon).
    pub fn deposit(&self, Claim(key): Claim, value: T) -> u16 {
        let slot = &self.slots[usize::from(key.index)];
        // SAFETY: the claim was the only one, and `take` fails until the slot is abandoned.
        slot.value.with_mut(|cell| unsafe { *cell = Some(value) });
        key.index
    }

    /// Leaves an [occupied](Self::occupy) slot to the drainer. False if it has completed: it has
    /// then gone its way, and may be in use again.
    pub fn disown(&self, key: SlotKey) -> bool {
        let disown = |state| {
            (is_in_flight(state) && generation(state) == key.generation)
                .then_some(state | ABANDONED)
        };
        let state = &self.slots[usize::from(key.index)].state;
        state.fetch_update(Ordering::AcqRel, Ordering::Acquire, disown).is_ok()
    }

    /// Leaves a slot to the drainer after a [deposit](Self::deposit). False if it has completed:
    /// the caller must take it.
    pub fn abandon(&self, index: u16) -> bool {
        let slot = &self.slots[usize::from(index)];
        drop(slot.waker.take());
        slot.state.fetch_or(ABANDONED, Ordering::AcqRel) & DONE == 0
    }

    /// Marks one send in flight as watched. False if there is none.
    pub fn watch_a_send(&self) -> bool {
        let watch = |state| (is_in_flight(state) && is_send(state)).then_some(state | WATCHED);
        self.slots
            .iter()
            .any(|slot| slot.state.fetch_update(Ordering::AcqRel, Ordering::Acquire, watch).is_ok())
    }

    /// Wakes every future without completing anything. What the caller wrote beforehand is
    /// visible to a future that registers afterwards.
    pub fn rouse(&self) {
        for slot in &self.slots {
            slot.state.fetch_or(0, Ordering::AcqRel);
            slot.waker.wake();
        }
    }
}

/// The drainer's view of a slot that has not completed.
pub(crate) struct InFlight<'a, T> {
    slot: &'a Slot<T>,
    state: u32,
}

impl<T> InFlight<'_, T> {
    pub fn is_send(&self) -> bool {
        is_send(self.state)
    }

    pub fn kind(&self) -> Kind {
        match self.state & (RECEIVE | PROBE | MESSAGE) {
            RECEIVE => Kind::Receive,
            PROBE => Kind::Probe,
            MESSAGE => Kind::Message,
            _ => Kind::OneSided,
        }
    }

    /// The first record stands: a batch's flushes follow its cause.
    #[inline]
    pub fn record(&self, outcome: Outcome) {
        if self.slot.outcome[0].load(Ordering::Relaxed) == 0 {
            for (word, value) in self.slot.outcome.iter().zip(outcome) {
                word.store(value, Ordering::Relaxed);
            }
        }
    }

    #[inline]
    pub fn complete(self) -> Handoff {
        let before = self.slot.state.fetch_or(DONE, Ordering::AcqRel);
        let route = match before & (ABANDONED | TO_INBOX | TO_STREAM) {
            0 => Some(Route::Future),
            TO_INBOX => Some(Route::Inbox),
            TO_STREAM => Some(Route::Stream),
            _ => None,
        };
        // The slot may be in use again by now. Its next future then wakes once too often.
        let waker = if before & WAITING != 0 { self.slot.waker.take() } else { None };
        Handoff { route, waker, watched: before & WATCHED != 0 }
    }
}

#[cfg(all(test, not(rdma_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_slot_is_disowned_only_while_that_use_of_it_is_in_flight() {
        let table = SlotTable::new(1);
        let route_of = |key| table.in_flight(key).unwrap().complete().route;
        let (first, _) = table.occupy(Vacancy(0), 1, Route::Stream, Kind::Message);
        assert_eq!(route_of(first), Some(Route::Stream));
        assert!(!table.disown(first));
        assert_eq!(table.take(first.index).unwrap().0, 1);

        let claim = table.claim(Vacancy(0), Kind::Message);
        assert!(!table.disown(first));
        assert_eq!(route_of(claim.key()), Some(Route::Future));
        assert!(table.release(claim).is_ok());

        let (last, _) = table.occupy(Vacancy(0), 2, Route::Stream, Kind::Message);
        assert!(table.disown(last));
        assert_eq!(route_of(last), None);
    }
}
