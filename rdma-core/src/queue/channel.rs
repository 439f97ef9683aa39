//! The driver of a completion queue: drain, spin, arm, drain again, sleep.

use std::fmt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use super::completion_queue::QueueShared;
use super::drain::Drained;
use super::wait::{Spinner, Wait};
use crate::sync::DemandSnapshot;
use crate::{Error, ErrorKind, Result};

/// What an event loop does after [`CompletionChannel::turn`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// Take completions, poll for other events without blocking, and turn again.
    Again,
    /// Block. The channel becomes readable when there is more to do.
    Sleep,
}

/// The descriptor that a [`CompletionQueue`](crate::CompletionQueue) signals, and the duty to
/// watch it.
///
/// Register it with mio for reading, and call [`turn`](Self::turn) before each time that you
/// block. It may become readable with nothing to deliver. An async runtime instead runs
/// [`poll_turn`](Self::poll_turn) in a task.
///
/// Dropping the channel answers everything that waits on its queue with [`ErrorKind::Shutdown`].
pub struct CompletionChannel {
    queue: Arc<QueueShared>,
    spinner: Spinner,
    progress: u64,
    demand: DemandSnapshot,
}

impl CompletionChannel {
    pub(super) fn new(queue: Arc<QueueShared>, wait: Wait) -> Self {
        Self { queue, spinner: Spinner::new(wait), progress: 0, demand: DemandSnapshot::default() }
    }

    /// Delivers what has completed, and arms the channel if the waiting policy says to sleep.
    /// Fails if the device has.
    pub fn turn(&mut self) -> Result<Turn> {
        self.check()?;
        if self.drain() {
            return Ok(Turn::Again);
        }
        if self.spinner.keep_spinning(Instant::now) {
            self.queue.provider.rest();
            if let Some(end) = self.spinner.stint().map(|stint| Instant::now() + stint) {
                while !self.drain() && Instant::now() < end {}
            }
            return Ok(Turn::Again);
        }
        self.queue.is_armed.store(true, Ordering::Relaxed);
        self.queue.provider.arm().inspect_err(|error| self.queue.halt(error.clone()))?;
        // A completion from between the first drain and the arming raises no event.
        Ok(if self.drain() { Turn::Again } else { Turn::Sleep })
    }

    /// [`turn`](Self::turn) for a task that serves this queue's futures.
    ///
    /// When it is ready, let other tasks run and call it again. When it is pending, call it again
    /// once the waker is woken or the descriptor is readable. While no future waits, it leaves
    /// the channel unarmed: futures that find their own results cost no event.
    pub fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let demand = self.queue.demand.begin_turn();
        if std::mem::replace(&mut self.demand, demand).arrivals() != demand.arrivals() {
            self.spinner.called();
        }
        let on_call = if demand.has_waiters() {
            if self.turn()? == Turn::Again {
                return Poll::Ready(Ok(()));
            }
            self.spinner.is_keen()
        } else {
            self.check()?;
            if self.drain() {
                return Poll::Ready(Ok(()));
            }
            self.queue.provider.rest();
            true
        };
        ready!(self.queue.demand.poll_called(cx.waker(), demand, on_call));
        Poll::Ready(Ok(()))
    }

    /// Whether a future has begun to wait since the last [`poll_turn`](Self::poll_turn).
    pub fn has_new_waiter(&self) -> bool {
        self.queue.demand.snapshot().arrivals() != self.demand.arrivals()
    }

    fn check(&self) -> Result<()> {
        self.queue.halted.get().cloned().map_or(Ok(()), Err)
    }

    /// Returns whether anything was delivered since the last call, by anybody.
    fn drain(&mut self) -> bool {
        // What others have delivered goes to its tasks first. A poll now would send the
        // acknowledgements that could ride with their replies.
        self.has_progressed() || (self.queue.drain() == Drained::Partly) | self.has_progressed()
    }

    fn has_progressed(&mut self) -> bool {
        let delivered = self.queue.progress.load(Ordering::Relaxed);
        let progress = delivered.wrapping_add(self.queue.provider.arrivals());
        let progressed = std::mem::replace(&mut self.progress, progress) != progress;
        if progressed {
            self.spinner.progressed();
        }
        progressed
    }
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        self.queue.drain();
        self.queue.halt(Error::new(
            ErrorKind::Shutdown,
            "the runtime or event loop that drove this completion queue has shut down",
        ));
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.provider.descriptor()
    }
}

crate::source::impl_source!(CompletionChannel);

impl fmt::Debug for CompletionChannel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionChannel").field("fd", &self.as_raw_fd()).finish()
    }
}
