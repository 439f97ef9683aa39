//! A thread that sends flushed bytes when a stream's own task does not get to run.
//!
//! If `flush` posted every message by itself, a writer that flushes often would use up the peer's
//! credits on small messages, and wait a round trip for more. So behind a message in flight, flushed
//! bytes stay in the stream to share the next one, and this thread does what the kernel does for
//! TCP. It serves the whole process, starts when it is first needed, and sleeps while no stream has
//! such bytes.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use rdma_core::{Error, Result};

use super::driver::Driver;

/// How long a stream's task may go without running before this thread polls in its place.
const TICK: Duration = Duration::from_millis(1);
/// While a stream is waiting for its peer to read, the time between polls doubles up to this.
const LONGEST_INTERVAL: Duration = Duration::from_millis(32);

/// Puts a stream on the thread's list until everything that it has flushed is posted.
pub(super) fn register(driver: &Arc<Driver>) -> Result<()> {
    static THREAD: Mutex<Option<Sender<Entry>>> = Mutex::new(None);
    if driver.is_registered.swap(true, Ordering::AcqRel) {
        return Ok(());
    }
    let mut thread = THREAD.lock().unwrap_or_else(PoisonError::into_inner);
    if thread.is_none() {
        let (sender, entries) = mpsc::channel();
        let builder = std::thread::Builder::new().name("rdma-flusher".into());
        if let Err(error) = builder.spawn(move || run(&entries)) {
            driver.is_registered.store(false, Ordering::Release);
            return Err(Error::os("start the thread that flushes byte streams", error));
        }
        *thread = Some(sender);
    }
    let entry = Entry {
        driver: Arc::downgrade(driver),
        task_polls: driver.task_polls.load(Ordering::Relaxed),
        posted: 0,
        interval: TICK,
        due: Instant::now() + TICK,
    };
    thread.as_ref().map(|thread| thread.send(entry));
    Ok(())
}

fn run(new_entries: &Receiver<Entry>) {
    let mut entries = Vec::<Entry>::new();
    loop {
        let earliest = entries.iter().map(|entry| entry.due).min();
        match earliest.map(|due| due.saturating_duration_since(Instant::now())) {
            None => entries.extend(new_entries.recv()),
            // Sleep instead of waiting on the channel, so that `register` need not make a system
            // call to wake this thread.
            Some(wait) if wait <= TICK => std::thread::sleep(TICK),
            Some(wait) => entries.extend(new_entries.recv_timeout(wait)),
        }
        entries.extend(new_entries.try_iter());
        let now = Instant::now();
        entries.retain_mut(|entry| entry.due > now || entry.poll(now));
    }
}

/// A stream on the thread's list, with its counts as of the last poll.
struct Entry {
    driver: Weak<Driver>,
    task_polls: u64,
    posted: u64,
    interval: Duration,
    due: Instant,
}

impl Entry {
    /// Returns whether the stream stays on the list.
    fn poll(&mut self, now: Instant) -> bool {
        let Some(driver) = self.driver.upgrade() else { return false };
        let task_polls = driver.task_polls.load(Ordering::Relaxed);
        let task_has_run = std::mem::replace(&mut self.task_polls, task_polls) != task_polls;
        // Polling calls users' wakers. One that panics must not end this thread, which other
        // streams need.
        if !task_has_run && catch_unwind(AssertUnwindSafe(|| driver.poll_once())).is_err() {
            driver.shared.io_waker.wake();
            return false;
        }
        let posted = driver.shared.posted.load(Ordering::Relaxed);
        let is_stalled = std::mem::replace(&mut self.posted, posted) == posted;
        self.interval = if is_stalled { LONGEST_INTERVAL.min(2 * self.interval) } else { TICK };
        self.due = now + self.interval;
        // Clear the flag before checking. A flush that still found it set had already stored its
        // count, so the check below sees that flush.
        driver.is_registered.swap(false, Ordering::AcqRel);
        driver.shared.has_unposted_flush() && !driver.is_registered.swap(true, Ordering::AcqRel)
    }
}
