//! A slot is where an operation's result waits between the drainer and the operation's owner.
//!
//! A future keeps its buffers to itself, and moves them here only if it is cancelled. If it is
//! forgotten, they leak with it. The buffers of receives and tagged operations are here from the
//! start.
//!
//! ```text
//! free --claim, occupy--> POSTED --complete--> POSTED | DONE --release, take--> free
//! ```
//!
//! While a slot is only POSTED, its future may add WAITING or CANCELLED, and `flush` may add
//! WATCHED. Each flag is set by one read-modify-write, as DONE is, so exactly one side sees the
//! other. WAITING means that the slot has a waker, which belongs to whoever then clears that flag
//! or sets DONE. Nothing is added to an untagged receive, so a plain store completes it.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::task::Waker;

use crate::sync::primitive::{
    AtomicBool, AtomicU32, AtomicU64, Ordering, UnsafeCell, overwrite, spin_loop,
};
use crate::sync::{Permit, wake};
use crate::work::{Report, Request, SlotKey, Work, WorkKind};

const POSTED: u32 = 1;
const DONE: u32 = 1 << 1;
const WAITING: u32 = 1 << 2;
const CANCELLED: u32 = 1 << 3;
const WATCHED: u32 = 1 << 4;
const RECEIVE: u32 = 1 << 5;
const TO_RECV: u32 = 1 << 6;
const TAGGED: u32 = 1 << 7;
const PROBE: u32 = 1 << 8;
const MESSAGE: u32 = 1 << 9;
const GENERATION_SHIFT: u32 = 10;
/// With any of these flags, the work is in the slot.
const HOLDS_WORK: u32 = CANCELLED | TO_RECV | TAGGED;

/// Who takes a slot's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Recipient {
    /// The future that posted the work.
    Future,
    /// The next caller of the queue pair's `recv`.
    Recv,
    /// The next caller of the completion queue's `next` or `try_next`.
    Tagged,
}

/// What checking has found out about work. A completion does not tell any of it.
#[derive(Clone, Copy)]
pub(super) struct Summary {
    pub kind: WorkKind,
    pub requests: usize,
    pub bytes: u64,
}

impl Summary {
    pub fn of(requests: &[Request]) -> Self {
        let bytes = requests.iter().map(|request| request.buffers.total_len() as u64).sum();
        Self { kind: Work::kind_of(requests), requests: requests.len(), bytes }
    }
}

/// Work that a slot holds, with the user's tag.
pub(super) struct Entry {
    pub work: Work,
    pub tag: u64,
}

/// A future's sole right to its slot, for one use.
pub(super) struct Claim(SlotKey);

impl Claim {
    pub fn key(&self) -> SlotKey {
        self.0
    }
}

/// What the drainer has to do for a slot that it has completed.
pub(super) struct Handoff {
    /// `None` if the operation was cancelled, in which case the drainer frees the slot itself.
    pub recipient: Option<Recipient>,
    pub waker: Option<Waker>,
    pub is_watched: bool,
}

struct Slot {
    state: AtomicU32,
    /// The work's bytes, above 16 bits for its number of requests.
    size: AtomicU64,
    /// A packed [`Report`]. Its first word is zero until a failure has been recorded.
    report: [AtomicU64; 4],
    waker: UnsafeCell<Option<Waker>>,
    /// Set until the waker has been taken, which can be after the slot has passed to another future.
    has_waker: AtomicBool,
    entry: UnsafeCell<Option<Entry>>,
}

impl Slot {
    #[inline(always)]
    fn report(&self) -> Report {
        Report::unpack(self.report.each_ref().map(|word| word.load(Ordering::Relaxed)))
    }

    /// # Safety
    ///
    /// The caller must have ended the slot's wait: by clearing WAITING, by setting DONE beside it,
    /// or by setting it after DONE.
    #[inline(always)]
    unsafe fn take_waker(&self) -> Option<Waker> {
        // SAFETY: one thread ends each wait, and `has_waker` keeps the next wait out until then.
        let waker = self.waker.with_mut(|cell| unsafe { (*cell).take() });
        self.has_waker.store(false, Ordering::Release);
        waker
    }
}

pub(super) struct SlotTable {
    slots: Box<[Slot]>,
}

// SAFETY: an entry is `Send`. It is written by the one thread that has the slot's permit or claim,
// and moved out by the one thread that wins the exchange in `take`. The state's release and acquire
// order the two. A waker is `Send` too, and passes between threads as `take_waker` says.
unsafe impl Sync for SlotTable {}

