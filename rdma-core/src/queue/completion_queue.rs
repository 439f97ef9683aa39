//! The completion queue, as its users see it.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;

use super::RawCompletionQueue;
use super::channel::CompletionChannel;
use super::completion_options::CompletionQueueOptions;
use super::drain::{Command, CompletionQueueState, Drained};
use super::pair_type::QueuePairType;
use super::state::{QueuePairState, Tagged};
use super::waiter::Waiter;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::options::QueuePairOptions;
use crate::sync::{Semaphore, lock};
use crate::work::{Fields, WorkId};
use crate::{log, provider};

/// Where the operations of any number of queue pairs finish. Clones are the same queue.
///
/// Each queue pair reserves room for all that it can have in flight, so the queue cannot overrun.
///
/// # Examples
///
/// An event loop takes tagged results, and turns the channel before it blocks:
///
/// ```
/// use rdma_core::*;
///
/// let device = Device::open(Device::SOFT)?;
/// let options = CompletionQueueOptions::new().wait(Wait::Sleep);
/// let (queue, mut channel) = CompletionQueue::new(&device, &options)?;
/// let poll = mio::Poll::new()?;
/// poll.registry().register(&mut channel, mio::Token(0), mio::Interest::READABLE)?;
/// loop {
///     while let Some((tag, result)) = queue.try_next() {
///         println!("{tag}: {} bytes", result?.byte_len());
///     }
///     if channel.turn()? == Turn::Sleep {
///         break; // A real loop blocks in `poll.poll` here.
///     }
/// }
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[doc(alias("ibv_cq", "ibv_cq_ex", "CQ"))]
pub struct CompletionQueue {
    state: Arc<CompletionQueueState>,
    /// One permit for each entry that no queue pair has reserved.
    room: Arc<Semaphore>,
    device: Device,
}

impl CompletionQueue {
    /// A queue on `device`, and the channel that drives it.
    ///
    /// Keep the channel: dropping it fails every queue pair here with [`ErrorKind::Shutdown`].
    ///
    /// # Errors
    ///
    /// `InvalidInput` if the capacity is zero or past the device's limit, `Unsupported` if the
    /// device lacks a [required](CompletionQueueOptions::require) field, and `ResourcesExhausted`
    /// if the process may lock no more memory or open no more descriptors.
    #[doc(alias("ibv_create_cq", "ibv_create_cq_ex", "ibv_create_comp_channel"))]
    pub fn new(
        device: &Device,
        options: &CompletionQueueOptions,
    ) -> Result<(Self, CompletionChannel)> {
        let CompletionQueueOptions { capacity, required, wanted, .. } = *options;
        let limit = device.limits().queue_capacity().min(WorkId::MAX_QUEUE_PAIRS);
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
        Self::on(device, provider, options)
    }

    /// Builds the queue on the device's part of it.
    pub(super) fn on(
        device: &Device,
        provider: impl Into<RawCompletionQueue>,
        &CompletionQueueOptions { capacity, wait, .. }: &CompletionQueueOptions,
    ) -> Result<(Self, CompletionChannel)> {
        let state = Arc::new(CompletionQueueState::new(provider.into(), capacity, wait));
        let weak = Arc::downgrade(&state);
        state.provider.on_fatal_error(Arc::new(move |cause| {
            weak.upgrade().inspect(|state| state.command(Command::Halt(cause)));
        }))?;
        log::debug!(device = device.name(), capacity, ?wait, "completion queue created");
        let (channel, room) =
            (CompletionChannel::new(state.clone(), wait), Semaphore::new(capacity));
        Ok((Self { state, room: Arc::new(room), device: device.clone() }, channel))
    }

    /// The device that the queue is on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The optional fields that completions carry: the required ones, and the wanted ones that the
    /// device has.
    pub fn fields(&self) -> Fields {
        self.state.provider.fields()
    }

    /// The room that no queue pair has reserved.
    pub fn room(&self) -> usize {
        if self.state.halted.get().is_some() { 0 } else { self.room.available() }
    }

    /// The next finished operation that was submitted with a tag, without blocking.
    ///
    /// Call it until it gives `None`: one call can take in several results, and the channel does
    /// not become readable for those.
    #[doc(alias("ibv_poll_cq", "ibv_start_poll"))]
    pub fn try_next(&self) -> Option<Tagged> {
        if let Some(tagged) = self.state.pop_tagged() {
            return Some(tagged);
        }
        while self.state.drain() == Drained::Partly {
            if let Some(tagged) = self.state.pop_tagged() {
                // The driver may have left the backlog to this thread, and gone to sleep.
                self.state.drain_or_kick();
                return Some(tagged);
            }
        }
        self.state.pop_tagged()
    }

    /// Waits for the next finished operation that was submitted with a tag. `None` once the
    /// channel is gone or the device has failed, and all that finished before has been taken.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses nothing.
    pub async fn next(&self) -> Option<Tagged> {
        let mut notified = self.state.tagged_changed.notified();
        let mut waiter = Waiter::new(&self.state);
        let check = || {
            let is_halted = self.state.halted.get().is_some();
            self.state.pop_tagged().map(Some).or(is_halted.then_some(None))
        };
        poll_fn(|cx| waiter.poll(check, || notified.register(cx.waker()))).await
    }

    pub(crate) fn raw(&self) -> &provider::CompletionQueue {
        &self.state.provider
    }

    #[inline(always)]
    pub(super) fn state(&self) -> &CompletionQueueState {
        &self.state
    }

    /// Reserves room for a queue pair, whose state must be [retired](Command::Retire) afterwards.
    pub(super) fn admit(
        &self,
        pair_type: QueuePairType,
        options: &QueuePairOptions,
    ) -> Result<Arc<QueuePairState>> {
        // With the lock held, either this sees that the queue has halted, or `halt` sees the pair.
        let mut members = lock(&self.state.members);
        if let Some(cause) = self.state.halted.get() {
            return Err(cause.clone());
        }
        if !self.room.try_acquire(options.room()) {
            let message = format!(
                "the queue pair needs room for {} completions, and its completion queue has {} of \
                 {} left; make the completion queue larger, or the depths smaller",
                options.room(),
                self.room(),
                self.state.tagged.capacity()
            );
            return Err(Error::new(ErrorKind::ResourcesExhausted, message));
        }
        Ok(members.add(options.room(), |place| {
            QueuePairState::new(place, pair_type, options, &self.room, self.device.stats())
        }))
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue")
            .field("device", &self.device.name())
            .field("capacity", &self.state.tagged.capacity())
            .finish()
    }
}
