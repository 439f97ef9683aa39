//! Deadlines and timers.
//!
//! A call's deadline is on tokio's clock, which a test can pause. That clock jumps ahead whenever
//! the runtime waits for a packet, so the time that a peer is allowed is measured in real time.

use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::{Either, select};
use futures_timer::Delay;
use tokio::time::{Instant, Sleep};

/// Any longer duration counts as this, so that adding it to an instant cannot overflow.
pub(crate) const LONGEST: Duration = Duration::from_secs(30 * 365 * 86_400);

pub(crate) type RealSleep = Either<Sleep, Delay>;

/// The time `duration` from now.
pub(crate) fn after(duration: Duration) -> Instant {
    Instant::now() + duration.min(LONGEST)
}

/// Sleeps on tokio's timer, or on a timer thread if tokio's clock does not move with the real one.
pub(crate) fn real_sleep(duration: Duration) -> RealSleep {
    let (before, real) = (Instant::now(), std::time::Instant::now());
    while std::time::Instant::now() == real {}
    match Instant::now() == before {
        true => Either::Right(Delay::new(duration.min(LONGEST))),
        false => Either::Left(tokio::time::sleep(duration)),
    }
}

/// Returns the future's output, or `None` if it takes longer than `limit` in real time.
pub(crate) async fn real_timeout<F: Future>(limit: Duration, future: F) -> Option<F::Output> {
    match select(pin!(future), pin!(real_sleep(limit))).await {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => None,
    }
}

/// Ready once `deadline` has passed. The timer is made only now, so work that never waits has none.
pub(crate) fn poll_deadline(
    mut timer: Pin<&mut Option<Sleep>>,
    deadline: Option<Instant>,
    cx: &mut Context<'_>,
) -> Poll<()> {
    if timer.is_none() {
        timer.set(deadline.map(tokio::time::sleep_until));
    }
    timer.as_pin_mut().map_or(Poll::Pending, |timer| timer.poll(cx))
}
