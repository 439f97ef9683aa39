//! A queue pair's send and receive queues on the device. Work is admitted and posted here, which
//! is where buffers stop being the caller's.

#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, Waker};

use arrayvec::ArrayVec;

use super::RawWorkQueue;
use super::check::Rules;
use super::completion_queue::CompletionQueue;
use super::drain::{Command, CompletionQueueState};
use super::pair_type::QueuePairType;
use super::slot::{Entry, Recipient, Summary};
use super::state::QueuePairState;
use crate::buffer::{Buffer, Buffers};
use crate::error::{Error, ErrorKind, Result};
use crate::log;
use crate::memory::ProtectionDomain;
use crate::options::QueuePairOptions;
use crate::provider::{PostError, RECEIVE_CHAIN};
use crate::sync::{Acquire, Permit};
use crate::work::{Failure, Posted, Request, SlotKey, Work, WorkId, WorkKind};

/// What all clones of one queue pair share.
pub(super) struct WorkQueues {
    /// This is taken only by `drop`.
    pub provider: ManuallyDrop<RawWorkQueue>,
    pub state: Arc<QueuePairState>,
    pub queue: CompletionQueue,
    pub rules: Rules,
    pub is_connected: AtomicBool,
    /// Whether a connection has been started. There is never a second.
    pub is_claimed: AtomicBool,
    /// The queue that receives are taken from, which must outlive this one.
    pub shared_receives: Option<Arc<Self>>,
}

impl WorkQueues {
    /// `create` makes the device's part, no deeper than `options` says.
    pub fn new<Q: Into<RawWorkQueue>>(
        domain: &ProtectionDomain,
        queue: &CompletionQueue,
        (pair_type, options): (QueuePairType, &QueuePairOptions),
        shared_receives: Option<Arc<Self>>,
        create: impl FnOnce() -> Result<Q>,
    ) -> Result<Arc<Self>> {
        let device = domain.device();
        if device != queue.device() {
            return Err(Error::invalid(format!(
                "the protection domain is on {} and the completion queue on {}; use one device",
                device.name(),
                queue.device().name()
            )));
        }
        let state = queue.admit(pair_type, options)?;
        let provider =
            create().inspect_err(|_| queue.state().command(Command::Retire(state.clone())))?.into();
        let number = provider.number();
        state.number.store(number, Ordering::Relaxed);
        let this = Arc::new(Self {
            provider: ManuallyDrop::new(provider),
            state,
            queue: queue.clone(),
            rules: Rules::new(domain, pair_type, options),
            is_connected: AtomicBool::new(pair_type != QueuePairType::Connected),
            is_claimed: AtomicBool::new(false),
            shared_receives,
        });
        let weak = Arc::downgrade(&this);
        this.provider.on_fatal_error(Arc::new(move |cause| {
            weak.upgrade().inspect(|this| this.handle_fatal_error(&cause));
        }));
        log::debug!(device = device.name(), number, ?pair_type, "queue pair created");
        Ok(this)
    }

    #[inline(always)]
    pub fn completions(&self) -> &CompletionQueueState {
        self.queue.state()
    }

    #[inline(always)]
    pub fn check(&self, work: &Work) -> Result<Summary> {
        if self.is_working()
            && let Some(summary) = self.rules.check_usual(work)
        {
            return Ok(summary);
        }
        self.check_fully(work)
    }

    /// Whether the queue pair is connected, and has not failed.
    #[inline(always)]
    pub fn is_working(&self) -> bool {
        self.is_connected.load(Ordering::Acquire) && self.state.cause.get().is_none()
    }

    #[inline(never)]
    pub fn check_fully(&self, work: &Work) -> Result<Summary> {
        if let Some(cause) = self.state.cause.get() {
            return Err(cause.clone());
        }
        if work.is_receive() && self.shared_receives.is_some() {
            let message = "this queue pair's receives are posted on its shared receive queue";
            return Err(Error::invalid(message));
        }
        if !work.is_receive() && !self.is_connected.load(Ordering::Acquire) {
            return Err(Error::new(ErrorKind::NotConnected, "connect the queue pair first"));
        }
        self.rules.check(work)
    }