fn is_in_flight(state: u32) -> bool {
    state & (POSTED | DONE) == POSTED
}

fn is_waiting(state: u32) -> bool {
    state & (POSTED | DONE | WAITING) == POSTED | WAITING
}

fn is_send(state: u32) -> bool {
    state & (RECEIVE | PROBE) == 0
}

fn free_state(generation: u16) -> u32 {
    u32::from(generation) << GENERATION_SHIFT
}

fn generation(state: u32) -> u16 {
    (state >> GENERATION_SHIFT) as u16
}

impl SlotTable {
    /// A free slot for each of `generations`, from which it counts on.
    pub fn new(generations: &[u16]) -> Self {
        let slot = |&generation| Slot {
            state: AtomicU32::new(free_state(generation)),
            size: AtomicU64::new(0),
            report: std::array::from_fn(|_| AtomicU64::new(0)),
            waker: UnsafeCell::new(None),
            has_waker: AtomicBool::new(false),
            entry: UnsafeCell::new(None),
        };
        Self { slots: generations.iter().map(slot).collect() }
    }

    /// The generation of each slot's latest use.
    pub fn generations(&self) -> impl Iterator<Item = u16> {
        self.slots.iter().map(|slot| generation(slot.state.load(Ordering::Relaxed)))
    }

    /// Takes a free slot for a future.
    #[inline]
    pub fn claim(&self, permit: Permit, summary: Summary) -> Claim {
        Claim(self.open(permit.into_index(), 0, summary))
    }

    /// Builds an entry right in a free slot. The pointer is valid until the slot is taken.
    #[inline(always)]
    pub fn occupy(
        &self,
        permit: Permit,
        entry: impl FnOnce() -> Entry,
        recipient: Recipient,
        summary: Summary,
    ) -> (SlotKey, NonNull<Entry>) {
        let index = permit.into_index();
        let cell = &self.slots[usize::from(index)].entry;
        // SAFETY: the permit gave this thread the slot. It is not DONE, so `take` fails. A free
        // slot has no entry to drop.
        let entry = cell.with_mut(|cell| unsafe {
            cell.write(Some(entry()));
            NonNull::from((*cell).as_mut().expect("the entry was written just now"))
        });
        let recipient = if recipient == Recipient::Recv { TO_RECV } else { TAGGED };
        (self.open(index, recipient, summary), entry)
    }

    #[inline]
    fn open(&self, index: u16, recipient: u32, summary: Summary) -> SlotKey {
        let slot = &self.slots[usize::from(index)];
        let previous = generation(slot.state.load(Ordering::Relaxed));
        let generation = (previous + 1) % (1 << SlotKey::GENERATION_BITS);
        slot.report[0].store(0, Ordering::Relaxed);
        slot.size.store(summary.bytes << 16 | summary.requests as u64, Ordering::Relaxed);
        let kind = match summary.kind {
            WorkKind::OneSided => 0,
            WorkKind::Message => MESSAGE,
            WorkKind::Receive => RECEIVE,
            WorkKind::Probe => PROBE,
        };
        slot.state.store(free_state(generation) | POSTED | recipient | kind, Ordering::Release);
        SlotKey { index, generation }
    }

    /// Frees a future's slot if it has completed, and otherwise gives the claim back.
    #[inline]
    pub fn release(&self, claim: Claim) -> Result<(Report, Permit), Claim> {
        let slot = &self.slots[usize::from(claim.0.index)];
        if slot.state.load(Ordering::Acquire) & DONE == 0 {
            return Err(claim);
        }
        Ok((slot.report(), self.free(claim)))
    }

    /// Frees a future's slot that the device does not have, without a hand-off by the drainer.
    /// This ignores WATCHED, so the caller has to wake any `flush`. Any waker must have been
    /// [withdrawn](Self::withdraw).
    #[inline]
    pub fn free(&self, Claim(key): Claim) -> Permit {
        // A `flush` that finds the slot free must also see that its operation failed.
        let state = &self.slots[usize::from(key.index)].state;
        overwrite(state, free_state(key.generation), Ordering::Release);
        Permit::for_freed(key.index)
    }

