//! The background task of an established connection. It handles the connection manager's events,
//! sends keep-alives and watches for stalls, so that waiters learn of a disconnect or a dead peer.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{join, select};
use rdma_core::Request;
use rdma_core::cm::{Link, LinkEvent};
use tokio::sync::watch;

use super::stall::StallWatch;
use crate::log;
use crate::queue::QueuePair;
use crate::reactor::Registered;
use crate::task::{Task, shutdown_error};
use crate::time::{sleep, timeout};

/// How long `close` waits for the peer to confirm the disconnect. By then the peer has already
/// acknowledged everything that was sent, so giving up loses nothing.
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// How long requests in flight may take to complete after the peer has disconnected. On an adapter,
/// a disconnect travels separately from ACKs and NAKs, and can overtake them.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(250);

/// The handle to a connection's background task. Dropping it disconnects.
#[derive(Debug)]
pub(super) struct CmDriver {
    link: Arc<Registered<Link>>,
    /// This channel closes when the task ends.
    running: watch::Receiver<()>,
    _task: Task,
}

impl CmDriver {
    pub fn start(link: Registered<Link>, pair: &QueuePair, stalls: StallWatch) -> Self {
        let (link, (_running, running)) = (Arc::new(link), watch::channel(()));
        let task = CmTask { link: link.clone(), pair: pair.clone(), _running };
        Self { link, running, _task: Task::spawn(task.run(stalls)) }
    }

    pub fn link(&self) -> &Link {
        self.link.get()
    }

    /// Disconnects, and gives the peer some time to confirm.
    pub async fn disconnect(&self) {
        self.link().disconnect();
        let _ = timeout(DISCONNECT_TIMEOUT, self.running.clone().changed()).await;
    }
}

impl Drop for CmDriver {
    fn drop(&mut self) {
        // Disconnect now. The aborted task also holds the link, and the runtime may drop it much
        // later.
        self.link().disconnect();
    }
}

struct CmTask {
    link: Arc<Registered<Link>>,
    pair: QueuePair,
    _running: watch::Sender<()>,
}

impl CmTask {
    async fn run(self, stalls: StallWatch) {
        let checks = join(self.keep_alive(stalls.keep_alive), async {
            // A connection that was asked for no timers wakes nobody while it is idle.
            if stalls.keep_alive.is_some() || stalls.timeout.is_some() {
                stalls.run().await;
                self.link.get().disconnect();
            }
        });
        select(pin!(self.watch_for_disconnect()), pin!(checks)).await;
    }

    /// Returns when the connection has ended. An error needs no handling here, because the link has
    /// already failed the queue pair with it.
    async fn watch_for_disconnect(&self) {
        while let Ok(event) = self.link.next(Link::next_event).await {
            if event == LinkEvent::Disconnected {
                let _ = timeout(DRAIN_TIMEOUT, self.pair.flush()).await;
                return self.link.get().disconnect();
            }
        }
    }

    async fn keep_alive(&self, interval: Option<Duration>) {
        if let Some(interval) = interval {
            let mut wait = first_wait(interval, self.pair.number());
            let failure = loop {
                sleep(std::mem::replace(&mut wait, interval)).await;
                if let Err(failure) = self.pair.execute(Request::probe()).await {
                    break failure;
                }
            };
            log::debug!(peer = %self.link.get().peer_addr(), %failure, "keep-alive failed");
            self.link.get().disconnect();
        }
        std::future::pending().await
    }
}

/// Connections that were made together would probe together. If their peer has died, they would then
/// all end at once, and hold up the runtime's other tasks. So the first wait is shortened by up to
/// half, by a hash of the queue pair's number.
fn first_wait(interval: Duration, number: u32) -> Duration {
    interval - interval / 1024 * ((number.wrapping_mul(0x9e37_79b9) >> 16) % 512)
}

impl Drop for CmTask {
    /// If the queue pair has no error yet, the task is being dropped by its runtime's shutdown.
    /// Every other way in which the task ends has already recorded a cause.
    fn drop(&mut self) {
        if self.pair.error().is_none() {
            self.pair.fail(shutdown_error());
        }
        self.link.get().disconnect();
    }
}
