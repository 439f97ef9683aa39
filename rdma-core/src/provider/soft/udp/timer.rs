//! One timer descriptor for the deadlines of all the shards on a socket.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use crate::sync::lock;

const NEVER: u64 = u64::MAX;

/// Setting a timer is a system call, so this one only ever moves earlier. Whoever finds that it has
/// expired runs every shard, and each then asks for its deadline again.
pub(super) struct Timer {
    descriptor: OwnedFd,
    epoch: Instant,
    /// When the descriptor becomes readable, in nanoseconds since `epoch`.
    expiry: AtomicU64,
    /// Keeps `expiry` and the descriptor in step.
    setting: Mutex<()>,
}

impl Timer {
    pub fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let descriptor = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        Ok(Self { descriptor, epoch: Instant::now(), expiry: NEVER.into(), setting: ().into() })
    }

    /// Makes the timer expire at `deadline` or before.
    #[inline]
    pub fn expire_by(&self, deadline: Instant) {
        let expiry = self.nanoseconds(deadline);
        if expiry < self.expiry.load(Relaxed) {
            let _setting = lock(&self.setting);
            if expiry < self.expiry.fetch_min(expiry, Relaxed) {
                let wait = deadline.saturating_duration_since(Instant::now());
                self.set(wait.max(Duration::from_nanos(1)));
            }
        }
    }

    /// Stops the timer if it has expired, and returns whether it had.
    #[inline]
    pub fn take_expired(&self, now: Instant) -> bool {
        if self.nanoseconds(now) < self.expiry.load(Relaxed) {
            return false;
        }
        let _setting = lock(&self.setting);
        self.expiry.store(NEVER, Relaxed);
        self.set(Duration::ZERO);
        true
    }

    #[inline]
    fn nanoseconds(&self, time: Instant) -> u64 {
        (time - self.epoch).as_nanos() as u64
    }

    /// A wait of zero stops the timer.
    fn set(&self, wait: Duration) {
        let it_value = Timespec { tv_sec: wait.as_secs() as _, tv_nsec: wait.subsec_nanos() as _ };
        let setting = Itimerspec { it_interval: Timespec { tv_sec: 0, tv_nsec: 0 }, it_value };
        let _ = rustix::time::timerfd_settime(self, TimerfdTimerFlags::empty(), &setting);
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}