    /// Returns the slot if `key` names an operation in flight. Keys come from the device, so they
    /// may be stale or wrong.
    #[inline]
    pub fn in_flight(&self, key: SlotKey) -> Option<PostedSlot<'_>> {
        let slot = self.slots.get(usize::from(key.index))?;
        let state = slot.state.load(Ordering::Acquire);
        (is_in_flight(state) && generation(state) == key.generation)
            .then_some(PostedSlot { slot, state })
    }

    pub fn keys_in_flight(&self) -> impl Iterator<Item = SlotKey> {
        (0..).zip(&self.slots).filter_map(|(index, slot)| {
            let state = slot.state.load(Ordering::Relaxed);
            is_in_flight(state).then_some(SlotKey { index, generation: generation(state) })
        })
    }

    pub fn has_tagged_in_flight(&self) -> bool {
        let mut states = self.slots.iter().map(|slot| slot.state.load(Ordering::Relaxed));
        states.any(|state| is_in_flight(state) && state & TAGGED != 0)
    }

    /// Frees a slot that has completed and holds its work.
    #[inline]
    pub fn take(&self, index: u16) -> Option<(Entry, Report, Permit)> {
        let slot = &self.slots[usize::from(index)];
        let free = |state: u32| {
            (state & DONE != 0 && state & HOLDS_WORK != 0).then(|| free_state(generation(state)))
        };
        slot.state.fetch_update(Ordering::Acquire, Ordering::Relaxed, free).ok()?;
        // SAFETY: the exchange cleared DONE, so no other `take` succeeds. Nobody has a permit for
        // the slot yet, so no `occupy` runs.
        let entry = slot.entry.with_mut(|cell| unsafe { (*cell).take() })?;
        Some((entry, slot.report(), Permit::for_freed(index)))
    }

    /// [`take`](Self::take) for an untagged receive.
    ///
    /// # Safety
    ///
    /// The caller must have the sole right to the receive's result, and have seen it completed.
    #[inline(always)]
    pub unsafe fn take_receive(&self, index: u16) -> Option<(Work, Report, Permit)> {
        let slot = &self.slots[usize::from(index)];
        let state = slot.state.load(Ordering::Relaxed);
        overwrite(&slot.state, free_state(generation(state)), Ordering::Relaxed);
        // SAFETY: the caller's promise. Nobody has a permit for the slot yet, so no `occupy` runs.
        let entry = slot.entry.with_mut(|cell| unsafe { (*cell).take() })?;
        Some((entry.work, slot.report(), Permit::for_freed(index)))
    }

    /// Asks for a wake-up on completion. Any earlier waker must have been
    /// [withdrawn](Self::withdraw). Try `release` afterwards.
    #[inline(always)]
    pub fn register(&self, claim: &mut Claim, waker: Waker) {
        let slot = &self.slots[usize::from(claim.0.index)];
        if slot.has_waker.load(Ordering::Acquire) {
            // Another thread is just taking the last waker, so the future has to try again.
            spin_loop();
            return waker.wake();
        }
        // SAFETY: the last waker has been taken, and nobody takes this one before WAITING is set.
        slot.waker.with_mut(|cell| unsafe { cell.write(Some(waker)) });
        slot.has_waker.store(true, Ordering::Relaxed);
        if slot.state.fetch_or(WAITING, Ordering::AcqRel) & DONE != 0 {
            // SAFETY: this thread has set WAITING after DONE.
            drop(unsafe { slot.take_waker() });
        }
    }

    /// Takes the future's waker back, unless it is being woken.
    #[inline]
    pub fn withdraw(&self, claim: &Claim) -> Option<Waker> {
        let slot = &self.slots[usize::from(claim.0.index)];
        let end_wait = |state| is_waiting(state).then_some(state & !WAITING);
        slot.state.fetch_update(Ordering::Acquire, Ordering::Acquire, end_wait).ok()?;
        // SAFETY: this thread has cleared WAITING.
        unsafe { slot.take_waker() }
    }

    /// Moves a cancelled future's work into its slot, and leaves the slot to the drainer. Returns
    /// false if it has completed already, in which case the caller must take it.
    pub fn cancel(&self, claim: Claim, work: Work) -> bool {
        let slot = &self.slots[usize::from(claim.0.index)];
        // SAFETY: the claim was the only one, and `take` fails until CANCELLED is set below.
        slot.entry.with_mut(|cell| unsafe { *cell = Some(Entry { work, tag: 0 }) });
        let _waker = self.withdraw(&claim);
        slot.state.fetch_or(CANCELLED, Ordering::AcqRel) & DONE == 0
    }

    /// Leaves a tagged operation's slot to the drainer. Returns false if it has completed already:
    /// its result has then gone to its recipient, and the slot may be in use again.
    pub fn cancel_occupied(&self, key: SlotKey) -> bool {
        let cancel = |state| {
            (is_in_flight(state) && state & TAGGED != 0 && generation(state) == key.generation)
                .then_some(state | CANCELLED)
        };
        let state = &self.slots[usize::from(key.index)].state;
        state.fetch_update(Ordering::Relaxed, Ordering::Relaxed, cancel).is_ok()
    }

    /// Marks one send in flight as watched. Returns false if there is none.
    pub fn watch_a_send(&self) -> bool {
        let watch = |state| (is_in_flight(state) && is_send(state)).then_some(state | WATCHED);
        self.slots
            .iter()
            .any(|slot| slot.state.fetch_update(Ordering::AcqRel, Ordering::Acquire, watch).is_ok())
    }

    /// Wakes every future without completing anything. What the caller wrote beforehand is
    /// visible to a future that registers afterwards.
    pub fn wake_all(&self) {
        for slot in &self.slots {
            let end_wait = |state| Some(if is_waiting(state) { state & !WAITING } else { state });
            if slot
                .state
                .fetch_update(Ordering::AcqRel, Ordering::Relaxed, end_wait)
                .is_ok_and(is_waiting)
            {
                // SAFETY: this thread has cleared WAITING.
                wake(unsafe { slot.take_waker() });
            }
        }
    }
}

