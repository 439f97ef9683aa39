//! The asynchronous front end: [`Client`] and its tasks.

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
use crate::error::Result;
use crate::message::{Class, Destination, DirectedRoute, Message, Method, Request};
use crate::transport::LocalPort;

/// Sends management requests from one port. It is cheap to clone, and any number of tasks can use
/// it at once.
///
/// # Examples
///
/// ```no_run
/// use rdma_mad::{Client, ClientOptions, Lid};
///
/// # async fn run() -> rdma_mad::Result<()> {
/// let client = Client::open_with(&ClientOptions::new().device("mlx5_0").port(1)).await?;
/// let counters = client.port_counters(Lid::new(7), 1).await?;
/// println!("{counters}");
/// client.close().await;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Any request can fail with one of these. Each method lists only the errors that are its own.
///
/// - [`TimedOut`](crate::ErrorKind::TimedOut) or [`Busy`](crate::ErrorKind::Busy) if the last
///   attempt got no reply, or the reply BUSY.
/// - [`NoSubnetManager`](crate::ErrorKind::NoSubnetManager) if the request is for the subnet
///   administrator, and the port knows of none.
/// - [`Unsupported`](crate::ErrorKind::Unsupported), [`Rejected`](crate::ErrorKind::Rejected) or
///   [`PermissionDenied`](crate::ErrorKind::PermissionDenied) if the responder refuses the request.
/// - [`Protocol`](crate::ErrorKind::Protocol) if the reply is malformed.
/// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if an address or a query is out of range.
/// - [`EthernetPort`](crate::ErrorKind::EthernetPort) if the request needs InfiniBand, and the port
///   is RoCE.
/// - [`DeviceLost`](crate::ErrorKind::DeviceLost) or [`Shutdown`](crate::ErrorKind::Shutdown) once
///   the device has gone or the client has been closed.
///
/// # Cancel safety
///
/// Dropping a request's future never affects other requests. A request that has not been sent yet
/// never will be. One that has been sent is not retried, and its reply is discarded.
///
/// # Retries
///
/// A request whose reply is lost is sent again, so a responder may see it twice. That is harmless
/// for reads, joins and registrations. A repeated leave or delete reports that the record does not
/// exist.
#[doc(alias("ibmad_port", "umad_open_port", "mad_rpc_open_port"))]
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
    /// Opens the first active InfiniBand port, or the device that `RDMA_DEVICE` names.
    ///
    /// This is [`open_with`](Self::open_with) with the default options, and has its errors, panics
    /// and cancel safety.
    pub async fn open() -> Result<Self> {
        Self::open_with(&ClientOptions::new()).await
    }

    /// Opens the port or the simulator that `options` name, and spawns the client's tasks on the
    /// current runtime. Nothing is sent on the fabric, so no subnet manager need be running.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if an option is out of range, or
    ///   conflicts with another.
    /// - [`NoDevice`](crate::ErrorKind::NoDevice) if there is no such device, port or simulator.
    /// - [`PermissionDenied`](crate::ErrorKind::PermissionDenied) if the process may not open the
    ///   umad device.
    /// - [`InUse`](crate::ErrorKind::InUse) if the simulator has no free slot.
    ///
    /// # Panics
    ///
    /// Panics if the runtime's I/O driver is not enabled. The client needs its time driver too.
    ///
    /// # Cancel safety
    ///
    /// Cancelling closes whatever had been opened.
    pub async fn open_with(options: &ClientOptions) -> Result<Self> {
        options.clone().open().await
    }

    /// Reads the current addresses and state of the client's own port.
    ///
    /// # Errors
    ///
    /// Fails with [`DeviceLost`](crate::ErrorKind::DeviceLost) if the device has gone, or
    /// [`Shutdown`](crate::ErrorKind::Shutdown) if the client has been closed.
    ///
    /// # Cancel safety
    ///
    /// This only reads, so cancelling has no effect.
    #[doc(alias = "umad_get_port")]
    pub async fn local_port(&self) -> Result<LocalPort> {
        let mut port = self.driver.describe_port().await?;
        if port.guid == Guid::default() && port.link_layer == rdma_core::LinkLayer::InfiniBand {
            port.guid = self.node_info(DirectedRoute::local()).await?.port_guid();
        }
        Ok(port)
    }

    /// Sends a request of any class, with the same retries and redirects as every other call. The
    /// keys in the client's options are not added to it.
    ///
    /// # Errors
    ///
    /// Fails as [any request](Client#errors) can. A reply whose status is not zero becomes an
    /// error, whose [`status`](crate::Error::status) method returns it.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, the responder may still act on the request.
    ///
    /// # Examples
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
    #[doc(alias("mad_rpc", "umad_send"))]
    pub async fn call(
        &self,
        destination: impl Into<Destination>,
        request: &Request,
    ) -> Result<Message> {
        self.driver.call(destination.into(), request).await
    }

    /// Registers an agent that receives the port's incoming requests of `class` with these
    /// `methods`.
    ///
    /// # Errors
    ///
    /// Fails with [`InUse`](crate::ErrorKind::InUse) if another agent already receives them. Fails
    /// with [`InvalidInput`](crate::ErrorKind::InvalidInput) if `class` is an SMP class, or
    /// `methods` is empty or holds a response.
    ///
    /// # Cancel safety
    ///
    /// Cancelling unregisters the agent again.
    #[doc(alias = "umad_register")]
    pub async fn listen(&self, class: Class, methods: &[Method]) -> Result<Agent> {
        Agent::open(&self.driver, class, methods).await
    }

    /// Withdraws the subscriptions and releases the port, for every clone. Their requests fail with
    /// [`Shutdown`](crate::ErrorKind::Shutdown). Dropping every clone and subscription does the
    /// same in the background.
    ///
    /// # Cancel safety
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
