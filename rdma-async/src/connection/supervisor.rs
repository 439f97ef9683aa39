//! Watches an established connection, so that its waiters hear of a disconnect or a dead peer.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use rdma_core::cm::{Link, LinkEvent};
use tokio::sync::watch;

use crate::log;
use crate::reactor::{Registered, Task, shutdown};
use crate::{QueuePair, Request};

/// How long `close` waits for the peer to confirm. Everything sent has been acknowledged by then.
const FAREWELL: Duration = Duration::from_secs(2);

/// A disconnect reaches an adapter's user by another way than acknowledgements and refusals, and can
/// overtake them. Requests in flight get this long for their real outcome.
const LAST_WORDS: Duration = Duration::from_millis(250);

/// Dropping it disconnects.
#[derive(Debug)]
pub(super) struct Supervisor {
    link: Arc<Registered<Link>>,
    /// Closes when the task ends.
    running: watch::Receiver<()>,
    _task: Task,
}

impl Supervisor {
    pub fn start(link: Registered<Link>, pair: &QueuePair, keep_alive: Option<Duration>) -> Self {
        let (link, (_running, running)) = (Arc::new(link), watch::channel(()));
        let duty = Duty { link: link.clone(), pair: pair.clone(), _running };
        Self { link, running, _task: Task::spawn(duty.run(keep_alive)) }
    }

    pub fn link(&self) -> &Link {
        self.link.get()
    }

    /// Disconnects, and gives the peer some time to confirm.
    pub async fn disconnect(&self) {
        self.link().disconnect();
        let _ = tokio::time::timeout(FAREWELL, self.running.clone().changed()).await;
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        // The task has the link too, and lets go of it only when the runtime gets round to that.
        self.link().disconnect();
    }
}

struct Duty {
    link: Arc<Registered<Link>>,
    pair: QueuePair,
    _running: watch::Sender<()>,
}

impl Duty {
    async fn run(self, keep_alive: Option<Duration>) {
        futures::future::select(pin!(self.follow_link()), pin!(self.keep_alive(keep_alive))).await;
    }

    /// After an error the link has failed the queue pair itself.
    async fn follow_link(&self) {
        while let Ok(event) = self.link.next(Link::next_event).await {
            if event == LinkEvent::Disconnected {
                let _ = tokio::time::timeout(LAST_WORDS, self.pair.flush()).await;
                return self.link.get().disconnect();
            }
        }
    }

    async fn keep_alive(&self, interval: Option<Duration>) {
        if let Some(interval) = interval {
            let failure = loop {
                tokio::time::sleep(interval).await;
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

impl Drop for Duty {
    /// Every other way to get here has given the queue pair a cause already, which stands.
    fn drop(&mut self) {
        if self.pair.error().is_none() {
            self.pair.fail(shutdown());
        }
        self.link.get().disconnect();
    }
}
