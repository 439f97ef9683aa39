//! Timers that run in real time.
//!
//! A test can pause tokio's clock, which then jumps to the next timer whenever the runtime is idle.
//! A runtime that waits for a packet is idle, so on that clock every deadline for a peer's answer
//! would pass at once. While the clock is paused, these timers use a timer thread instead, which
//! also leaves the clock where the test has put it.

#![forbid(unsafe_code)]

use std::pin::pin;
use std::time::{Duration, Instant};

use futures::future::{Either, select};
use futures_timer::Delay;

/// Longer durations, such as `Duration::MAX`, would overflow an `Instant`.
const LONGEST: Duration = Duration::from_secs(30 * 365 * 24 * 60 * 60);

pub(crate) async fn sleep(duration: Duration) {
    let duration = duration.min(LONGEST);
    let deadline = Instant::now() + duration;
    if !is_clock_paused() {
        tokio::time::sleep(duration).await;
    }
    // Tokio's timer ends early only if the clock was paused meanwhile.
    if let Some(remaining) = deadline.checked_duration_since(Instant::now()) {
        Delay::new(remaining).await;
    }
}

/// Tokio does not tell, so this sees whether its clock moves during one tick of the real one.
fn is_clock_paused() -> bool {
    let (before, real) = (tokio::time::Instant::now(), Instant::now());
    while Instant::now() == real && tokio::time::Instant::now() == before {}
    tokio::time::Instant::now() == before
}

/// Returns the future's output, or `None` if it takes longer than `limit`.
pub(crate) async fn timeout<F: Future>(limit: Duration, future: F) -> Option<F::Output> {
    match select(pin!(future), pin!(sleep(limit))).await {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => None,
    }
}
