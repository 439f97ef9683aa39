//! The three ways to get a result: a future, the queue pair's inbox, or the tagged stream.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Waker, ready};

use super::QueuePair;
use super::completion_queue::Waiter;
use super::ledger::Entry;
use crate::provider::Posted;
use crate::sync::{Reservation, Route, SlotKey};
use crate::{Buffers, Completion, Error, ErrorKind, Failure, Request, Result, Work};

type Posting = Result<(SlotKey, Posted), Failure<Work>>;

impl QueuePair {
    /// Posts a request or a batch when first polled, and resolves when all of it has completed.
    /// If the send queue is full, it waits its turn.
    ///
    /// Cancelled, the work either was never posted or runs to its end, and the queue pair drops
    /// its buffers then.
    #[inline]
    pub fn execute(&self, work: impl Into<Work>) -> Operation<'_> {
        Operation {
            admission: Admission::new(self, Entry { work: work.into(), tag: 0 }),
            slot: None,
            waiter: Waiter::new(self.shared_queue()),
        }
    }

    /// Posts a request or a batch, waiting for room if need be. Its result comes out of the
    /// completion queue with `tag`, and keeps its room until it is taken there.
    ///
    /// Cancelled, the work was not posted.
    pub async fn submit(&self, tag: u64, work: impl Into<Work>) -> Result<(), Failure<Work>> {
        let mut admission = Admission::new(self, Entry { work: work.into(), tag });
        let posting = poll_fn(|cx| admission.poll(cx.waker(), Route::Stream)).await;
        self.detach(posting)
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
    #[inline]
    pub fn post_recv(&self, buffers: impl Into<Buffers>) -> Result<(), Failure<Work>> {
        self.post_now(Entry { work: Request::receive(buffers.into()).into(), tag: 0 }, Route::Inbox)
    }

    /// How many more receives can be posted now. Taking a receive's result frees its room.
    #[inline]
    pub fn receive_room(&self) -> usize {
        self.0.ledger.receive_room.available()
    }

    /// Takes the oldest finished receive from [`post_recv`](Self::post_recv). After a failure it
    /// yields the messages that had arrived, then the cause.
    ///
    /// Cancelling loses nothing: the receives belong to the queue pair.
    pub async fn recv(&self) -> Result<Completion, Failure<Work>> {
        let ledger = &*self.0.ledger;
        let mut watcher = ledger.changed.watcher();
        let mut waiter = Waiter::new(self.shared_queue());
        let check = || {
            let sealed = ledger.cause_if_sealed();
            match ledger.inbox.pop() {
                Some(index) => ledger.collect(index).map(|(_, result)| result),
                None => sealed.map(|cause| Err(Failure::empty_handed(cause.clone()))),
            }
        };
        poll_fn(|cx| waiter.poll(check, || watcher.register(cx.waker()))).await
    }

    /// Waits until no send, write or read is in flight, abandoned ones included. Fails if any
    /// ever failed.
    ///
    /// Cancelling changes nothing.
    pub async fn flush(&self) -> Result<()> {
        let ledger = &*self.0.ledger;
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
        if let Err(error) = self.check(&entry.work) {
            return Err(Failure::new(error, entry.work));
        }
        if !self.0.ledger.room_for(&entry.work).try_take(entry.work.requests().len()) {
            if entry.work.is_receive() && self.0.shared_receives.is_some() {
                let message = "this queue pair's receives are posted on its shared receive queue";
                return Err(Failure::new(Error::invalid(message), entry.work));
            }
            let message = "the queue is full; take some of its results first";
            return Err(Failure::new(Error::new(ErrorKind::WouldBlock, message), entry.work));
        }
        self.detach(self.post(entry, route))
    }

    #[inline]
    fn detach(&self, posting: Posting) -> Result<(), Failure<Work>> {
        if posting?.1 == Posted::AtNextPoll {
            self.shared_queue().demand.kick();
        }
        Ok(())
    }
}

/// Work on its way into the queue.
struct Admission<'a> {
    pair: &'a QueuePair,
    entry: Option<Entry>,
    room: Reservation<'a>,
}

impl<'a> Admission<'a> {
    #[inline]
    fn new(pair: &'a QueuePair, entry: Entry) -> Self {
        let room = pair.0.ledger.room_for(&entry.work).reserve(entry.work.requests().len());
        Self { pair, entry: Some(entry), room }
    }

    #[inline]
    fn poll(&mut self, waker: &Waker, route: Route) -> Poll<Posting> {
        let entry = self.entry.take().expect("an operation was polled after it finished");
        if let Err(error) = self.pair.check(&entry.work) {
            return Poll::Ready(Err(Failure::new(error, entry.work)));
        }
        if self.room.poll(waker).is_ready() {
            return Poll::Ready(self.pair.post(entry, route));
        }
        // A failure just before this joined the line has not woken it.
        if let Some(cause) = self.pair.error() {
            return Poll::Ready(Err(Failure::new(cause, entry.work)));
        }
        self.entry = Some(entry);
        Poll::Pending
    }
}

/// The future of [`QueuePair::execute`].
#[must_use = "an operation is posted only when polled"]
pub struct Operation<'a> {
    admission: Admission<'a>,
    slot: Option<u16>,
    waiter: Waiter<'a>,
}

impl Operation<'_> {
    /// Whether the work is with the device. Work that is posted from now on is ordered after it.
    pub fn is_posted(&self) -> bool {
        self.slot.is_some()
    }
}

impl Future for Operation<'_> {
    type Output = Result<Completion, Failure<Work>>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let pair = this.admission.pair;
        let (index, posted) = match this.slot {
            Some(index) => (index, Posted::Now),
            None => {
                let (key, posted) = ready!(this.admission.poll(cx.waker(), Route::Future))?;
                (*this.slot.insert(key.index), posted)
            }
        };
        let ledger = &*pair.0.ledger;
        let register = || ledger.slots.register(index, cx.waker());
        let check = || match ledger.collect(index) {
            Some((_, result)) => Some(result),
            None => ledger.cause_if_stranded().map(|cause| {
                pair.abandon(index);
                Err(Failure::empty_handed(cause.clone()))
            }),
        };
        let result = ready!(if posted == Posted::AtNextPoll {
            // Draining now would send this alone. The driver sends it with what others post.
            pair.shared_queue().demand.kick();
            this.waiter.sleep(check, register)
        } else {
            this.waiter.poll(check, register)
        });
        this.slot = None;
        Poll::Ready(result)
    }
}

impl Drop for Operation<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(index) = self.slot {
            self.admission.pair.abandon(index);
        }
    }
}

impl fmt::Debug for Operation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").field("posted", &self.slot.is_some()).finish()
    }
}
