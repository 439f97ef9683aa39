//! The three ways to get a result: a future, the queue pair's inbox, or the tagged stream.

use std::future::poll_fn;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Poll, Waker, ready};

use super::check::Summary;
use super::completion_queue::Waiter;
use super::ledger::Entry;
use super::{Operation, QueuePair};
use crate::sync::{Kind, Reservation, Route, Vacancy};
use crate::{Buffers, Completion, Error, ErrorKind, Failure, Request, Result, Work};

impl QueuePair {
    /// Posts a request or a batch when first polled, and resolves when all of it has completed.
    /// If the send queue is full, it waits its turn.
    ///
    /// Cancelled, the work either was never posted or runs to its end, and the queue pair drops
    /// its buffers then.
    #[inline]
    pub fn execute(&self, work: impl Into<Work>) -> Operation<'_> {
        Operation::new(self, work.into())
    }

    /// Posts a request or a batch, waiting for room if need be. Its result comes out of the
    /// completion queue with `tag`, and keeps its room until it is taken there.
    ///
    /// Cancelled, the work was not posted.
    pub async fn submit(&self, tag: u64, work: impl Into<Work>) -> Result<(), Failure<Work>> {
        let work = work.into();
        if work.is_receive() && self.0.shared_receives.is_some() {
            return Err(Failure::new(self.no_room(Kind::Receive), work));
        }
        let mut room = None;
        let admitted = poll_fn(|cx| self.poll_room(&work, &mut room, cx.waker())).await;
        match admitted {
            Ok(admitted) => self.post_detached(Entry { work, tag }, admitted, Route::Stream),
            Err(error) => Err(Failure::new(error, work)),
        }
    }

    /// [`submit`](Self::submit), failing with [`ErrorKind::WouldBlock`] instead of waiting.
    #[inline]
    pub fn try_submit(&self, tag: u64, work: impl Into<Work>) -> Result<(), Failure<Work>> {
        self.post_now(Entry { work: work.into(), tag }, Route::Stream)
    }

    /// Posts a receive whose result comes out of the completion queue with `tag`. Fails with
    /// [`ErrorKind::WouldBlock`] if there is no [room](Self::receive_room).
    #[inline]
    pub fn submit_recv(&self, tag: u64, buffers: impl Into<Buffers>) -> Result<(), Failure<Work>> {
        self.try_submit(tag, Request::receive(buffers.into()))
    }

    /// Posts a receive whose result [`recv`](Self::recv) yields. Fails with
    /// [`ErrorKind::WouldBlock`] if there is no [room](Self::receive_room).
    #[inline(always)]
    pub fn post_recv(&self, buffers: impl Into<Buffers>) -> Result<(), Failure<Work>> {
        let entry = |buffers| Entry { work: Request::receive(buffers).into(), tag: 0 };
        let buffers = buffers.into();
        // Admitting the usual receive first lets its request be built right in the slot.
        if let Some(summary) = self.recognise_receive(&buffers)
            && let Some(vacancy) = self.0.ledger.receive_room.try_enter(1)
        {
            return self.post_detached(entry(buffers), (summary, vacancy), Route::Inbox);
        }
        self.post_now(entry(buffers), Route::Inbox)
    }

    /// How many more receives can be posted now. Taking a receive's result frees its room.
    #[inline]
    pub fn receive_room(&self) -> usize {
        self.0.ledger.receive_room.credits.available()
    }

    /// Takes the oldest finished receive from [`post_recv`](Self::post_recv). After a failure it
    /// yields the messages that had arrived, then the cause.
    ///
    /// Cancelling loses nothing: the receives belong to the queue pair.
    #[inline]
    pub fn recv(&self) -> impl Future<Output = Result<Completion, Failure<Work>>> + Send {
        let ledger = &*self.0.ledger;
        let mut watcher = ledger.changed.watcher();
        let mut waiter = Waiter::new(self.shared_queue());
        // Only the slot's index is waited for, so that the result moves once.
        let mut arrival = move |waker: &Waker| {
            let check = || {
                let sealed = ledger.cause_if_sealed();
                ledger.inbox.pop().map(Ok).or(sealed.map(Err))
            };
            waiter.poll(check, || watcher.register(waker))
        };
        poll_fn(
            #[inline(always)]
            move |cx| loop {
                let index = ready!(arrival(cx.waker()))
                    .map_err(|cause| Failure::empty_handed(cause.clone()))?;
                if let Some((_, result)) = ledger.collect(index) {
                    return Poll::Ready(result);
                }
            },
        )
    }

    /// Waits until no send, write or read is in flight, abandoned ones included. Fails if any
    /// ever failed.
    ///
    /// Cancelling changes nothing.
    pub async fn flush(&self) -> Result<()> {
        let ledger = &*self.0.ledger;
        let _counted = Counted::new(&ledger.flushes);
        let mut watcher = ledger.changed.watcher();
        let mut waiter = Waiter::new(self.shared_queue());
        let check = || {
            if ledger.slots.watch_a_send() {
                return ledger.cause_if_stranded().cloned().map(Err);
            }
            if !ledger.send_failed.load(Ordering::Relaxed) {
                return Some(Ok(()));
            }
            ledger.cause_if_sealed().cloned().map(Err)
        };
        poll_fn(|cx| waiter.poll(check, || watcher.register(cx.waker()))).await
    }

    #[inline]
    fn post_now(&self, entry: Entry, route: Route) -> Result<(), Failure<Work>> {
        let admitted = self.check(&entry.work).and_then(|summary| {
            let vacancy = self.0.ledger.room_for(summary.kind).try_enter(summary.requests);
            Ok((summary, vacancy.ok_or_else(|| self.no_room(summary.kind))?))
        });
        match admitted {
            Ok(admitted) => self.post_detached(entry, admitted, route),
            Err(error) => Err(Failure::new(error, entry.work)),
        }
    }

    #[cold]
    fn no_room(&self, kind: Kind) -> Error {
        if kind == Kind::Receive && self.0.shared_receives.is_some() {
            return Error::invalid(
                "this queue pair's receives are posted on its shared receive queue",
            );
        }
        Error::new(ErrorKind::WouldBlock, "the queue is full; take some of its results first")
    }

    /// Checks the work and takes room for it, keeping its place in the line in `place`.
    #[inline(always)]
    pub(super) fn poll_room<'a>(
        &'a self,
        work: &Work,
        place: &mut Option<Reservation<'a>>,
        waker: &Waker,
    ) -> Poll<Result<(Summary, Vacancy)>> {
        let summary = self.check(work)?;
        let room = self.0.ledger.room_for(summary.kind);
        if place.is_none()
            && let Some(vacancy) = room.try_enter(summary.requests)
        {
            return Poll::Ready(Ok((summary, vacancy)));
        }
        let place = place.get_or_insert_with(|| room.credits.reserve(summary.requests));
        self.poll_in_line(place, waker).map_ok(|()| (summary, room.vacancy()))
    }

    #[cold]
    fn poll_in_line(&self, place: &mut Reservation<'_>, waker: &Waker) -> Poll<Result<()>> {
        if place.poll(waker).is_ready() {
            return Poll::Ready(Ok(()));
        }
        // A failure just before this joined the line has not woken it.
        self.error().map_or(Poll::Pending, |cause| Poll::Ready(Err(cause)))
    }
}

/// Is in a count for as long as it lives.
struct Counted<'a>(&'a AtomicUsize);

impl<'a> Counted<'a> {
    fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Ordering::Relaxed);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
