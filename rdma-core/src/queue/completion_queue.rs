//! The completion queue, as its users see it.

use std::fmt;
use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::task::Poll;

use crossbeam_queue::{ArrayQueue, SegQueue};

use super::drain::{Drained, Drainer, Order};
use super::ledger::Ledger;
use super::{CompletionChannel, CompletionQueueOptions, QueuePairOptions, Shape, WorkId};
use crate::sync::{Credits, Demand, DrainLock, Signal, lock};
use crate::{Completion, Device, Error, ErrorKind, Failure, Fields, Result, Work, provider};

/// The tag that an operation was submitted with, and how it ended.
pub type Tagged = (u64, Result<Completion, Failure<Work>>);

/// Where the operations of any number of queue pairs finish. Clones are the same queue.
///
/// Each queue pair reserves room for all that it can have in flight, so the queue cannot overrun.
#[derive(Clone)]
pub struct CompletionQueue(pub(super) Arc<QueueShared>);

pub(super) struct QueueShared {
    pub provider: provider::CompletionQueue,
    pub drainer: DrainLock<Drainer>,
    pub orders: SegQueue<Order>,
    /// Counts completions, so that the driver sees progress that other tasks made.
    pub progress: AtomicU64,
    /// The channel has been armed, and no completion has come since.
    pub is_armed: AtomicBool,
    pub demand: Demand,
    /// Finished tagged operations. Each keeps its slot, so the reserved room bounds this too.
    pub stream: ArrayQueue<(Arc<Ledger>, u16)>,
    pub stream_changed: Signal,
    pub members: Mutex<Members>,
    pub halted: OnceLock<Error>,
    room: Arc<Credits>,
    device: Device,
}

/// The queue pairs' ledgers by index. The drainer keeps a copy that needs no lock.
#[derive(Default)]
pub(super) struct Members {
    pub ledgers: Vec<Weak<Ledger>>,
    pub vacant: Vec<usize>,
}

