//! Choosing a port, and how to use it.

use std::fmt;
use std::time::Duration;

use super::driver::Handle;
use super::{Client, Keys, reports};
use crate::engine::Policy;
use crate::error::{Error, Result};
use crate::message::Address;
use crate::transport::{Socket, run_blocking, simulator, umad};

const MAX_OUTSTANDING: usize = 1024;
const MAX_RETRIES: u32 = 100;
const MIN_TIMEOUT: Duration = Duration::from_millis(1);
const MAX_TIMEOUT: Duration = Duration::from_secs(600);

/// Which port a [`Client`] uses, and how it retries. An option that is out of range makes
/// [`Client::open_with`] fail.
///
/// # Examples
///
/// ```
/// use std::time::Duration;
///
/// // For a large, slow fabric: wait longer, and keep more requests in flight.
/// let options = rdma_mad::ClientOptions::new()
///     .timeout(Duration::from_secs(4))
///     .retries(5)
///     .max_outstanding(128);
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct ClientOptions {
    device: Option<String>,
    port: Option<u8>,
    simulator: Option<String>,
    simulated_node: Option<String>,
    subnet_manager: Option<Address>,
    policy: Policy,
    keys: Keys,
}

impl ClientOptions {
    /// Returns the default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// The RDMA device, such as `mlx5_0`. By default the one in `RDMA_DEVICE`, or else the first
    /// with an active InfiniBand port.
    pub fn device(self, name: impl Into<String>) -> Self {
        Self { device: Some(name.into()), ..self }
    }

    /// The device's port. By default its first active InfiniBand port.
    pub fn port(self, number: u8) -> Self {
        Self { port: Some(number), ..self }
    }

    /// Uses the ibsim simulator instead of a device. `socket_name` is the value of `IBSIM_SOCKNAME`
    /// when ibsim was started, or `sim` if that was unset.
    ///
    /// The client holds one of ibsim's ten slots until it is closed or dropped, or its runtime
    /// shuts down. A process that is killed by a signal never releases its slot, so handle Ctrl-C.
    pub fn simulator(self, socket_name: impl Into<String>) -> Self {
        Self { simulator: Some(socket_name.into()), ..self }
    }

    /// The simulated node to attach to. By default the first in ibsim's topology.
    pub fn simulated_node(self, name: impl Into<String>) -> Self {
        Self { simulated_node: Some(name.into()), ..self }
    }

    /// The address of the subnet administrator. By default the client asks the local port, and asks
    /// again whenever a request to that address goes unanswered.
    pub fn subnet_manager(self, address: impl Into<Address>) -> Self {
        Self { subnet_manager: Some(address.into()), ..self }
    }

    /// How long a request's first attempt waits: 1 ms to 10 minutes, and 1 s by default. Each retry
    /// waits twice as long as the last, up to 8 times this, and a table gets 4 times as long.
    pub fn timeout(self, first_timeout: Duration) -> Self {
        Self { policy: Policy { first_timeout, ..self.policy }, ..self }
    }

    /// How many times a request is sent again after a timeout or a BUSY reply: at most 100, and 2
    /// by default.
    pub fn retries(self, retries: u32) -> Self {
        Self { policy: Policy { retries, ..self.policy }, ..self }
    }

    /// How many requests may be in flight, over all clones of the client: 1 to 1024 (128 on ibsim),
    /// and 32 by default. Further requests wait in order, and their timeouts start only when they
    /// are sent.
    pub fn max_outstanding(self, window: usize) -> Self {
        Self { policy: Policy { window, ..self.policy }, ..self }
    }

    /// The SM_Key, which makes the subnet administrator trust this client. The default, zero, is no
    /// key.
    pub fn sm_key(self, sm_key: u64) -> Self {
        Self { keys: Keys { sm_key, ..self.keys }, ..self }
    }

    /// The M_Key that SMPs carry, for ports that are protected by one. By default zero.
    pub fn m_key(self, m_key: u64) -> Self {
        Self { keys: Keys { m_key, ..self.keys }, ..self }
    }

    pub(super) async fn open(self) -> Result<Client> {
        self.check()?;
        let Self { device, port, simulator, simulated_node, subnet_manager, policy, keys } = self;
        let (port, transport) = run_blocking(move || match simulator {
            Some(name) => simulator::open(&name, &simulated_node.unwrap_or_default()),
            None => umad::open(device.as_deref(), port),
        })
        .await?;
        let driver = Handle::spawn(port, Socket::new(transport)?, policy, subnet_manager);
        let reports = reports::spawn(driver.clone(), keys.sm_key);
        Ok(Client { driver, reports, keys })
    }

    fn check(&self) -> Result<()> {
        let Policy { window, first_timeout, retries } = self.policy;
        let is_simulated = self.simulator.is_some();
        let max_window = if is_simulated { simulator::MAX_OUTSTANDING } else { MAX_OUTSTANDING };
        let problem = if is_simulated && (self.device.is_some() || self.port.is_some()) {
            "choose either a simulator, or a device and its port".to_owned()
        } else if !is_simulated && self.simulated_node.is_some() {
            "a simulated node needs a simulator".to_owned()
        } else if !(1..=max_window).contains(&window) {
            format!("1 to {max_window} requests can be outstanding, not {window}")
        } else if !(MIN_TIMEOUT..=MAX_TIMEOUT).contains(&first_timeout) {
            format!("the timeout is {MIN_TIMEOUT:?} to {MAX_TIMEOUT:?}, not {first_timeout:?}")
        } else if retries > MAX_RETRIES {
            format!("there can be at most {MAX_RETRIES} retries, not {retries}")
        } else {
            return self.subnet_manager.as_ref().map_or(Ok(()), Address::check);
        };
        Err(Error::invalid(problem))
    }
}

/// The keys are secret, so they are left out.
impl fmt::Debug for ClientOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientOptions")
            .field("device", &self.device)
            .field("port", &self.port)
            .field("simulator", &self.simulator)
            .field("simulated_node", &self.simulated_node)
            .field("subnet_manager", &self.subnet_manager)
            .field("policy", &self.policy)
            .finish_non_exhaustive()
    }
}
