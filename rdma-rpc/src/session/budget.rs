//! Counts the bytes of large bodies, for one connection and for a whole server.
//!
//! The two directions are counted apart. If they shared a budget, requests could use it up while
//! they waited for a server that was itself waiting for its replies to be read.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use crate::metrics::Metrics;

/// The budget that all of a server's connections share.
pub(crate) struct Totals {
    max_bytes: usize,
    reading: Arc<Semaphore>,
    offered: AtomicUsize,
}

impl Totals {
    pub fn new(max_bytes: usize) -> Arc<Self> {
        Arc::new(Self { max_bytes, reading: Semaphore::new(max_bytes).into(), offered: 0.into() })
    }
}

/// One connection's budget.
pub(crate) struct Budget {
    max_bytes: usize,
    reading: Arc<Semaphore>,
    /// A client knows the size of a body before it is held, so it can wait here for room.
    offering: Arc<Semaphore>,
    /// A server only learns the size afterwards, so this count can pass `max_bytes`.
    offered: AtomicUsize,
    offer_freed: Notify,
    totals: Option<Arc<Totals>>,
    metrics: Metrics,
}

/// Bytes that count as held until this is dropped.
pub(crate) struct Charge {
    budget: Arc<Budget>,
    len: usize,
    is_reply: bool,
    _permits: [Option<OwnedSemaphorePermit>; 2],
}

impl Budget {
    pub fn new(max_bytes: usize, totals: Option<Arc<Totals>>, metrics: Metrics) -> Arc<Self> {
        let [reading, offering] = [(); 2].map(|()| Semaphore::new(max_bytes).into());
        let (offered, offer_freed) = Default::default();
        Arc::new(Self { max_bytes, reading, offering, offered, offer_freed, totals, metrics })
    }

    /// Waits for room to read a body of at most `max_body_size` into.
    pub async fn reserve_reading(self: &Arc<Self>, len: usize) -> Charge {
        let own = acquire(&self.reading, len).await;
        let total = match &self.totals {
            Some(totals) => acquire(&totals.reading, len).await,
            None => None,
        };
        self.charge(len, false, [own, total])
    }

    /// Waits for room to offer a request's body, of at most `max_body_size`.
    pub async fn reserve_request(self: &Arc<Self>, len: usize) -> Charge {
        self.charge(len, false, [acquire(&self.offering, len).await, None])
    }

    /// Counts a reply that a handler has made, whether or not there is room for it.
    pub fn charge_reply(self: &Arc<Self>, len: usize) -> Charge {
        for count in self.reply_counts() {
            count.fetch_add(len, SeqCst);
        }
        self.charge(len, true, [None, None])
    }

    /// Whether another handler may start. The total holds back only clients that have unread
    /// replies of their own, so that those who stall cannot stop the others.
    pub fn has_room_for_replies(&self) -> bool {
        let own = self.offered.load(SeqCst);
        let has_room = |totals: &Arc<Totals>| totals.offered.load(SeqCst) < totals.max_bytes;
        own == 0 || own < self.max_bytes && self.totals.as_ref().is_none_or(has_room)
    }

    /// Waits until another handler may start.
    pub async fn room_for_replies(&self) {
        loop {
            let freed = self.offer_freed.notified();
            if self.has_room_for_replies() {
                return;
            }
            freed.await;
        }
    }

    fn reply_counts(&self) -> impl Iterator<Item = &AtomicUsize> {
        self.totals.iter().map(|totals| &totals.offered).chain([&self.offered])
    }

    fn charge(
        self: &Arc<Self>,
        len: usize,
        is_reply: bool,
        _permits: [Option<OwnedSemaphorePermit>; 2],
    ) -> Charge {
        self.metrics.on_held(len);
        Charge { budget: self.clone(), len, is_reply, _permits }
    }
}

/// The semaphores are never closed, so this always gives a permit. A body is at most 1 GiB.
async fn acquire(bytes: &Arc<Semaphore>, len: usize) -> Option<OwnedSemaphorePermit> {
    bytes.clone().acquire_many_owned(len as u32).await.ok()
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.metrics.on_freed(self.len);
        if self.is_reply {
            for count in self.budget.reply_counts() {
                count.fetch_sub(self.len, SeqCst);
            }
            self.budget.offer_freed.notify_waiters();
        }
    }
}