impl CompletionQueue {
    /// A queue on `device`, and the channel that drives it.
    ///
    /// Keep the channel: dropping it fails every queue pair here with [`ErrorKind::Shutdown`].
    pub fn new(
        device: &Device,
        options: &CompletionQueueOptions,
    ) -> Result<(Self, CompletionChannel)> {
        let CompletionQueueOptions { capacity, wait, required, wanted } = *options;
        let limit = device.limits().queue_capacity().min(WorkId::MAX_LEDGERS);
        if !(1..=limit).contains(&capacity) {
            return Err(Error::invalid(format!(
                "a completion queue on {} holds 1 to {limit} entries, not {capacity}",
                device.name()
            )));
        }
        let provider = device.raw().create_completion_queue(capacity, required, wanted)?;
        if let Some((field, _)) = required.difference(provider.fields()).iter_names().next() {
            let message = format!(
                "{} cannot report the field {field} in completions; ask for it with `want` \
                 instead of `require`, and it reads `None`",
                device.name()
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let shared = Arc::new(QueueShared {
            provider,
            drainer: DrainLock::new(Drainer::default()),
            orders: SegQueue::new(),
            progress: AtomicU64::new(0),
            is_armed: AtomicBool::new(false),
            demand: Demand::default(),
            stream: ArrayQueue::new(capacity),
            stream_changed: Signal::default(),
            members: Mutex::default(),
            halted: OnceLock::new(),
            room: Arc::new(Credits::new(capacity)),
            device: device.clone(),
        });
        tracing::debug!(device = device.name(), capacity, ?wait, "completion queue created");
        Ok((Self(shared.clone()), CompletionChannel::new(shared, wait)))
    }

    /// The device that the queue is on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The optional fields that completions carry: the required ones, and the wanted ones that the
    /// device has.
    pub fn fields(&self) -> Fields {
        self.0.provider.fields()
    }

    /// The room that no queue pair has reserved.
    pub fn room(&self) -> usize {
        if self.0.halted.get().is_some() { 0 } else { self.0.room.available() }
    }

    /// The next finished operation that was submitted with a tag, without blocking.
    pub fn try_next(&self) -> Option<Tagged> {
        loop {
            if let Some(tagged) = self.0.pop_tagged() {
                return Some(tagged);
            }
            if self.0.drain() != Drained::Partly {
                return self.0.pop_tagged();
            }
        }
    }

    /// Waits for the next finished operation that was submitted with a tag. `None` once the
    /// channel is gone or the device has failed, and all that finished before has been taken.
    ///
    /// Cancelling loses nothing.
    pub async fn next(&self) -> Option<Tagged> {
        let mut watcher = self.0.stream_changed.watcher();
        let mut waiter = Waiter::new(&self.0);
        let check = || {
            let halted = self.0.halted.get().is_some();
            self.0.pop_tagged().map(Some).or(halted.then_some(None))
        };
        poll_fn(|cx| waiter.poll(check, || watcher.register(cx.waker()))).await
    }

    pub(crate) fn raw(&self) -> &provider::CompletionQueue {
        &self.0.provider
    }

    /// Reserves room for a queue pair. The ledger must be [retired](Order::Retire) afterwards.
    pub(super) fn admit(&self, shape: Shape, options: &QueuePairOptions) -> Result<Arc<Ledger>> {
        let mut members = lock(&self.0.members);
        if let Some(cause) = self.0.halted.get() {
            return Err(cause.clone());
        }
        if !self.0.room.try_take(options.room()) {
            let message = format!(
                "the queue pair needs room for {} completions, and its completion queue has {} of \
                 {} left; make the completion queue larger, or the depths smaller",
                options.room(),
                self.room(),
                self.0.stream.capacity()
            );
            return Err(Error::new(ErrorKind::ResourcesExhausted, message));
        }
        let index = members.vacant.pop().unwrap_or_else(|| {
            members.ledgers.push(Weak::new());
            members.ledgers.len() - 1
        });
        let census = self.device().census();
        let ledger = Arc::new(Ledger::new(index, shape, options, self.0.room.clone(), census));
        census.enrol(&ledger);
        members.ledgers[index] = Arc::downgrade(&ledger);
        Ok(ledger)
    }
}

impl QueueShared {
    fn pop_tagged(&self) -> Option<Tagged> {
        self.stream.pop().and_then(|(ledger, index)| ledger.collect(index))
    }

    /// Answers every waiter: nothing will deliver completions from now on.
    #[cold]
    pub fn halt(&self, cause: Error) {
        let cause = self.halted.get_or_init(|| cause);
        let ledgers: Vec<_> =
            lock(&self.members).ledgers.iter().filter_map(Weak::upgrade).collect();
        ledgers.iter().for_each(|ledger| ledger.strand(cause));
        self.stream_changed.notify();
        self.demand.kick();
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue")
            .field("device", &self.device().name())
            .field("capacity", &self.0.stream.capacity())
            .finish()
    }
}

/// A future's standing with the driver: counted from when it first has to wait.
pub(super) struct Waiter<'a> {
    queue: &'a QueueShared,
    enlisted: bool,
}

impl<'a> Waiter<'a> {
    #[inline]
    pub fn new(queue: &'a QueueShared) -> Self {
        Self { queue, enlisted: false }
    }

    /// Checks; drains and checks; registers a waker and checks; and only then calls the driver.
    #[inline]
    pub fn poll<T>(&mut self, check: impl Fn() -> Option<T>, register: impl FnOnce()) -> Poll<T> {
        if let Some(value) = check() {
            return Poll::Ready(value);
        }
        self.queue.drain_or_kick();
        if let Some(value) = check() {
            return Poll::Ready(value);
        }
        register();
        if let Some(value) = check() {
            return Poll::Ready(value);
        }
        self.enlist();
        Poll::Pending
    }

    #[inline]
    pub fn enlist(&mut self) {
        if !std::mem::replace(&mut self.enlisted, true) {
            self.queue.demand.enter();
        }
    }
}

impl Drop for Waiter<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.enlisted {
            self.queue.demand.leave();
        }
    }
}
