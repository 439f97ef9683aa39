//! Notices as a stream.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures::stream::{self, BoxStream, Stream, StreamExt};
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{broadcast, oneshot};

use super::Client;
use super::reports::{Command, Feed};
use crate::attributes::{InformInfo, Notice};
use crate::{Error, ErrorKind, Result};

/// How many notices wait for a slow reader before the oldest are dropped.
const BACKLOG: usize = 1024;

/// The notices that [`Client::subscribe`] asked for. Each has already been acknowledged.
///
/// [`Lagged`](ErrorKind::Lagged) says that some were missed, because 1024 lay unread or the subnet
/// manager changed, and the stream goes on. Any other error ends it, as closing the client does.
/// Dropping the subscription withdraws it in the background.
#[must_use = "dropping a subscription withdraws it"]
pub struct Subscription {
    notices: BoxStream<'static, Result<Notice>>,
    client: Client,
}

/// # Events
impl Client {
    /// Asks the subnet administrator to report events. The subscription is renewed every 30 s, and
    /// when the subnet manager changes. A client can have many, but a port's reports go to only one
    /// client at a time.
    ///
    /// If cancelled, it is withdrawn again.
    pub async fn subscribe(&self, interest: InformInfo) -> Result<Subscription> {
        let (sender, receiver) = broadcast::channel(BACKLOG);
        let notices = stream::unfold(receiver, async |mut receiver| {
            let item = match receiver.recv().await {
                Ok(item) => item,
                Err(RecvError::Closed) => return None,
                Err(RecvError::Lagged(count)) => {
                    let message = format!("{count} notices were dropped because nobody read them");
                    Err(Error::new(ErrorKind::Lagged, message))
                }
            };
            Some((item, receiver))
        });
        let subscription = Subscription { notices: notices.fuse().boxed(), client: self.clone() };
        let (done, outcome) = oneshot::channel();
        _ = self.reports.send(Command::Add(Feed { interest, sender }, done)).await;
        let outcome = outcome.await.unwrap_or_else(|_| Err(self.driver.cause_of_end()));
        outcome.map(|()| subscription).map_err(|error| error.during("subscribe"))
    }
}

impl Subscription {
    /// The next notice, as [`Stream`] gives it. Cancelling loses nothing.
    pub async fn recv(&mut self) -> Option<Result<Notice>> {
        self.next().await
    }
}

impl Stream for Subscription {
    type Item = Result<Notice>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.notices.poll_next_unpin(cx)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // The review must find the receiver gone. If the queue is full, one is due anyway.
        self.notices = stream::empty().boxed();
        _ = self.client.reports.try_send(Command::Review);
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscription").finish_non_exhaustive()
    }
}
