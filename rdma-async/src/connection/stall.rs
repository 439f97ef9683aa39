//! Notices when a connection waits without progress, which is usually a deadlock between its ends.
//!
//! The connection's background task samples the waits, so an operation pays nothing for a timer.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use futures::FutureExt;
use rdma_core::{Error, ErrorKind};

use super::receiver::Receiver;
use crate::log;
use crate::time::sleep;

/// A wait is a stall once it has made no progress for this long, or for the `stall_timeout` if that
/// is shorter.
const STALL_THRESHOLD: Duration = Duration::from_secs(2);

/// The time between samples, at first and while something waits.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

/// What a connection can be waiting for.
#[derive(Clone, Copy)]
enum Cause {
    StreamHello,
    ReceiveBuffers,
    Acknowledgement,
    SendBuffers,
    StreamCredits,
}

impl Cause {
    /// One stall can lead to another, so the likelier root causes come first.
    const ALL: [Self; 5] = [
        Self::StreamHello,
        Self::ReceiveBuffers,
        Self::Acknowledgement,
        Self::SendBuffers,
        Self::StreamCredits,
    ];

    fn explanation(self) -> &'static str {
        match self {
            Self::StreamHello => {
                "the peer has not started its end of the byte stream; it must accept with a \
                 `StreamListener`, or pass its connection to `ByteStream::new`"
            }
            Self::ReceiveBuffers => {
                "nothing can arrive because this end holds every receive buffer; drop some \
                 received messages, or raise `max_held_buffers`"
            }
            Self::Acknowledgement => {
                "the peer acknowledges nothing, probably because it is not receiving; have both \
                 ends receive while they send, or raise the peer's `receive_depth`"
            }
            Self::SendBuffers => {
                "every buffer for sending is in use; send or drop some, or raise \
                 `max_held_buffers`"
            }
            Self::StreamCredits => {
                "the peer is not reading the byte stream; have both ends read while they write, \
                 or raise the peer's `receive_depth`"
            }
        }
    }
}

/// The waits that the queue pair does not show. Whoever waits records them here.
#[derive(Default)]
pub(crate) struct Waits {
    pub stream_hello: WaitMark,
    pub stream_credits: WaitMark,
    buffer_waits_begun: AtomicU64,
    buffer_waits_ended: AtomicU64,
}

impl Waits {
    /// Records a wait for a send buffer, until the guard is dropped.
    pub(super) fn begin_buffer_wait(&self) -> BufferWait<'_> {
        self.buffer_waits_begun.fetch_add(1, Ordering::Relaxed);
        BufferWait(self)
    }
}

pub(super) struct BufferWait<'a>(&'a Waits);

impl Drop for BufferWait<'_> {
    fn drop(&mut self) {
        self.0.buffer_waits_ended.fetch_add(1, Ordering::Relaxed);
    }
}

/// An atomic `Option<u64>`. While something waits, it holds a count that grows with progress.
#[derive(Default)]
pub(crate) struct WaitMark(AtomicU64);

impl WaitMark {
    pub fn set(&self, progress: Option<u64>) {
        self.0.store(progress.map_or(0, |count| count + 1), Ordering::Relaxed);
    }

    fn get(&self) -> Option<u64> {
        self.0.load(Ordering::Relaxed).checked_sub(1)
    }
}

/// A wait that the latest sample found.
#[derive(Clone, Copy)]
struct Observed {
    progress: u64,
    since: Instant,
}

pub(super) struct StallWatch {
    pub receiver: Receiver,
    pub waits: Arc<Waits>,
    pub timeout: Option<Duration>,
    pub keep_alive: Option<Duration>,
    pub peer: SocketAddr,
}

impl StallWatch {
    /// Counts each stall, and logs the first of each cause. Returns once the queue pair has failed,
    /// which a stall that outlasts the timeout brings about.
    pub async fn run(&self) {
        let pair = &self.receiver.pair;
        let timeout = self.timeout.unwrap_or(Duration::MAX);
        let (threshold, shortest) =
            (timeout.min(STALL_THRESHOLD), (timeout / 4).min(SAMPLE_INTERVAL));
        // Samples that find nothing come ever more rarely, until they wake an idle connection no
        // more often than its keep-alives do.
        let longest = self.keep_alive.filter(|_| self.timeout.is_none()).unwrap_or(shortest);
        let mut interval = shortest;
        let (mut observed, mut is_logged) = ([None; Cause::ALL.len()], [false; Cause::ALL.len()]);
        let mut is_counted = false;
        while pair.error().is_none() {
            sleep(interval).await;
            let durations =
                Cause::ALL.map(|cause| self.sample(cause, &mut observed[cause as usize]));
            let is_waiting = observed.iter().any(Option::is_some);
            interval =
                if is_waiting { shortest } else { (2 * interval).min(longest).max(shortest) };
            let lasting =
                |limit| Cause::ALL.into_iter().find(|&it| durations[it as usize] >= limit);
            let stall = lasting(threshold);
            if let Some(cause) = stall {
                if !std::mem::replace(&mut is_logged[cause as usize], true) {
                    log::warn!(peer = %self.peer, "connection stalled: {}", cause.explanation());
                }
                if !is_counted {
                    pair.count_stall();
                }
            }
            is_counted = stall.is_some();
            if let Some(explanation) = lasting(timeout).map(Cause::explanation) {
                let message = format!(
                    "the connection made no progress for its `stall_timeout`, {timeout:?}: \
                     {explanation}"
                );
                pair.fail(Error::new(ErrorKind::TimedOut, message));
            }
        }
    }

    /// Returns how long a wait for `cause` is known to have made no progress.
    fn sample(&self, cause: Cause, observed: &mut Option<Observed>) -> Duration {
        let (progress, now) = (self.progress_if_waiting(cause), Instant::now());
        let unchanged = observed.filter(|earlier| Some(earlier.progress) == progress);
        *observed = unchanged.or(progress.map(|progress| Observed { progress, since: now }));
        unchanged.map_or(Duration::ZERO, |wait| now - wait.since)
    }

    fn progress_if_waiting(&self, cause: Cause) -> Option<u64> {
        let (pair, waits) = (&self.receiver.pair, &*self.waits);
        match cause {
            Cause::StreamHello => waits.stream_hello.get(),
            Cause::StreamCredits => waits.stream_credits.get(),
            Cause::ReceiveBuffers => self.receiver.is_starved().then(|| pair.counters().receives()),
            // Unlike the count of slots in use, `flush` ignores keep-alives, and results that only
            // wait to be taken.
            Cause::Acknowledgement => {
                pair.flush().now_or_never().is_none().then(|| pair.counters().operations())
            }
            Cause::SendBuffers => {
                let ended = waits.buffer_waits_ended.load(Ordering::Relaxed);
                (waits.buffer_waits_begun.load(Ordering::Relaxed) > ended).then_some(ended)
            }
        }
    }
}
