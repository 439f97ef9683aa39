//! From a GID to the MAC address and VLAN of the next hop.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use rdma_core::resolve::{NextHop, Resolution};

use crate::reactor::{Registered, unblock};
use crate::{Error, ErrorKind, Gid, Port, Result};

/// Finds the MAC address and VLAN that frames for a GID need, from the kernel's routes and
/// neighbours. It needs no privileges.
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
    /// The defaults.
    pub fn new() -> Self {
        Self { timeout: Duration::from_secs(3), legacy: false }
    }

    /// How long a resolution may take; 3 s by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Takes a destination in `fe80::/64` to hold its MAC address and VLAN, as is always done from
    /// a RoCE v1 GID. By default a RoCE v2 GID asks the neighbour.
    pub fn legacy_gids(self, legacy: bool) -> Self {
        Self { legacy, ..self }
    }

    /// The next hop from the GID at `gid_index` of `port` to `destination`. A neighbour that the
    /// kernel does not know is sent an empty datagram, at UDP port 9, so that the kernel asks.
    ///
    /// An InfiniBand port gives [`ErrorKind::Unsupported`], no route [`ErrorKind::Unreachable`],
    /// and a silent neighbour [`ErrorKind::TimedOut`].
    ///
    /// Cancelling stops the probes. The kernel finishes the round of asking that it has begun.
    pub async fn resolve(&self, port: &Port, gid_index: u32, destination: Gid) -> Result<NextHop> {
        let (port, legacy) = (port.clone(), self.legacy);
        let mut started = None;
        let attempt = async {
            // Netlink requests take a kernel lock, and a non-blocking socket does not change that.
            let start = move || Resolution::start(&port, gid_index, destination, legacy);
            let resolution = started.insert(Arc::new(unblock(start).await?));
            let changes = Registered::new(resolution.clone())?;
            loop {
                let resolution = resolution.clone();
                if let Some(hop) = unblock(move || resolution.advance()).await? {
                    return Ok(hop);
                }
                std::future::poll_fn(|cx| changes.poll_signalled(cx)).await?;
            }
        };
        tokio::time::timeout(self.timeout, attempt).await.unwrap_or_else(|_| {
            let message = format!("the kernel gave no route within {:?}", self.timeout);
            Err(started.map_or(Error::new(ErrorKind::TimedOut, message), |r| r.unanswered()))
        })
    }
}
