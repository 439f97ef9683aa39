//! Wakes the tasks that wait for something to change. A single waiter needs no lock.

use std::collections::VecDeque;
use std::task::Waker;

use super::primitive::{AtomicU32, AtomicWaker, Mutex, Ordering, fence, lock};
use super::wake;

/// A waiter owns the waker cell.
const HAS_FIRST: u32 = 1;
/// The wait list is not empty.
const HAS_OTHERS: u32 = 2;

#[derive(Default)]
pub(crate) struct Notify {
    state: AtomicU32,
    first: AtomicWaker,
    others: Mutex<WaitList>,
}

#[derive(Default)]
struct WaitList {
    /// Sorted by ticket.
    waiters: VecDeque<(u64, Waker)>,
    next_ticket: u64,
}

impl WaitList {
    fn remove(&mut self, ticket: u64) -> Option<(u64, Waker)> {
        let position = self.waiters.binary_search_by_key(&ticket, |waiter| waiter.0).ok()?;
        self.waiters.remove(position)
    }
}

impl Notify {
    pub fn notified(&self) -> Notified<'_> {
        Notified { notify: self, registration: Registration::None }
    }

    /// Wakes all that are registered. Call it after making the change.
    pub fn notify_all(&self) {
        // With the fence in `register`, either this sees the waiter or the waiter sees the change.
        fence(Ordering::SeqCst);
        let state = self.state.load(Ordering::Relaxed);
        if state & HAS_FIRST != 0 {
            wake(self.first.take());
        }
        if state & HAS_OTHERS != 0 {
            self.wake_others();
        }
    }

    /// Wakes one waiter that has not been woken yet, if there is one and `is_needed` says so. Call
    /// it after making the change. A waiter that then leaves without dealing with all of the change
    /// has to call this in turn. Returns false if no waiter needed waking.
    #[inline]
    pub fn notify_one(&self, is_needed: impl FnOnce() -> bool) -> bool {
        fence(Ordering::SeqCst);
        let state = self.state.load(Ordering::Relaxed);
        if state == 0 || !is_needed() {
            return false;
        }
        match (state & HAS_FIRST != 0).then(|| self.first.take()).flatten() {
            Some(waker) => wake(waker),
            None if state & HAS_OTHERS != 0 => wake(self.pop_other(u64::MAX)),
            None => {}
        }
        true
    }

    #[cold]
    fn wake_others(&self) {
        // Waiters that register from now on have seen the change, and waking them might never end.
        let newcomers = lock(&self.others).next_ticket;
        std::iter::from_fn(|| self.pop_other(newcomers)).for_each(wake);
    }

    /// Takes the oldest listed waiter, if its ticket is below `limit`.
    #[cold]
    fn pop_other(&self, limit: u64) -> Option<Waker> {
        let mut others = lock(&self.others);
        let waiter = others.waiters.pop_front_if(|waiter| waiter.0 < limit);
        if others.waiters.is_empty() {
            self.state.fetch_and(!HAS_OTHERS, Ordering::Relaxed);
        }
        waiter.map(|(_, waker)| waker)
    }
}

enum Registration {
    None,
    First,
    Listed(u64),
}

/// One task's wait on a [`Notify`].
pub(crate) struct Notified<'a> {
    notify: &'a Notify,
    registration: Registration,
}

impl Notified<'_> {
    /// Asks for a wake-up. Check for the change after this call, since a notification from before
    /// it is not remembered.
    pub fn register(&mut self, waker: &Waker) {
        let notify = self.notify;
        if !matches!(self.registration, Registration::First) {
            self.deregister();
            if notify.state.fetch_or(HAS_FIRST, Ordering::Acquire) & HAS_FIRST == 0 {
                self.registration = Registration::First;
            } else {
                let waker = waker.clone();
                let mut others = lock(&notify.others);
                let ticket = others.next_ticket;
                others.next_ticket += 1;
                others.waiters.push_back((ticket, waker));
                notify.state.fetch_or(HAS_OTHERS, Ordering::Relaxed);
                self.registration = Registration::Listed(ticket);
            }
        }
        if matches!(self.registration, Registration::First) {
            notify.first.register(waker);
        }
        fence(Ordering::SeqCst);
    }

    #[inline]
    pub fn is_registered(&self) -> bool {
        !matches!(self.registration, Registration::None)
    }

    #[inline]
    pub fn deregister(&mut self) {
        match std::mem::replace(&mut self.registration, Registration::None) {
            Registration::None => {}
            Registration::First => _ = self.notify.state.fetch_and(!HAS_FIRST, Ordering::Release),
            Registration::Listed(ticket) => {
                // The binding makes the waker outlive the lock's guard, which is a temporary.
                let _waiter = lock(&self.notify.others).remove(ticket);
            }
        }
    }
}

impl Drop for Notified<'_> {
    #[inline]
    fn drop(&mut self) {
        self.deregister();
    }
}
