//! The task that connects whenever calls wait for a connection.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use rdma_async::{Connection, ConnectionOptions};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::options::ClientOptions;
use super::queue::Queue;
use super::role::ClientRole;
use crate::error::{Error, Result};
use crate::log;
use crate::metrics::Metrics;
use crate::protocol::Side;
use crate::session::Greeted;
use crate::time::after;

const FIRST_BACKOFF: Duration = Duration::from_millis(10);

pub(super) type Connect = Box<
    dyn Fn(ConnectionOptions) -> BoxFuture<'static, rdma_async::Result<Connection>> + Send + Sync,
>;

/// A server, and the calls for it. A client's clones and its tasks share this.
pub(super) struct Target {
    /// What spans and logs call the server.
    pub address: String,
    pub connect: Connect,
    pub options: ClientOptions,
    pub queue: Arc<Queue>,
    pub metrics: Metrics,
}

/// Dropping this, as a runtime's shutdown does, answers the calls that wait for it.
struct Connector(Arc<Target>);

pub(super) fn spawn(target: Arc<Target>) {
    let connector = Connector(target);
    tokio::spawn(async move { connector.run().await });
}

impl Connector {
    async fn run(&self) {
        let Target { address, options, queue, metrics, .. } = &*self.0;
        let first_backoff = FIRST_BACKOFF.min(options.max_backoff);
        let (mut backoff, mut restart_deadline) = (first_backoff, None);
        while self.demand().await {
            let pause = backoff.mul_f64(0.5 + fastrand::f64() / 2.0);
            let next_attempt = match self.connect().await {
                Ok(greeted) => {
                    // Even success is followed by a pause, in case the server hangs up at once.
                    let next_attempt = after(first_backoff);
                    queue.set_reachable(true);
                    let (draining, drained) = oneshot::channel();
                    let role = ClientRole::new(queue.clone(), draining);
                    tokio::spawn(role.run(greeted, options.limits.stall_timeout, metrics));
                    restart_deadline = drained.await.ok().map(|()| after(options.restart_timeout));
                    backoff = first_backoff;
                    next_attempt
                }
                Err(error) => {
                    queue.set_reachable(false);
                    if restart_deadline.is_none_or(|deadline| deadline <= Instant::now()) {
                        queue.fail_queued(&error);
                    }
                    log::debug!(address, %error, ?pause, "attempt to connect failed");
                    backoff = backoff.saturating_mul(2).min(options.max_backoff);
                    after(pause)
                }
            };
            tokio::time::sleep_until(next_attempt).await;
        }
    }

    /// Waits until a call needs a connection. Returns false if none ever will.
    async fn demand(&self) -> bool {
        poll_fn(|cx| {
            let demand = self.0.queue.poll_demand(cx);
            // Only a call leads to another attempt, so `poll_ready` must let one through.
            if demand.is_pending() {
                self.0.queue.set_reachable(true);
            }
            demand
        })
        .await
    }

    async fn connect(&self) -> Result<Greeted> {
        let Target { connect, options, .. } = &*self.0;
        let connect = async {
            let connection = connect(options.connection.clone()).await?;
            Greeted::new(connection.into(), Side::Client, &options.limits).await
        };
        connect.await.map_err(|cause| Error::connect("the call was not sent", cause))
    }
}

impl Drop for Connector {
    fn drop(&mut self) {
        self.0.queue.on_connector_dropped();
    }
}
