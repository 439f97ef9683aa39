//! The asynchronous front end.

#![forbid(unsafe_code)]

mod administration;
mod agent;
mod driver;
mod nodes;
mod options;
mod reports;
mod subscription;

use std::fmt;

use rdma_core::Guid;
use tokio::sync::mpsc;

pub use self::agent::Agent;
use self::driver::Handle;
pub use self::options::ClientOptions;
use self::reports::Command;
pub use self::subscription::Subscription;
use crate::Result;
use crate::message::{Class, Destination, DirectedRoute, Message, Method, Request};
use crate::transport::LocalPort;

/// Sends management requests from one port. It is cheap to clone, and any number of tasks can use
/// it at once.
///
/// # Cancelling
///
/// Dropping a request's future is always safe: a request that has not been sent never will be, and
/// one that has is not retried, and its reply is discarded.
///
/// # Retries
///
/// A request whose reply is lost is sent again, so a responder may see it twice. Reads, joins and
/// registrations do not mind. A repeated leave or delete reports that the record is not there.
#[derive(Clone)]
pub struct Client {
    driver: Handle,
    reports: mpsc::Sender<Command>,
    keys: Keys,
}

#[derive(Clone, Copy, Default)]
struct Keys {
    sm_key: u64,
    m_key: u64,
}

impl Client {
    /// Opens the first active InfiniBand port. If cancelled, it closes whatever it opened.
    pub async fn open() -> Result<Self> {
        Self::open_with(&ClientOptions::new()).await
    }

    /// Opens the port or the simulator that `options` name, and spawns the client's tasks on the
    /// current runtime, which needs its I/O and time drivers. Nothing is sent on the fabric, so
    /// there need be no subnet manager.
    ///
    /// If cancelled, it closes whatever it opened.
    pub async fn open_with(options: &ClientOptions) -> Result<Self> {
        options.clone().open().await
    }

    /// Reads the port's addresses and state afresh. Cancelling has no effect.
    pub async fn local_port(&self) -> Result<LocalPort> {
        let mut port = self.driver.describe_port().await?;
        if port.guid == Guid::default() && port.link_layer == rdma_core::LinkLayer::InfiniBand {
            port.guid = self.node_info(DirectedRoute::local()).await?.port_guid();
        }
        Ok(port)
    }

    /// Sends a request of any class, with the same retries and redirects as every other call. A
    /// reply whose status is not zero becomes an error. The options' keys are not added.
    ///
    /// If cancelled, the responder may still act on the request.
    ///
    /// ```no_run
    /// use rdma_mad::{Class, Client, Lid, Method, Request};
    ///
    /// # async fn run(client: Client) -> rdma_mad::Result<()> {
    /// let first_p_keys = Request::new(Class::SUBNET_MANAGEMENT, Method::GET, 0x16).modifier(0);
    /// let reply = client.call(Lid::new(4), &first_p_keys).await?;
    /// println!("{:02x?}", reply.data());
    /// # Ok(()) }
    /// ```
    pub async fn call(
        &self,
        destination: impl Into<Destination>,
        request: &Request,
    ) -> Result<Message> {
        self.driver.call(destination.into(), request).await
    }

    /// Takes the port's incoming requests of one class with these methods, which only one agent at
    /// a time can. If cancelled, it lets go of them again.
    pub async fn listen(&self, class: Class, methods: &[Method]) -> Result<Agent> {
        Agent::open(&self.driver, class, methods).await
    }

    /// Withdraws the subscriptions and lets go of the port, for every clone. Their requests fail
    /// with [`Shutdown`](crate::ErrorKind::Shutdown). Dropping every clone and subscription does
    /// the same in the background.
    ///
    /// If cancelled, the client may be left open, and this can be called again.
    pub async fn close(&self) {
        _ = self.reports.send(Command::Stop).await;
        self.reports.closed().await;
        self.driver.stop().await;
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}
