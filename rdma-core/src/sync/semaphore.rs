//! A fair semaphore that takes its lock only while somebody waits.
//!
//! Beside its permits it can hold one 16-bit token, so that a permit and a free slot's index
//! change hands in one atomic step.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use super::primitive::{AtomicU64, Mutex, MutexGuard, Ordering, lock};
use super::wake;

/// Set while there are waiters. Newcomers may then take nothing, and only the holder of the wait
/// list's lock lowers the count.
const QUEUED: u64 = 1;
/// Set while a token is held. The token is in the 16 bits above this one.
const HAS_TOKEN: u64 = 2;
/// One permit. The count is in the bits above the token.
const ONE: u64 = HAS_TOKEN << 17;
const TOKEN: u64 = ONE - HAS_TOKEN;

fn token_in(state: u64) -> Option<u16> {
    (state & HAS_TOKEN != 0).then_some((state / (2 * HAS_TOKEN)) as u16)
}

fn after_acquiring(state: u64, count: usize) -> Option<u64> {
    if state & QUEUED == 0 { state.checked_sub(count as u64 * ONE) } else { None }
}

pub(crate) struct Semaphore {
    state: AtomicU64,
    wait_list: Mutex<WaitList>,
}

#[derive(Default)]
struct WaitList {
    /// Sorted by ticket. A waiter whose ticket is no longer here has been granted its permits.
    waiters: VecDeque<Waiter>,
    next_ticket: u64,
}

struct Waiter {
    ticket: u64,
    count: usize,
    waker: Waker,
}

impl WaitList {
    fn position(&self, ticket: u64) -> Option<usize> {
        self.waiters.binary_search_by_key(&ticket, |waiter| waiter.ticket).ok()
    }
}

impl Semaphore {
    pub fn new(permits: usize) -> Self {
        Self { state: AtomicU64::new(permits as u64 * ONE), wait_list: Mutex::default() }
    }

    /// How many permits a newcomer could take now.
    #[inline]
    pub fn available(&self) -> usize {
        let state = self.state.load(Ordering::Relaxed);
        if state & QUEUED == 0 { (state / ONE) as usize } else { 0 }
    }

    #[inline]
    pub fn try_acquire(&self, count: usize) -> bool {
        let acquire = |state| after_acquiring(state, count);
        self.state.fetch_update(Ordering::Acquire, Ordering::Relaxed, acquire).is_ok()
    }

    /// Takes `count` permits, and with them the token if there is one.
    #[inline(always)]
    pub(super) fn try_acquire_with_token(&self, count: usize) -> Option<Option<u16>> {
        let acquire = |state| after_acquiring(state & !TOKEN, count);
        self.state.fetch_update(Ordering::Acquire, Ordering::Relaxed, acquire).ok().map(token_in)
    }

    pub(super) fn take_token(&self) -> Option<u16> {
        token_in(self.state.fetch_and(!TOKEN, Ordering::Acquire))
    }

    /// Returns permits together with a token. Does nothing, and returns false, if a token is held
    /// already or somebody waits.
    #[inline(always)]
    pub(super) fn try_release_with_token(&self, count: usize, token: u16) -> bool {
        let released = count as u64 * ONE + (2 * u64::from(token) + 1) * HAS_TOKEN;
        let release = |state| (state & (QUEUED | HAS_TOKEN) == 0).then(|| state + released);
        self.state.fetch_update(Ordering::Release, Ordering::Relaxed, release).is_ok()
    }

    #[inline]
    pub fn release(&self, count: usize) {
        if self.state.fetch_add(count as u64 * ONE, Ordering::Release) & QUEUED != 0 {
            self.grant(lock(&self.wait_list));
        }
    }

