//! Finding every node and cable of a fabric with directed-route SMPs.

#![forbid(unsafe_code)]

mod fabric;
#[cfg(test)]
mod tests;
mod walk;

use futures::stream::{FuturesUnordered, StreamExt};

pub use self::fabric::{End, Fabric, Link, Node, Progress};
use self::walk::{Finding, Probe, Question, Walk};
use crate::{Client, Result};

/// SMPs have no flow control, so a switch drops those that it has no room for.
const MAX_PROBES: usize = 16;

/// # Discovery
impl Client {
    /// Finds every node and cable that the port can reach. It needs no subnet manager, and has at
    /// most 16 SMPs in flight. What did not answer is left out, and listed in
    /// [`Fabric::failures`]. Cancelling has no effect.
    pub async fn discover(&self) -> Result<Fabric> {
        self.discover_with(|_| {}).await
    }

    /// [`discover`](Self::discover), calling `report` after each reply. Cancelling has no effect.
    pub async fn discover_with(&self, mut report: impl FnMut(Progress)) -> Result<Fabric> {
        let mut walk = Walk::new();
        let mut probes = FuturesUnordered::new();
        loop {
            let room = MAX_PROBES - probes.len();
            probes.extend(std::iter::from_fn(|| walk.next()).take(room).map(|p| self.probe(p)));
            let Some((probe, finding)) = probes.next().await else { return Ok(walk.finish()) };
            walk.learn(probe, finding)?;
            report(walk.progress());
        }
    }

    async fn probe(&self, probe: Probe) -> (Probe, Result<Finding>) {
        let route = probe.route.clone();
        let finding = match probe.question {
            Question::Node { .. } => self.node_info(route).await.map(Finding::Node),
            Question::Description(_) => {
                self.node_description(route).await.map(Finding::Description)
            }
            Question::Port(end) => self.port_info(route, end.port).await.map(Finding::Port),
        };
        (probe, finding)
    }
}
