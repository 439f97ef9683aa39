//! The driver of a completion queue: drain, spin, arm, drain again, sleep.

use std::fmt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use super::busy_poll::BusyPollPolicy;
use super::drain::{Command, CompletionQueueState, Drained};
use super::wait::{Spinner, Wait};
use crate::error::{Error, ErrorKind, Result};
use crate::sync::WaiterCounts;
use crate::sync::primitive::Ordering;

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
/// block, as in [this example](crate::CompletionQueue#examples). It may become readable with
/// nothing to deliver. An async runtime instead runs [`poll_turn`](Self::poll_turn) in a task.
///
/// Dropping the channel delivers what has completed, and then answers everything that still waits
/// on its queue with [`ErrorKind::Shutdown`].
#[doc(alias = "ibv_comp_channel")]
pub struct CompletionChannel {
    queue: Arc<CompletionQueueState>,
    spinner: Spinner,
    busy_poll: BusyPollPolicy,
    /// The queue's progress and its waiters, as they were last seen.
    progress: u64,
    waiters: WaiterCounts,
}

impl CompletionChannel {
    pub(super) fn new(queue: Arc<CompletionQueueState>, wait: Wait) -> Self {
        let (spinner, busy_poll) = (Spinner::new(wait), BusyPollPolicy::new());
        Self { queue, spinner, busy_poll, progress: 0, waiters: WaiterCounts::default() }
    }

    /// Delivers what has completed, and arms the channel if the waiting policy says to sleep.
    ///
    /// # Errors
    ///
    /// `DeviceLost` once the device or the queue has failed. Every waiter has been told.
    #[doc(alias("ibv_req_notify_cq", "ibv_get_cq_event"))]
    pub fn turn(&mut self) -> Result<Turn> {
        let is_idle = self.deliver_or_arm()? == Turn::Sleep;
        Ok(if self.queue.driver.end_loop_turn(is_idle) { Turn::Sleep } else { Turn::Again })
    }

    /// [`turn`](Self::turn) for a task that serves this queue's futures.
    ///
    /// When it is ready, let other tasks run and call it again. When it is pending, call it again
    /// once the waker is woken or the descriptor is readable. While no future waits, it leaves
    /// the channel unarmed, so futures that find their own results cost no event.
    ///
    /// # Errors
    ///
    /// As for `turn`.
    pub fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let waiters = self.queue.driver.begin_task_turn();
        if waiters.has_new_waiter(std::mem::replace(&mut self.waiters, waiters)) {
            self.spinner.on_new_waiter();
        }
        let wakes_for_waiter = if waiters.has_waiters() {
            if self.deliver_or_arm()? == Turn::Again {
                return Poll::Ready(Ok(()));
            }
            // The channel is armed, so a new waiter needs this task only if it is to spin.
            self.spinner.would_spin()
        } else {
            self.check()?;
            if self.drain() {
                return Poll::Ready(Ok(()));
            }
            self.queue.provider.disarm();
            true
        };
        ready!(self.queue.driver.poll_needed(cx.waker(), waiters, wakes_for_waiter));
        Poll::Ready(Ok(()))
    }

    /// Whether a future has begun to wait since the last [`poll_turn`](Self::poll_turn).
    pub fn has_new_waiter(&self) -> bool {
        self.queue.driver.counts().has_new_waiter(self.waiters)
    }

    fn deliver_or_arm(&mut self) -> Result<Turn> {
        self.check()?;
        if self.drain() {
            return Ok(Turn::Again);
        }
        if self.spinner.keep_spinning(Instant::now) {
            self.queue.provider.disarm();
            if let Some(end) = self.spinner.next_slice().map(|slice| Instant::now() + slice) {
                while !self.drain() && Instant::now() < end {}
            }
            return Ok(Turn::Again);
        }
        self.queue.is_armed.store(true, Ordering::Relaxed);
        self.queue.provider.arm().inspect_err(|error| self.queue.halt(error.clone()))?;
        // A completion from between the first drain and the arming raises no event.
        Ok(if self.drain() { Turn::Again } else { Turn::Sleep })
    }

    fn check(&self) -> Result<()> {
        self.queue.halted.get().cloned().map_or(Ok(()), Err)
    }

    /// Returns whether anybody has delivered anything since the last call.
    fn drain(&mut self) -> bool {
        // Tasks that others have woken run first. A poll now would make the embedded provider send
        // acknowledgements that could otherwise travel with those tasks' replies.
        self.has_progressed() || (self.queue.drain() == Drained::Partly) | self.has_progressed()
    }

    fn has_progressed(&mut self) -> bool {
        let delivered = self.queue.progress.load(Ordering::Relaxed);
        let progress = delivered.wrapping_add(self.queue.provider.arrivals());
        let has_progressed = std::mem::replace(&mut self.progress, progress) != progress;
        if has_progressed {
            self.busy_poll.on_progress(&self.queue.busy_poll, self.spinner.is_quick());
            self.spinner.on_progress();
        }
        has_progressed
    }
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        self.queue.has_driver.store(false, Ordering::Relaxed);
        self.queue.command(Command::Halt(Error::new(
            ErrorKind::Shutdown,
            "the runtime or event loop that drove this completion queue has shut down",
        )));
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
