//! A device for the models. Each of its calls is one step for loom, and the only ordering that it
//! gives is from a post or a completion to the poll that finds it.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};

use crate::error::Result;
use crate::provider::{self, FatalErrorHandler, FlushEvent, PostError};
use crate::sync::lock;
use crate::sync::primitive::{AtomicU32, Ordering};
use crate::work::{Fields, Posted, RawCompletion, Report, Request, Status, WorkId};

/// A send with this immediate value fails.
pub const REFUSED: u32 = 13;

#[derive(Clone)]
pub struct Device(Arc<(AtomicU32, Mutex<State>)>);

#[derive(Default)]
struct State {
    /// Whether sends wait for [`Device::complete_one`], as receives always do.
    defers: bool,
    posted: VecDeque<RawCompletion>,
    completed: VecDeque<RawCompletion>,
    is_armed: bool,
    is_readable: bool,
    sleeper: Option<Waker>,
}

impl Device {
    pub fn new(defers: bool) -> Self {
        Self(Arc::new((AtomicU32::new(0), Mutex::new(State { defers, ..State::default() }))))
    }

    fn step(&self, ordering: Ordering) -> MutexGuard<'_, State> {
        self.0.0.fetch_add(1, ordering);
        lock(&self.0.1)
    }

    /// Completes the oldest request that is waiting.
    pub fn complete_one(&self) {
        let mut state = self.step(Ordering::AcqRel);
        let completion = state.posted.pop_front().expect("nothing is posted");
        Self::complete(state, completion);
    }

    fn complete(mut state: MutexGuard<'_, State>, completion: RawCompletion) {
        state.completed.push_back(completion);
        if std::mem::take(&mut state.is_armed) {
            Self::signal(state);
        }
    }

    fn signal(mut state: MutexGuard<'_, State>) {
        state.is_readable = true;
        let sleeper = state.sleeper.take();
        drop(state);
        sleeper.into_iter().for_each(Waker::wake);
    }

    /// Ready once for each event, like an edge-triggered descriptor.
    pub fn poll_readable(&self, cx: &Context<'_>) -> Poll<()> {
        let waker = cx.waker().clone();
        let mut state = self.step(Ordering::Relaxed);
        let stale = state.sleeper.replace(waker);
        let is_readable = std::mem::take(&mut state.is_readable);
        drop((state, stale));
        if is_readable { Poll::Ready(()) } else { Poll::Pending }
    }
}

/// Stands in for a provider's object of type `T`. The completion path calls the methods below, and
/// the models reach none of the code that needs the real object.
pub struct Model<T>(Device, std::marker::PhantomData<fn() -> T>);

pub type CompletionQueue = Model<provider::CompletionQueue>;
pub type WorkQueue = Model<provider::WorkQueue>;

impl<T> Model<T> {
    pub fn on(device: &Device) -> Self {
        Self(device.clone(), std::marker::PhantomData)
    }
}

impl<T> From<T> for Model<T> {
    fn from(_: T) -> Self {
        unreachable!("the models use no provider")
    }
}

impl<T> Deref for Model<T> {
    type Target = T;

    fn deref(&self) -> &T {
        unreachable!("the models use no provider")
    }
}

impl CompletionQueue {
    pub fn poll(&self, each: impl FnMut(RawCompletion)) -> Result<usize> {
        let completed = std::mem::take(&mut self.0.step(Ordering::Acquire).completed);
        Ok(completed.into_iter().map(each).count())
    }

    pub fn arm(&self) -> Result<()> {
        let mut state = self.0.step(Ordering::Relaxed);
        (state.is_armed, state.is_readable) = (true, false);
        Ok(())
    }

    pub fn wake(&self) {
        Device::signal(self.0.step(Ordering::Relaxed));
    }

    pub fn disarm(&self) {}

    pub fn arrivals(&self) -> u64 {
        0
    }

    pub fn fields(&self) -> Fields {
        Fields::TIMESTAMP
    }

    pub fn on_fatal_error(&self, _: FatalErrorHandler) -> Result<()> {
        Ok(())
    }
}

impl WorkQueue {
    /// The request's immediate value comes back as the completion's timestamp, so that a model can
    /// tell whose report it has been given.
    ///
    /// # Safety
    ///
    /// The requests must be valid until they complete.
    pub unsafe fn post_send(
        &self,
        requests: NonNull<[Request]>,
        id: WorkId,
    ) -> Result<Posted, PostError> {
        // SAFETY: the caller's promise.
        let value = unsafe { requests.as_ref() }[0].immediate.unwrap_or(0);
        let status = if value == REFUSED { Status::REMOTE_ACCESS_ERROR } else { Status::SUCCESS };
        let mut completion = RawCompletion::of(id, status);
        completion.report.set_ticks(value.into());
        let mut state = self.0.step(Ordering::Release);
        match state.defers {
            true => state.posted.push_back(completion),
            false => Device::complete(state, completion),
        }
        Ok(Posted::Now)
    }

    /// # Safety
    ///
    /// It has no requirements.
    pub unsafe fn post_receive(&self, _: NonNull<Request>, id: WorkId) -> Result<(), PostError> {
        let completion = RawCompletion::new(id, Report::received(0, 0, Some(7), false));
        self.0.step(Ordering::Release).posted.push_back(completion);
        Ok(())
    }

    /// # Safety
    ///
    /// It has no requirements.
    pub unsafe fn destroy(&mut self) -> Result<()> {
        Ok(())
    }

    pub fn fail(&self) -> Result<()> {
        Ok(())
    }

    pub fn number(&self) -> u32 {
        0
    }

    pub fn on_fatal_error(&self, _: FatalErrorHandler) {}

    pub fn flush_event(&self) -> Option<FlushEvent> {
        None
    }
}
