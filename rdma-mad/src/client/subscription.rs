//! Notices as a stream.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures::stream::{self, BoxStream, Stream, StreamExt};
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{broadcast, oneshot};

use super::Client;
use super::reports::{Command, Subscriber};
use crate::attributes::{InformInfo, Notice};
use crate::error::{Error, ErrorKind, Result};

/// How many notices wait for a slow reader before the oldest are dropped.
const BACKLOG: usize = 1024;

/// A stream of the notices that [`Client::subscribe`] asked for. Each has already been
/// acknowledged.
///
/// The error [`Lagged`](ErrorKind::Lagged) means that some notices were missed, because 1024 were
/// waiting unread or the subnet manager changed. The stream continues after it. Any other error
/// ends the stream, and so does closing the client.
///
/// Dropping the subscription withdraws it in the background.
///
/// # Examples
///
/// ```no_run
/// use rdma_mad::ErrorKind;
/// use rdma_mad::attributes::InformInfo;
///
/// # async fn run(client: rdma_mad::Client) -> rdma_mad::Result<()> {
/// let mut notices = client.subscribe(InformInfo::all()).await?;
/// while let Some(notice) = notices.recv().await {
///     match notice {
///         Ok(notice) => println!("{} from LID {}", notice.trap(), notice.issuer_lid()),
///         Err(error) if error.kind() == ErrorKind::Lagged => println!("query the subnet again"),
///         Err(error) => return Err(error),
///     }
/// }
/// # Ok(()) }
/// ```
#[must_use = "dropping a subscription withdraws it"]
pub struct Subscription {
    notices: BoxStream<'static, Result<Notice>>,
    client: Client,
}

/// # Events
impl Client {
    /// Asks the subnet administrator to report events. The subscription is renewed every 30 s, and
    /// when the subnet manager changes. A client can have many subscriptions.
    ///
    /// # Errors
    ///
    /// Fails with [`InUse`](ErrorKind::InUse) if another client receives this port's reports, since
    /// only one can at a time. Also fails as [any request](Client#errors) can.
    ///
    /// # Cancel safety
    ///
    /// Cancelling withdraws the subscription again.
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
        _ = self.reports.send(Command::Add(Subscriber { interest, sender }, done)).await;
        let outcome = outcome.await.unwrap_or_else(|_| Err(self.driver.terminal_error()));
        outcome.map(|()| subscription).map_err(|error| error.during("subscribe"))
    }
}

impl Subscription {
    /// Waits for the next notice, as [`StreamExt::next`] does. Returns `None` once the stream has
    /// ended.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses no notice.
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
        // Drop the receiver first, so that the task sees that this subscriber has gone. If the
        // channel is full, a command that is already in it will make the task look.
        self.notices = stream::empty().boxed();
        _ = self.client.reports.try_send(Command::Reconcile);
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscription").finish_non_exhaustive()
    }
}
