//! From a GID to the MAC address and VLAN of the next hop.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use rdma_core::resolve::{NextHop, Resolution};
use rdma_core::{Error, ErrorKind, Gid, Port, Result};

use crate::reactor::Registered;
use crate::task::run_blocking;
use crate::time::timeout;

/// Finds the MAC address and VLAN that frames for a GID need, from the kernel's routing and
/// neighbour tables. It needs no privileges.
///
/// # Examples
///
/// ```
/// use rdma_async::{Device, Gid, Resolver};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> rdma_async::Result<()> {
/// let port = &Device::open("soft")?.ports()?[0];
/// let group: Gid = "239.129.2.3".parse()?;
/// let hop = Resolver::new().resolve(port, 0, group).await?;
/// assert_eq!(hop.mac().to_string(), "01:00:5e:01:02:03");
/// # Ok(()) }
/// ```
#[doc(alias = "ibv_resolve_eth_l2_from_gid")]
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Resolver {
    timeout: Duration,
    legacy: bool,
}

impl Default for Resolver {
    fn default() -> Self {
        Self::new()
    }
}

impl Resolver {
    /// A resolver with the default settings.
    pub fn new() -> Self {
        Self { timeout: Duration::from_secs(3), legacy: false }
    }

    /// How long a resolution may take; 3 s by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Whether to read a destination in `fe80::/64` as a legacy GID, which contains its MAC address
    /// and VLAN. That is always done if the source is a RoCE v1 GID. By default, a RoCE v2 source
    /// resolves such a destination like any other.
    pub fn legacy_gids(self, legacy: bool) -> Self {
        Self { legacy, ..self }
    }

    /// Finds the next hop from the GID at `gid_index` of `port` to `destination`. If the kernel
    /// does not know the neighbour, this sends it an empty datagram at UDP port 9, which makes the
    /// kernel resolve it.
    ///
    /// # Errors
    ///
    /// Fails with [`Unsupported`](ErrorKind::Unsupported) on an InfiniBand port,
    /// [`Unreachable`](ErrorKind::Unreachable) if there is no route, and
    /// [`TimedOut`](ErrorKind::TimedOut) if the neighbour does not answer. [`Resolution::start`]
    /// lists the errors for bad arguments.
    ///
    /// # Cancel safety
    ///
    /// Cancelling stops further probes. The kernel still finishes the ARP or neighbour discovery
    /// that it has begun.
    pub async fn resolve(&self, port: &Port, gid_index: u32, destination: Gid) -> Result<NextHop> {
        let (port, legacy) = (port.clone(), self.legacy);
        let mut started = None;
        let attempt = async {
            // Netlink requests can block on a kernel lock, even on a non-blocking socket.
            let start = move || Resolution::start(&port, gid_index, destination, legacy);
            let resolution = started.insert(Arc::new(run_blocking(start).await?));
            let changes = Registered::new(resolution.clone())?;
            loop {
                let resolution = resolution.clone();
                if let Some(hop) = run_blocking(move || resolution.advance()).await? {
                    return Ok(hop);
                }
                std::future::poll_fn(|cx| changes.poll_signalled(cx)).await?;
            }
        };
        timeout(self.timeout, attempt).await.unwrap_or_else(|| {
            let message = format!("the kernel gave no route within {:?}", self.timeout);
            Err(started.map_or(Error::new(ErrorKind::TimedOut, message), |r| r.unanswered()))
        })
    }
}
