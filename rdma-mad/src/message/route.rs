//! Directed routes (14.2.2).

use std::fmt;
use std::str::FromStr;

use arrayvec::ArrayVec;

use crate::error::{Error, Result};

/// The ports by which an SMP leaves each node on its way, starting at the local one.
///
/// It is written as `smpquery -D` takes it: `0` is the local node, and `0,1,7` is whatever lies
/// behind port 7 of the switch that local port 1 is cabled to.
///
/// # Examples
///
/// ```
/// use rdma_mad::DirectedRoute;
///
/// let route = DirectedRoute::local().then(1)?.then(7)?;
/// assert_eq!(route, "0,1,7".parse()?);
/// assert_eq!(route.ports(), [1, 7]);
/// # Ok::<_, rdma_mad::Error>(())
/// ```
#[doc(alias = "ib_dr_path_t")]
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct DirectedRoute(ArrayVec<u8, { DirectedRoute::MAX_HOPS }>);

impl DirectedRoute {
    /// The most hops that an SMP can hold.
    pub const MAX_HOPS: usize = 63;

    /// The route to the local node.
    pub fn local() -> Self {
        Self::default()
    }

    /// Returns this route extended by one hop, which leaves through `port`.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the route already has
    /// [`MAX_HOPS`](Self::MAX_HOPS).
    pub fn then(&self, port: u8) -> Result<Self> {
        let mut longer = self.clone();
        longer.0.try_push(port).map_err(|_| {
            Error::invalid(format!("a directed route has at most {} hops", Self::MAX_HOPS))
        })?;
        Ok(longer)
    }

    /// The exit port of each hop.
    pub fn ports(&self) -> &[u8] {
        &self.0
    }

    /// The route without its last hop, and that hop's exit port.
    pub(crate) fn split_last(&self) -> Option<(Self, u8)> {
        let mut shorter = self.clone();
        let port = shorter.0.pop()?;
        Some((shorter, port))
    }
}

impl FromStr for DirectedRoute {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let malformed = || {
            Error::invalid(format!(
                "{text:?} is not a directed route; write 0 and then each exit port, like 0,1,7"
            ))
        };
        let mut ports = text.split(',').map(|port| port.trim().parse::<u8>());
        if ports.next() != Some(Ok(0)) {
            return Err(malformed());
        }
        ports.try_fold(Self::local(), |route, port| route.then(port.map_err(|_| malformed())?))
    }
}

impl fmt::Display for DirectedRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("0")?;
        self.0.iter().try_for_each(|port| write!(f, ",{port}"))
    }
}

impl fmt::Debug for DirectedRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DirectedRoute({self})")
    }
}
