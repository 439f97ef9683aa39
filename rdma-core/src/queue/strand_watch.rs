//! Tells those who wait for abandoned requests that the device may never give them back.

use std::convert::Infallible;
use std::future::{pending, poll_fn};
use std::sync::{Arc, Weak};
use std::task::Poll;

use super::QueuePair;
use super::ledger::Ledger;
use crate::Result;

/// Weak, because the requests that it is about may own it.
#[derive(Clone)]
pub(crate) struct StrandWatch(Weak<Ledger>);

impl StrandWatch {
    pub fn new(pair: &QueuePair) -> Self {
        Self(Arc::downgrade(&pair.0.ledger))
    }

    /// Fails once the queue pair's completions may no longer come. Cancelling changes nothing.
    pub async fn stranded(&self) -> Result<Infallible> {
        let Some(ledger) = self.0.upgrade() else { return pending().await };
        let mut watcher = ledger.changed.watcher();
        poll_fn(|cx| {
            watcher.register(cx.waker());
            ledger
                .cause_if_stranded()
                .map_or(Poll::Pending, |cause| Poll::Ready(Err(cause.clone())))
        })
        .await
    }
}
