//! Finding every node and cable of a fabric with directed-route SMPs, as `ibnetdiscover` does.
//! The same SMPs [trace routes](Client::trace_route) and find the [subnet
//! managers](Client::subnet_managers).
//!
//! # Examples
//!
//! ```no_run
//! # async fn run(client: rdma_mad::Client) -> rdma_mad::Result<()> {
//! let fabric = client.discover().await?;
//! for link in fabric.links() {
//!     let [near, far] = link.ends();
//!     println!("{}/{} -- {}/{}", near.node(), near.port(), far.node(), far.port());
//! }
//! for failure in fabric.failures() {
//!     eprintln!("the map may be incomplete: {failure}");
//! }
//! # Ok(()) }
//! ```

#![forbid(unsafe_code)]

mod fabric;
mod managers;
mod port;
mod schedule;
#[cfg(test)]
mod tests;
mod trace;
mod walk;

use futures::stream::{FuturesUnordered, StreamExt};

pub use self::fabric::{End, Fabric, Link, Node, Progress};
pub use self::managers::SubnetManager;
pub use self::port::Port;
pub use self::trace::{Hop, Trace};
use self::walk::{Probe, Response, Target, Walk};
use crate::client::Client;
use crate::error::Result;

/// The most SMPs in flight over the whole fabric. Each node has a smaller window of its own.
const MAX_PROBES: usize = 16;

/// # Discovery
impl Client {
    /// Finds every node and cable that the port can reach. It needs no subnet manager, and has at
    /// most 16 SMPs in flight, 2 of them for any one node. Whatever does not answer is left out,
    /// and listed in [`Fabric::failures`].
    ///
    /// # Errors
    ///
    /// Fails if the local node does not answer, if the device or the client goes away, or with
    /// [`Protocol`](crate::ErrorKind::Protocol) if there seem to be more nodes than a subnet can
    /// hold.
    ///
    /// # Cancel safety
    ///
    /// This only reads, so cancelling has no effect.
    #[doc(alias("ibnetdiscover", "ibnd_discover_fabric"))]
    pub async fn discover(&self) -> Result<Fabric> {
        self.discover_with(|_| {}).await
    }

    /// Like [`discover`](Self::discover), with the same errors and cancel safety, but calls
    /// `report` after each reply.
    pub async fn discover_with(&self, mut report: impl FnMut(Progress)) -> Result<Fabric> {
        let mut walk = Walk::new();
        let mut probes = FuturesUnordered::new();
        loop {
            let free_slots = MAX_PROBES - probes.len();
            probes
                .extend(std::iter::from_fn(|| walk.next()).take(free_slots).map(|p| self.probe(p)));
            let Some((probe, response)) = probes.next().await else { return Ok(walk.finish()) };
            walk.on_response(probe, response)?;
            report(walk.progress());
        }
    }

    async fn probe(&self, probe: Probe) -> (Probe, Result<Response>) {
        let route = probe.route.clone();
        let response = match probe.target {
            Target::Node { .. } => self.node_info(route).await.map(Response::Node),
            Target::Description(_) => self.node_description(route).await.map(Response::Description),
            Target::Port(end) | Target::OtherPort(end) => {
                self.port_info(route, end.port).await.map(Response::Port)
            }
            Target::Mellanox(end) => {
                self.mellanox_port_info(route, end.port).await.map(Response::Mellanox)
            }
        };
        (probe, response)
    }
}
