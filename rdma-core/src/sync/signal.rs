//! Wakes every task that waits for something to change. One waiter needs no lock.

use std::task::Waker;

use super::primitive::{AtomicU32, AtomicWaker, Mutex, Ordering, fence, lock};

const SEATED: u32 = 1;
const CROWDED: u32 = 2;

#[derive(Default)]
pub(crate) struct Signal {
    state: AtomicU32,
    seat: AtomicWaker,
    crowd: Mutex<Crowd>,
}

#[derive(Default)]
struct Crowd {
    /// Sorted by ticket.
    waiters: std::collections::VecDeque<(u64, Waker)>,
    next_ticket: u64,
}

impl Crowd {
    fn remove(&mut self, ticket: u64) -> Option<(u64, Waker)> {
        let position = self.waiters.binary_search_by_key(&ticket, |waiter| waiter.0).ok()?;
        self.waiters.remove(position)
    }
}

impl Signal {
    pub fn watcher(&self) -> Watcher<'_> {
        Watcher { signal: self, place: Place::Outside }
    }

    /// Call after making the change.
    pub fn notify(&self) {
        fence(Ordering::SeqCst);
        let state = self.state.load(Ordering::Relaxed);
        if state & SEATED != 0 {
            self.seat.wake();
        }
        if state & CROWDED != 0 {
            self.wake_crowd();
        }
    }

    #[cold]
    fn wake_crowd(&self) {
        // Later arrivals have seen the change; waking them too might never end.
        let newcomers = lock(&self.crowd).next_ticket;
        loop {
            let mut crowd = lock(&self.crowd);
            let waiter = crowd.waiters.pop_front_if(|waiter| waiter.0 < newcomers);
            if crowd.waiters.is_empty() {
                self.state.fetch_and(!CROWDED, Ordering::Relaxed);
            }
            drop(crowd);
            let Some((_, waker)) = waiter else { return };
            waker.wake();
        }
    }
}

enum Place {
    Outside,
    Seat,
    Crowd(u64),
}

pub(crate) struct Watcher<'a> {
    signal: &'a Signal,
    place: Place,
}

impl Watcher<'_> {
    /// Check for the change after this call: a notification before it is not remembered.
    pub fn register(&mut self, waker: &Waker) {
        let signal = self.signal;
        if !matches!(self.place, Place::Seat) {
            self.leave();
            if signal.state.fetch_or(SEATED, Ordering::Acquire) & SEATED == 0 {
                self.place = Place::Seat;
            } else {
                let mut crowd = lock(&signal.crowd);
                let ticket = crowd.next_ticket;
                crowd.next_ticket += 1;
                crowd.waiters.push_back((ticket, waker.clone()));
                signal.state.fetch_or(CROWDED, Ordering::Relaxed);
                self.place = Place::Crowd(ticket);
            }
        }
        if matches!(self.place, Place::Seat) {
            signal.seat.register(waker);
        }
        fence(Ordering::SeqCst);
    }

    #[inline]
    fn leave(&mut self) {
        match std::mem::replace(&mut self.place, Place::Outside) {
            Place::Outside => {}
            Place::Seat => _ = self.signal.state.fetch_and(!SEATED, Ordering::Release),
            Place::Crowd(ticket) => {
                // Bound, so that the waker is dropped after the lock.
                let _waiter = lock(&self.signal.crowd).remove(ticket);
            }
        }
    }
}

impl Drop for Watcher<'_> {
    #[inline]
    fn drop(&mut self) {
        self.leave();
    }
}
