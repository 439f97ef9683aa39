//! Registers rdma-core's event sources with tokio's reactor, and drives completion channels.

use std::future::poll_fn;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use rdma_core::{CompletionChannel, Error, Result, cm};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Handle, RuntimeFlavor};

use crate::task::shutdown_error;

/// A type that keeps the same open descriptor for its whole life, which [`Registered::new`] relies
/// on. The trait is private, so the implementations below are the only ones.
pub(crate) trait Source: AsRawFd {}

impl Source for CompletionChannel {}
impl Source for rdma_core::DeviceEvents {}
impl Source for cm::Link {}
impl Source for cm::Listener {}
impl Source for Arc<rdma_core::resolve::Resolution> {}

#[derive(Debug)]
pub(crate) struct Registered<T: Source>(AsyncFd<T>);

impl<T: Source> Registered<T> {
    pub fn new(source: T) -> Result<Self> {
        // SAFETY: a `Source` keeps its descriptor open and unchanged, and is never replaced here.
        #[allow(unsafe_code)]
        let registered = unsafe { AsyncFd::register_with_interest(source, Interest::READABLE) };
        registered.map(Self).map_err(|error| Error::os("register with the runtime", error))
    }

    pub fn get(&self) -> &T {
        self.0.get_ref()
    }

    /// Calls `next` until it returns a value, and waits for the descriptor between calls. Only the
    /// task that polled last is woken.
    pub fn poll_next<U>(
        &self,
        cx: &mut Context<'_>,
        mut next: impl FnMut(&T) -> Result<Option<U>>,
    ) -> Poll<Result<U>> {
        loop {
            if let Some(value) = next(self.get())? {
                return Poll::Ready(Ok(value));
            }
            ready!(self.poll_signalled(cx))?;
        }
    }

    /// Like [`poll_next`](Self::poll_next), but any number of tasks may wait at once.
    pub async fn next<U>(&self, mut next: impl FnMut(&T) -> Result<Option<U>>) -> Result<U> {
        loop {
            if let Some(value) = next(self.get())? {
                return Ok(value);
            }
            self.0.readable().await.map_err(|_| shutdown_error())?.clear_ready();
        }
    }

    /// Returns `Ready` once each time that the descriptor becomes readable.
    pub fn poll_signalled(&self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        ready!(self.0.poll_read_ready(cx)).map_err(|_| shutdown_error())?.clear_ready();
        Poll::Ready(Ok(()))
    }
}

impl Registered<CompletionChannel> {
    /// Polls the channel's completion queue, and wakes its waiters, until the device fails or the
    /// runtime shuts down.
    pub async fn drive(mut self) {
        // On a multi-thread runtime, a task that reschedules itself wakes another worker, which
        // costs more than it saves.
        let is_single_threaded = Handle::current().runtime_flavor() == RuntimeFlavor::CurrentThread;
        let mut slept = false;
        while poll_fn(|cx| self.poll_turn(cx, &mut slept)).await.is_ok() {
            // `yield_now` makes tokio poll for I/O, which is a system call. Skip it while the other
            // tasks keep posting new operations. Otherwise it is needed, because rescheduling alone
            // never lets the future of `block_on` run.
            if is_single_threaded {
                reschedule().await;
            }
            if !(is_single_threaded && self.get().has_new_waiter()) {
                tokio::task::yield_now().await;
            }
        }
    }

    fn poll_turn(&mut self, cx: &mut Context<'_>, slept: &mut bool) -> Poll<Result<()>> {
        // Clear the readiness that ended the sleep. The turn below handles its event, so it must
        // not cause a second turn.
        if std::mem::take(slept) {
            let _ = self.poll_signalled(cx)?;
        }
        while self.0.get_mut().poll_turn(cx)?.is_pending() {
            if self.poll_signalled(cx)?.is_pending() {
                *slept = true;
                return Poll::Pending;
            }
        }
        Poll::Ready(Ok(()))
    }
}

/// Moves this task to the back of the run queue, without making the runtime poll for I/O.
fn reschedule() -> impl Future<Output = ()> {
    let mut has_waited = false;
    poll_fn(move |cx| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
}