    /// Checks the work and takes a slot for it. While the queue is full, `acquire` keeps the
    /// caller's place among those who wait.
    #[inline(always)]
    pub fn poll_admit<'a>(
        &'a self,
        work: &Work,
        acquire: &mut Option<Acquire<'a>>,
        waker: &Waker,
    ) -> Poll<Result<(Summary, Permit)>> {
        let summary = self.check(work)?;
        let slots = self.state.slots_for(summary.kind);
        if acquire.is_none()
            && let Some(permit) = slots.try_acquire(summary.requests)
        {
            return Poll::Ready(Ok((summary, permit)));
        }
        let acquire = acquire.get_or_insert_with(|| slots.semaphore.acquire(summary.requests));
        self.poll_full(work, acquire, waker).map_ok(|()| (summary, slots.take_slot()))
    }

    #[cold]
    fn poll_full(&self, work: &Work, acquire: &mut Acquire<'_>, waker: &Waker) -> Poll<Result<()>> {
        if acquire.poll(waker).is_ready() {
            return Poll::Ready(Ok(()));
        }
        // A failure from just before this joined the wait list has not woken it.
        self.check_fully(work)?;
        Poll::Pending
    }

    /// Posts work that no future waits for, or fails with `WouldBlock` if the queue is full.
    #[inline]
    pub fn try_post(&self, entry: Entry, recipient: Recipient) -> Result<(), Failure<Work>> {
        let admitted = self.check(&entry.work).and_then(|summary| {
            let permit = self.state.slots_for(summary.kind).try_acquire(summary.requests);
            Ok((summary, permit.ok_or_else(|| self.why_full(&entry.work))?))
        });
        match admitted {
            Ok(admitted) => self.post_detached(|| entry, admitted, recipient),
            Err(error) => Err(Failure::new(error, entry.work)),
        }
    }

    /// A queue pair with shared receives has no slots for its own, which only the full check tells
    /// from a queue that is full.
    #[cold]
    fn why_full(&self, work: &Work) -> Error {
        self.check_fully(work).err().unwrap_or_else(|| {
            Error::new(ErrorKind::WouldBlock, "the queue is full; take some of its results first")
        })
    }

    /// Posts a receive whose result goes to `recv`.
    #[inline(always)]
    pub fn post_receive(&self, buffers: Buffers) -> Result<(), Failure<Work>> {
        let entry = |buffers| Entry { work: Request::receive(buffers).into(), tag: 0 };
        // Admitting the usual receive first lets its request be built right in the slot.
        if self.state.cause.get().is_none()
            && let Some(summary) = self.rules.check_usual_receive(&buffers)
            && let Some(permit) = self.state.receive_slots.try_acquire(1)
        {
            return self.post_detached(|| entry(buffers), (summary, permit), Recipient::Recv);
        }
        self.try_post(entry(buffers), Recipient::Recv)
    }

    /// Posts receives in chains, until the queue is full or `buffers` ends.
    pub fn post_receives(&self, mut buffers: impl Iterator<Item = Buffer>) -> Result<()> {
        let room = &self.state.receive_slots.semaphore;
        loop {
            let wanted = room.available().min(RECEIVE_CHAIN);
            let chain: ArrayVec<_, RECEIVE_CHAIN> = buffers.by_ref().take(wanted).collect();
            let is_last = chain.len() < RECEIVE_CHAIN;
            if chain.len() > 1
                && self.state.cause.get().is_none()
                && chain.iter().all(|buffer| buffer.domain_id() == self.rules.domain.id())
                && room.try_acquire(chain.len())
            {
                self.post_receive_chain(chain)?;
            } else {
                chain.into_iter().try_for_each(|buffer| self.post_receive(buffer.into()))?;
            }
            if is_last {
                return Ok(());
            }
        }
    }

    /// The caller has checked the buffers, and has taken a permit for each.
    fn post_receive_chain(&self, buffers: ArrayVec<Buffer, RECEIVE_CHAIN>) -> Result<()> {
        let (state, mut chain) = (&*self.state, ArrayVec::<_, RECEIVE_CHAIN>::new());
        let summary = Summary { kind: WorkKind::Receive, requests: 1, bytes: 0 };
        for buffer in buffers {
            let entry = || Entry { work: Request::receive(buffer.into()).into(), tag: 0 };
            let permit = state.receive_slots.take_slot();
            let (key, entry) = state.slots.occupy(permit, entry, Recipient::Recv, summary);
            // SAFETY: the slot cannot be taken before it has been posted.
            let request = NonNull::from(unsafe { entry.as_ref() }.work.requests()).cast();
            chain.push((request, WorkId::new(state.index, key)));
        }
        // SAFETY: each request has one buffer. Its slot keeps it until the device completes it,
        // refuses it, or has destroyed the queue pair.
        unsafe { self.provider.post_receives(&chain) }.map_err(|(posted, error)| {
            for (_, id) in &chain[posted..] {
                let _ = self.take_back(id.key(), PostError { error: error.clone(), partly: false });
            }
            error
        })
    }

    /// Posts admitted work that no future waits for.
    #[inline(always)]
    pub fn post_detached(
        &self,
        entry: impl FnOnce() -> Entry,
        (summary, permit): (Summary, Permit),
        recipient: Recipient,
    ) -> Result<(), Failure<Work>> {
        let (key, entry) = self.state.slots.occupy(permit, entry, recipient, summary);
        // SAFETY: the slot cannot be taken before it has been posted, and keeps the work until the
        // device completes it, refuses all of it, or has destroyed the queue pair.
        let posted =
            unsafe { self.post(key, NonNull::from(entry.as_ref().work.requests()), summary.kind) };
        match posted {
            Ok(Posted::Now) => {}
            Ok(Posted::AtNextPoll) => self.completions().kick(),
            Err(refusal) => return self.take_back(key, refusal),
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The requests must have been admitted. They and their buffers must be kept, out of every
    /// user's reach, until the device completes `key`, refuses all of them, or has destroyed the
    /// queue pair.
    #[inline(always)]
    pub unsafe fn post(
        &self,
        key: SlotKey,
        requests: NonNull<[Request]>,
        kind: WorkKind,
    ) -> Result<Posted, PostError> {
        let id = WorkId::new(self.state.index, key);
        // SAFETY: the caller's promise. Admission has limited the requests and their buffers.
        unsafe {
            if kind == WorkKind::Receive {
                self.provider.post_receive(requests.cast(), id).map(|()| Posted::Now)
            } else {
                self.provider.post_send(requests, id)
            }
        }
    }

    /// Deals with detached work that the device refused. Succeeds if the device took all of it
    /// after all, and its result is already on its way.
    #[cold]
    fn take_back(&self, key: SlotKey, refusal: PostError) -> Result<(), Failure<Work>> {
        let (state, PostError { error, partly }) = (&self.state, refusal);
        if partly {
            let driver = &self.completions().driver;
            driver.add_waiter();
            let is_cancelled = state.slots.cancel_occupied(key);
            if !is_cancelled {
                driver.remove_waiter();
            }
            self.abandon(&error);
            return if is_cancelled { Err(Failure::empty_handed(error)) } else { Ok(()) };
        }
        state.slots.in_flight(key).map(|slot| slot.complete());
        state.changed.notify_all();
        Err(match state.take_result(key.index) {
            Some((_, Ok(completion))) => Failure::new(error, completion.into_work()),
            _ => Failure::empty_handed(error),
        })
    }

    /// Moves the queue pair to the error state, so that the device flushes what is in flight.
    pub fn fail(&self, cause: Error) {
        // The real cause may be in the queue already: peers disconnect after refusing a request.
        self.completions().drain_or_kick();
        let cause = self.state.cause.get_or_init(|| cause);
        match self.provider.fail() {
            Ok(()) => self.completions().command(Command::Stop(self.state.clone())),
            Err(error) => {
                log::warn!(number = self.provider.number(), %error, "queue pair will not flush");
                self.abandon(cause);
            }
        }
    }

    /// Fails the queue pair without counting on the device to flush.
    pub fn abandon(&self, cause: &Error) {
        self.state.cause.get_or_init(|| cause.clone());
        let _ = self.provider.fail();
        self.completions().drain_or_kick();
        self.state.abandon(cause);
    }

    /// Some adapters call a lost peer a fatal error too, and give the real cause in a completion.
    /// So where a flush can be forced, the completions are left to say what happened.
    fn handle_fatal_error(&self, cause: &Error) {
        if self.state.pair_type == QueuePairType::SharedReceives || self.provider.fail().is_err() {
            self.abandon(cause);
        }
    }
}

impl Drop for WorkQueues {
    fn drop(&mut self) {
        let dropped = || Error::new(ErrorKind::Disconnected, "the queue pair was dropped");
        self.state.cause.get_or_init(dropped);
        // SAFETY: the field is not used again.
        let mut provider = unsafe { ManuallyDrop::take(&mut self.provider) };
        // Adapters discard a queue pair's completions when it is destroyed. If anybody can still
        // take them, it is flushed first, and destroyed once they have been delivered.
        let has_takers = self.shared_receives.is_some() || self.state.slots.has_tagged_in_flight();
        let is_flushing = has_takers && provider.fail().is_ok();
        let flush_event = provider.flush_event();

        // These own memory that the device may use, so they leak unless it lets go.
        let owners = ManuallyDrop::new((self.state.clone(), self.shared_receives.take()));
        let queue = self.queue.clone();
        let destroy = move || {
            // SAFETY: this is the queue pair's last use.
            if let Err(error) = unsafe { provider.destroy() } {
                log::warn!(%error, "leaking the buffers of a queue pair");
                return owners.0.abandon(&error);
            }
            drop(provider);
            let (state, _shared_receives) = ManuallyDrop::into_inner(owners);
            queue.state().command(Command::Retire(state));
        };
        if !is_flushing {
            return destroy();
        }
        let queue = self.queue.clone();
        let after_flush = move || queue.state().command(Command::Destroy(Box::new(destroy)));
        match flush_event {
            Some(event) => event(Box::new(after_flush)),
            None => after_flush(),
        }
    }
}
