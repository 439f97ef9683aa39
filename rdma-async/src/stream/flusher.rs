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

use super::driver::Driver;
use crate::{Error, Result};

/// How long a stream's task gets before the thread steps in.
const TICK: Duration = Duration::from_millis(1);
/// While a stream waits for its peer to read, the time between visits doubles up to this.
const LONGEST_INTERVAL: Duration = Duration::from_millis(32);

/// Has the thread look after a stream until all that it has flushed is posted.
pub(super) fn look_after(driver: &Arc<Driver>) -> Result<()> {
    static THREAD: Mutex<Option<Sender<Entry>>> = Mutex::new(None);
    if driver.is_with_flusher.swap(true, Ordering::AcqRel) {
        return Ok(());
    }
    let mut thread = THREAD.lock().unwrap_or_else(PoisonError::into_inner);
    if thread.is_none() {
        let (sender, entries) = mpsc::channel();
        let builder = std::thread::Builder::new().name("rdma-flusher".into());
        if let Err(error) = builder.spawn(move || run(&entries)) {
            driver.is_with_flusher.store(false, Ordering::Release);
            return Err(Error::os("start the thread that flushes byte streams", error));
        }
        *thread = Some(sender);
    }
    let entry = Entry {
        driver: Arc::downgrade(driver),
        task_turns: driver.task_turns.load(Ordering::Relaxed),
        posted: 0,
        interval: TICK,
        due: Instant::now() + TICK,
    };
    thread.as_ref().map(|thread| thread.send(entry));
    Ok(())
}

fn run(arrivals: &Receiver<Entry>) {
    let mut entries = Vec::<Entry>::new();
    loop {
        let earliest = entries.iter().map(|entry| entry.due).min();
        match earliest.map(|due| due.saturating_duration_since(Instant::now())) {
            None => entries.extend(arrivals.recv()),
            // Sleeping away from the channel saves each sender the system call that wakes it.
            Some(wait) if wait <= TICK => std::thread::sleep(TICK),
            Some(wait) => entries.extend(arrivals.recv_timeout(wait)),
        }
        entries.extend(arrivals.try_iter());
        let now = Instant::now();
        entries.retain_mut(|entry| entry.due > now || entry.visit(now));
    }
}

/// A stream on the thread's list, with its counts at the last visit.
struct Entry {
    driver: Weak<Driver>,
    task_turns: u64,
    posted: u64,
    interval: Duration,
    due: Instant,
}

impl Entry {
    /// Returns whether the stream stays on the list.
    fn visit(&mut self, now: Instant) -> bool {
        let Some(driver) = self.driver.upgrade() else { return false };
        let task_turns = driver.task_turns.load(Ordering::Relaxed);
        let task_has_run = std::mem::replace(&mut self.task_turns, task_turns) != task_turns;
        // A turn runs wakers. One that panics must not take this thread from the other streams.
        if !task_has_run && catch_unwind(AssertUnwindSafe(|| driver.turn())).is_err() {
            driver.shared.pump.wake();
            return false;
        }
        let posted = driver.shared.posted.load(Ordering::Relaxed);
        let is_stalled = std::mem::replace(&mut self.posted, posted) == posted;
        self.interval = if is_stalled { LONGEST_INTERVAL.min(2 * self.interval) } else { TICK };
        self.due = now + self.interval;
        // A flush that finds the flag still set has stored its count first, so the check sees it.
        driver.is_with_flusher.swap(false, Ordering::AcqRel);
        driver.shared.has_unposted_flush() && !driver.is_with_flusher.swap(true, Ordering::AcqRel)
    }
}
