//! The task that takes a shared receive queue's messages, hands each to its connection, and posts
//! new receives.
//!
//! It always takes what has arrived, so a connection that does not receive holds up no other. That
//! connection's inbox grows instead, up to its limit. The embedded provider then makes the peer
//! wait. An adapter can only make all peers wait, so the dispatcher does that for a moment, by
//! posting no receives, and ends the connection if it has not caught up by then.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, Stream, StreamExt};
use futures_timer::Delay;
use rdma_core::{BufferPool, Error, ErrorKind, ReceiveQueue, Status};
use rustc_hash::FxHashMap;
use tokio::sync::{mpsc, oneshot};

use super::inbox::Inbox;
use crate::log;
use crate::queue::post_receives;
use crate::task::shutdown_error;

/// On an adapter, a connection that is past its limit has this many steps to catch up in. Counting
/// steps keeps a pause of the whole process from using up the time.
const CATCH_UP_STEPS: u32 = 50;
const STEP: Duration = Duration::from_millis(2);

/// How soon to try again after a receive could not be posted, usually for lack of locked memory.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// A new connection, which starts its handshake when it hears on `done`.
pub(super) struct Join {
    pub inbox: Arc<Inbox>,
    pub done: oneshot::Sender<()>,
}

/// The inboxes by their queue pairs' numbers. Dropping this ends them.
struct Routes {
    inboxes: FxHashMap<u32, Arc<Inbox>>,
    receives: ReceiveQueue,
}

impl Drop for Routes {
    fn drop(&mut self) {
        let cause = self.receives.error().unwrap_or_else(shutdown_error);
        for inbox in self.inboxes.values() {
            inbox.pair.fail(cause.clone());
            inbox.end(cause.clone());
        }
    }
}

/// Runs until the shared receive queue fails. It uses none of tokio's timers, because it may be
/// polled while the runtime shuts down.
pub(super) async fn dispatch(
    receives: ReceiveQueue,
    pool: BufferPool,
    mut joins: mpsc::UnboundedReceiver<Join>,
) {
    let mut routes = Routes { inboxes: FxHashMap::default(), receives: receives.clone() };
    let (mut endings, mut overruns) = (FuturesUnordered::new(), FuturesUnordered::new());
    let (mut next, mut next_buffer) = (pin!(receives.recv()), pool.take());
    let (mut retry, mut has_warned) = (None::<Delay>, false);
    poll_fn(|cx| {
        // Connections are added and removed only after the messages from before have been handed
        // out. An end then follows its connection's last message, and a queue pair whose number has
        // been used before gets none of its predecessor's.
        let joined = all_ready(futures::stream::poll_fn(|cx| joins.poll_recv(cx)), cx);
        let ended: Vec<(u32, Error)> = all_ready(&mut endings, cx);
        while let Poll::Ready(received) = next.as_mut().poll(cx) {
            next.set(receives.recv());
            match received {
                Ok(message) => {
                    let inbox = message.queue_pair_number().and_then(|it| routes.inboxes.get(&it));
                    if let Some(inbox) = inbox.filter(|inbox| inbox.push(message)) {
                        overruns.push(await_catching_up(inbox.clone()));
                    }
                }
                Err(failure) if failure.status().is_none() => return Poll::Ready(()),
                Err(failure) if failure.status() == Some(Status::FLUSHED) => {}
                Err(failure) => log::warn!(%failure, "a shared receive failed"),
            }
        }
        for (number, cause) in ended {
            routes.inboxes.remove(&number).inspect(|inbox| inbox.end(cause));
        }
        for Join { inbox, done } in joined {
            let pair = inbox.pair.clone();
            routes.inboxes.insert(pair.number(), inbox);
            endings.push(async move { (pair.number(), pair.failed().await) });
            let _ = done.send(());
            // The new future has yet to be polled.
            cx.waker().wake_by_ref();
        }

        all_ready(&mut overruns, cx);
        retry.take_if(|delay| delay.poll_unpin(cx).is_ready());
        if overruns.is_empty()
            && let Err(error) =
                post_receives(&mut next_buffer, cx, |all| receives.post_recv_all(all))
            && retry.is_none()
        {
            if !std::mem::replace(&mut has_warned, true) {
                log::warn!(%error, "shared receives run short until messages are dropped");
            }
            retry = Some(Delay::new(RETRY_INTERVAL));
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    })
    .await;
}

/// Takes the items that are ready, and has the task woken for the next.
fn all_ready<S: Stream + Unpin>(mut stream: S, cx: &mut Context<'_>) -> Vec<S::Item> {
    let next = || match Pin::new(&mut stream).poll_next_unpin(cx) {
        Poll::Ready(item) => item,
        Poll::Pending => None,
    };
    std::iter::from_fn(next).collect()
}

async fn await_catching_up(inbox: Arc<Inbox>) {
    for _ in 0..CATCH_UP_STEPS {
        Delay::new(STEP).await;
        if !inbox.is_overrun() {
            return;
        }
    }
    let message = format!(
        "the peer sent more than {} messages ahead of `recv`, and with `shared_receives` an \
         adapter cannot make one peer wait; have it send fewer ahead, or raise `max_held_buffers`",
        inbox.limit
    );
    log::warn!(number = inbox.pair.number(), "connection ended: {message}");
    inbox.pair.fail(Error::new(ErrorKind::ResourcesExhausted, message));
}