/// The drainer's view of a slot that has not completed.
pub(super) struct PostedSlot<'a> {
    slot: &'a Slot,
    state: u32,
}

impl PostedSlot<'_> {
    pub fn is_send(&self) -> bool {
        is_send(self.state)
    }

    #[inline(always)]
    pub fn summary(&self) -> Summary {
        let kind = match self.state & (RECEIVE | PROBE | MESSAGE) {
            RECEIVE => WorkKind::Receive,
            PROBE => WorkKind::Probe,
            MESSAGE => WorkKind::Message,
            _ => WorkKind::OneSided,
        };
        let size = self.slot.size.load(Ordering::Relaxed);
        Summary { kind, requests: size as u16 as usize, bytes: size >> 16 }
    }

    /// Keeps `report` unless a failure has been recorded, because the requests of a batch that are
    /// flushed complete after the one that failed.
    #[inline(always)]
    pub fn record(&self, report: &Report) {
        if self.slot.report[0].load(Ordering::Relaxed) == 0 {
            for (word, value) in self.slot.report.iter().zip(report.pack()) {
                word.store(value, Ordering::Relaxed);
            }
        }
    }

    #[inline]
    pub fn complete(self) -> Handoff {
        if self.state & TO_RECV != 0 {
            overwrite(&self.slot.state, self.state | DONE, Ordering::Release);
            return Handoff { recipient: Some(Recipient::Recv), waker: None, is_watched: false };
        }
        let before = self.slot.state.fetch_or(DONE, Ordering::AcqRel);
        let recipient = match before & HOLDS_WORK {
            0 => Some(Recipient::Future),
            TAGGED => Some(Recipient::Tagged),
            _ => None,
        };
        // SAFETY: this thread has set DONE beside WAITING.
        let waker = if is_waiting(before) { unsafe { self.slot.take_waker() } } else { None };
        Handoff { recipient, waker, is_watched: before & WATCHED != 0 }
    }
}

#[cfg(all(test, not(rdma_loom)))]
mod tests {
    use super::*;
    use crate::work::Request;

    #[test]
    fn a_slot_is_cancelled_only_while_that_use_of_it_is_in_flight() {
        let table = SlotTable::new(&[0]);
        let summary = Summary { kind: WorkKind::Message, requests: 1, bytes: 0 };
        let occupy = |tag| {
            let entry = || Entry { work: Request::probe().into(), tag };
            table.occupy(Permit::for_freed(0), entry, Recipient::Tagged, summary).0
        };
        let recipient_of = |key| table.in_flight(key).unwrap().complete().recipient;
        let first = occupy(1);
        assert_eq!(recipient_of(first), Some(Recipient::Tagged));
        assert!(!table.cancel_occupied(first));
        assert_eq!(table.take(first.index).unwrap().0.tag, 1);

        let claim = table.claim(Permit::for_freed(0), summary);
        assert!(!table.cancel_occupied(first));
        assert_eq!(recipient_of(claim.key()), Some(Recipient::Future));
        assert!(table.release(claim).is_ok());

        let last = occupy(2);
        assert!(table.cancel_occupied(last));
        assert_eq!(recipient_of(last), None);
    }
}