    pub fn acquire(&self, count: usize) -> Acquire<'_> {
        Acquire { semaphore: self, count, ticket: None }
    }

    /// Goes on with a wait that was [suspended](Acquire::suspend) on this semaphore.
    pub fn resume(&self, Ticket { count, number }: Ticket) -> Acquire<'_> {
        Acquire { semaphore: self, count, ticket: Some(number) }
    }

    /// Wakes every waiter without granting anything, so that they can notice a failure.
    pub fn wake_all(&self) {
        let wakers: Vec<_> =
            lock(&self.wait_list).waiters.iter().map(|waiter| waiter.waker.clone()).collect();
        wakers.into_iter().for_each(wake);
    }

    /// Grants permits in order of arrival, so that small requests cannot starve a large one.
    #[cold]
    fn grant<'a>(&'a self, mut list: MutexGuard<'a, WaitList>) {
        loop {
            let available = (self.state.load(Ordering::Relaxed) / ONE) as usize;
            let granted = list.waiters.pop_front_if(|first| first.count <= available);
            if let Some(waiter) = &granted {
                self.state.fetch_sub(waiter.count as u64 * ONE, Ordering::Acquire);
            }
            if list.waiters.is_empty() {
                self.state.fetch_and(!QUEUED, Ordering::Relaxed);
            }
            drop(list);
            let Some(waiter) = granted else { return };
            wake(waiter.waker);
            list = lock(&self.wait_list);
        }
    }
}

/// A wait for permits. Dropping it leaves the wait list, or returns permits that were granted and
/// not yet collected.
pub(crate) struct Acquire<'a> {
    semaphore: &'a Semaphore,
    count: usize,
    ticket: Option<u64>,
}

/// A place in the wait list that borrows nothing. It must be [resumed](Semaphore::resume), or the
/// permits that it is granted are lost.
pub(crate) struct Ticket {
    count: usize,
    number: u64,
}

impl Acquire<'_> {
    /// Keeps the place in the wait list, if there is one, for a caller that cannot keep a borrow.
    pub fn suspend(mut self) -> Option<Ticket> {
        self.ticket.take().map(|number| Ticket { count: self.count, number })
    }

    /// Once this is ready the caller owns the permits, and polling again asks for as many more.
    #[inline]
    pub fn poll(&mut self, waker: &Waker) -> Poll<()> {
        if self.ticket.is_none() && self.semaphore.try_acquire(self.count) {
            return Poll::Ready(());
        }
        self.poll_queued(waker)
    }

    /// Returns whether a wait that has begun has been granted its permits, which the caller then
    /// owns. Otherwise the wait keeps its place and its waker.
    pub fn try_collect(&mut self) -> bool {
        let list = lock(&self.semaphore.wait_list);
        self.ticket.take_if(|ticket| list.position(*ticket).is_none()).is_some()
    }

    #[cold]
    fn poll_queued(&mut self, waker: &Waker) -> Poll<()> {
        let waker = waker.clone();
        let mut list = lock(&self.semaphore.wait_list);
        let Some(ticket) = self.ticket else {
            let ticket = list.next_ticket;
            list.next_ticket += 1;
            list.waiters.push_back(Waiter { ticket, count: self.count, waker });
            self.ticket = Some(ticket);
            self.semaphore.state.fetch_or(QUEUED, Ordering::Relaxed);
            self.semaphore.grant(list);
            return Poll::Pending;
        };
        match list.position(ticket) {
            Some(position) => {
                let stale = std::mem::replace(&mut list.waiters[position].waker, waker);
                // Dropping a waker can drop its task, whose own wait would need this lock.
                drop(list);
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

impl Drop for Acquire<'_> {
    #[inline]
    fn drop(&mut self) {
        let Some(ticket) = self.ticket else { return };
        let mut list = lock(&self.semaphore.wait_list);
        let left = list.position(ticket).and_then(|position| list.waiters.remove(position));
        if left.is_none() {
            self.semaphore.state.fetch_add(self.count as u64 * ONE, Ordering::Release);
        }
        self.semaphore.grant(list);
    }
}

#[cfg(all(test, not(rdma_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_large_request_is_not_overtaken() {
        let semaphore = Semaphore::new(2);
        let mut large = semaphore.acquire(3);
        assert!(large.poll(Waker::noop()).is_pending());
        assert!(!semaphore.try_acquire(1));
        semaphore.release(1);
        assert!(large.poll(Waker::noop()).is_ready());
        assert_eq!(semaphore.available(), 0);
    }

    #[test]
    fn a_waiter_that_leaves_serves_the_next_and_returns_what_was_granted() {
        let semaphore = Semaphore::new(1);
        let (mut first, mut second) = (semaphore.acquire(2), semaphore.acquire(1));
        assert!(first.poll(Waker::noop()).is_pending());
        assert!(second.poll(Waker::noop()).is_pending());
        drop(first);
        assert_eq!(semaphore.available(), 0);
        drop(second);
        assert_eq!(semaphore.available(), 1);
    }
}
