//! A fair semaphore that takes its lock only while somebody waits.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use super::primitive::{AtomicU64, Mutex, MutexGuard, Ordering, lock};

/// Set while the line is not empty. Newcomers may then take nothing, and only the holder of the
/// line's lock lowers the count.
const QUEUED: u64 = 1;
/// One token can be left with the credits, for the next taker. It is in the 16 bits above this.
const HAS_TOKEN: u64 = 2;
const ONE: u64 = HAS_TOKEN << 17;
const TOKEN: u64 = ONE - HAS_TOKEN;

fn token_in(state: u64) -> Option<u16> {
    (state & HAS_TOKEN != 0).then_some((state / (2 * HAS_TOKEN)) as u16)
}

fn after_taking(state: u64, count: usize) -> Option<u64> {
    if state & QUEUED == 0 { state.checked_sub(count as u64 * ONE) } else { None }
}

pub(crate) struct Credits {
    state: AtomicU64,
    line: Mutex<Line>,
}

#[derive(Default)]
struct Line {
    /// Sorted by ticket. A ticket that has left the line has been granted.
    waiters: VecDeque<Waiter>,
    next_ticket: u64,
}

struct Waiter {
    ticket: u64,
    count: usize,
    waker: Waker,
}

impl Line {
    fn position(&self, ticket: u64) -> Option<usize> {
        self.waiters.binary_search_by_key(&ticket, |waiter| waiter.ticket).ok()
    }
}

impl Credits {
    pub fn new(count: usize) -> Self {
        Self { state: AtomicU64::new(count as u64 * ONE), line: Mutex::default() }
    }

    /// How many a newcomer could take now.
    pub fn available(&self) -> usize {
        let state = self.state.load(Ordering::Relaxed);
        if state & QUEUED == 0 { (state / ONE) as usize } else { 0 }
    }

    #[inline]
    pub fn try_take(&self, count: usize) -> bool {
        let take = |state| after_taking(state, count);
        self.state.fetch_update(Ordering::Acquire, Ordering::Relaxed, take).is_ok()
    }

    /// Takes the token as well, if there is one.
    #[inline(always)]
    pub(super) fn try_take_with_token(&self, count: usize) -> Option<Option<u16>> {
        let take = |state| after_taking(state & !TOKEN, count);
        self.state.fetch_update(Ordering::Acquire, Ordering::Relaxed, take).ok().map(token_in)
    }

    pub(super) fn take_token(&self) -> Option<u16> {
        token_in(self.state.fetch_and(!TOKEN, Ordering::Acquire))
    }

    /// Gives nothing if there is a token already, or somebody waits.
    #[inline(always)]
    pub(super) fn try_give_with_token(&self, count: usize, token: u16) -> bool {
        let gift = count as u64 * ONE + (2 * u64::from(token) + 1) * HAS_TOKEN;
        let give = |state| (state & (QUEUED | HAS_TOKEN) == 0).then(|| state + gift);
        self.state.fetch_update(Ordering::Release, Ordering::Relaxed, give).is_ok()
    }

    #[inline]
    pub fn give(&self, count: usize) {
        if self.state.fetch_add(count as u64 * ONE, Ordering::Release) & QUEUED != 0 {
            self.serve(lock(&self.line));
        }
    }

    pub fn reserve(&self, count: usize) -> Reservation<'_> {
        Reservation { credits: self, count, ticket: None }
    }

    /// Wakes the whole line without granting anything, so that it can notice a failure.
    pub fn rouse(&self) {
        let wakers: Vec<_> =
            lock(&self.line).waiters.iter().map(|waiter| waiter.waker.clone()).collect();
        wakers.into_iter().for_each(Waker::wake);
    }

    /// Grants in order of arrival, so that small requests cannot starve a large one.
    #[cold]
    fn serve<'a>(&'a self, mut line: MutexGuard<'a, Line>) {
        loop {
            let available = (self.state.load(Ordering::Acquire) / ONE) as usize;
            let granted = line.waiters.pop_front_if(|first| first.count <= available);
            if let Some(waiter) = &granted {
                self.state.fetch_sub(waiter.count as u64 * ONE, Ordering::Acquire);
            }
            if line.waiters.is_empty() {
                self.state.fetch_and(!QUEUED, Ordering::Relaxed);
            }
            drop(line);
            let Some(waiter) = granted else { return };
            waiter.waker.wake();
            line = lock(&self.line);
        }
    }
}

/// A place in the line. Dropping it gives up the place, or the credits that were not collected.
pub(crate) struct Reservation<'a> {
    credits: &'a Credits,
    count: usize,
    ticket: Option<u64>,
}

impl Reservation<'_> {
    /// Once this is ready, the caller owns the credits and the reservation can be used again.
    #[inline]
    pub fn poll(&mut self, waker: &Waker) -> Poll<()> {
        if self.ticket.is_none() && self.credits.try_take(self.count) {
            return Poll::Ready(());
        }
        self.poll_in_line(waker)
    }

    #[cold]
    fn poll_in_line(&mut self, waker: &Waker) -> Poll<()> {
        let mut line = lock(&self.credits.line);
        let Some(ticket) = self.ticket else {
            let ticket = line.next_ticket;
            line.next_ticket += 1;
            line.waiters.push_back(Waiter { ticket, count: self.count, waker: waker.clone() });
            self.ticket = Some(ticket);
            self.credits.state.fetch_or(QUEUED, Ordering::AcqRel);
            self.credits.serve(line);
            return Poll::Pending;
        };
        match line.position(ticket) {
            Some(position) => {
                let stale = std::mem::replace(&mut line.waiters[position].waker, waker.clone());
                // Dropping a waker can drop its task, and with it another reservation.
                drop(line);
                drop(stale);
                Poll::Pending
            }
            None => {
                self.ticket = None;
                Poll::Ready(())
            }
        }
    }
}

impl Drop for Reservation<'_> {
    #[inline]
    fn drop(&mut self) {
        let Some(ticket) = self.ticket else { return };
        let mut line = lock(&self.credits.line);
        let left = line.position(ticket).and_then(|position| line.waiters.remove(position));
        if left.is_none() {
            self.credits.state.fetch_add(self.count as u64 * ONE, Ordering::Release);
        }
        self.credits.serve(line);
    }
}

#[cfg(all(test, not(rdma_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_large_request_is_not_overtaken() {
        let credits = Credits::new(2);
        let mut large = credits.reserve(3);
        assert!(large.poll(Waker::noop()).is_pending());
        assert!(!credits.try_take(1));
        credits.give(1);
        assert!(large.poll(Waker::noop()).is_ready());
        assert_eq!(credits.available(), 0);
    }

    #[test]
    fn leaving_the_line_serves_the_next_and_returns_what_was_granted() {
        let credits = Credits::new(1);
        let (mut first, mut second) = (credits.reserve(2), credits.reserve(1));
        assert!(first.poll(Waker::noop()).is_pending());
        assert!(second.poll(Waker::noop()).is_pending());
        drop(first);
        assert_eq!(credits.available(), 0);
        drop(second);
        assert_eq!(credits.available(), 1);
    }
}
