//! Puts rdma-core's event sources on tokio's mio reactor.

use std::future::poll_fn;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use rdma_core::{CompletionChannel, cm};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::task::JoinHandle;

use crate::linger::Guarded;
use crate::{Error, ErrorKind, Result};

/// A type that owns one descriptor for its whole life. Private, so these are all there are.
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

    /// Calls `next` until it yields, sleeping in between. Only the latest caller is woken.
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

    /// [`poll_next`](Self::poll_next) for any number of callers.
    pub async fn next<U>(&self, mut next: impl FnMut(&T) -> Result<Option<U>>) -> Result<U> {
        loop {
            if let Some(value) = next(self.get())? {
                return Ok(value);
            }
            self.0.readable().await.map_err(|_| shutdown())?.clear_ready();
        }
    }

    /// Ready once for each time that the descriptor has become readable.
    pub fn poll_signalled(&self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        ready!(self.0.poll_read_ready(cx)).map_err(|_| shutdown())?.clear_ready();
        Poll::Ready(Ok(()))
    }
}

impl Registered<CompletionChannel> {
    /// Serves the channel's queue until the device fails or the runtime shuts down.
    pub async fn drive(mut self) {
        // Going to the back of the queue makes a runtime with several threads wake another.
        let is_alone = Handle::current().runtime_flavor() == RuntimeFlavor::CurrentThread;
        let mut slept = false;
        while poll_fn(|cx| self.poll_turn(cx, &mut slept)).await.is_ok() {
            // Yielding costs a poll for I/O, which tasks that keep the queue busy can do without.
            // Nothing less lets the future of `block_on` run, though.
            if is_alone {
                requeue().await;
            }
            if !(is_alone && self.get().has_new_waiter()) {
                tokio::task::yield_now().await;
            }
        }
    }

    fn poll_turn(&mut self, cx: &mut Context<'_>, slept: &mut bool) -> Poll<Result<()>> {
        // The turn deals with whatever ended the sleep, so that must not cause another.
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

/// Lets the tasks run that are ready now.
fn requeue() -> impl Future<Output = ()> {
    let mut has_waited = false;
    poll_fn(move |cx| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
}

/// A background task that ends with its owner.
#[derive(Debug)]
pub(crate) struct Task {
    handle: JoinHandle<()>,
    is_aborted: Arc<AtomicBool>,
}

impl Task {
    pub fn spawn(task: impl Future<Output = ()> + Send + 'static) -> Self {
        let is_aborted = Arc::<AtomicBool>::default();
        Self { handle: tokio::spawn(Guarded::new(task, is_aborted.clone())), is_aborted }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.is_aborted.store(true, Ordering::Release);
        self.handle.abort();
    }
}

/// Runs a call that blocks. Cancelled, the call still ends, and its result is dropped.
pub(crate) async fn unblock<T: Send + 'static>(
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(call).await.unwrap_or_else(|_| Err(shutdown()))
}

pub(crate) fn shutdown() -> Error {
    Error::new(ErrorKind::Shutdown, "the runtime that this was made in has shut down")
}
