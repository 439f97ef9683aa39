//! The breadth-first search: which SMPs to send next, given the replies so far. It does no I/O, and
//! accepts replies in any order.

use std::collections::{BTreeMap, VecDeque};

use rdma_core::{Guid, PortState};

use super::{End, Fabric, Link, Node, Progress};
use crate::attributes::{NodeInfo, NodeType, PortInfo, Text};
use crate::error::{Error, Result};
use crate::message::DirectedRoute;

/// A subnet has only this many unicast LIDs, so finding more nodes means that the replies are
/// false.
pub(super) const MAX_NODES: usize = 0xbfff;

/// One SMP to send.
pub(super) struct Probe {
    pub route: DirectedRoute,
    pub target: Target,
}

#[derive(Clone, Copy)]
pub(super) enum Target {
    /// The NodeInfo of the node that is cabled to the port `behind`, or of the local node if that
    /// is `None`.
    Node {
        behind: Option<End>,
    },
    Description(Guid),
    Port(End),
}

pub(super) enum Response {
    Node(NodeInfo),
    Description(Text),
    Port(PortInfo),
}

pub(super) struct Walk {
    /// Probes are sent in the order in which they were found, which keeps routes short.
    queue: VecDeque<Probe>,
    nodes: BTreeMap<Guid, Node>,
    /// The far end of each known cable. A cable has an entry for each of its two ends.
    peers: BTreeMap<End, End>,
    failures: Vec<Error>,
}

impl Walk {
    pub fn new() -> Self {
        let first = Probe { route: DirectedRoute::local(), target: Target::Node { behind: None } };
        let queue = [first].into();
        Self { queue, nodes: BTreeMap::new(), peers: BTreeMap::new(), failures: Vec::new() }
    }

    pub fn next(&mut self) -> Option<Probe> {
        loop {
            let probe = self.queue.pop_front()?;
            match probe.target {
                Target::Node { behind: Some(end) } if self.peers.contains_key(&end) => {}
                _ => return Some(probe),
            }
        }
    }

    /// Records the outcome of a probe, and queues the probes that follow from it. An error means
    /// that the walk cannot continue.
    pub fn on_response(&mut self, probe: Probe, response: Result<Response>) -> Result<()> {
        let Probe { route, target } = probe;
        match (target, response) {
            (Target::Node { behind }, Ok(Response::Node(info))) => {
                self.on_node_info(route, behind, info)?
            }
            (Target::Description(guid), Ok(Response::Description(text))) => {
                self.nodes.entry(guid).and_modify(|node| node.description = Some(text));
            }
            (Target::Port(end), Ok(Response::Port(info))) => self.on_port_info(&route, end, info),
            (_, Ok(_)) => unreachable!("each target has its own kind of response"),
            (_, Err(error)) if error.is_fatal() || self.nodes.is_empty() => return Err(error),
            (_, Err(error)) => self.failures.push(error),
        }
        Ok(())
    }

    pub fn progress(&self) -> Progress {
        Progress { nodes: self.nodes.len(), links: self.peers.len() / 2 }
    }

    pub fn finish(self) -> Fabric {
        let links = self.peers.into_iter().filter(|(near, far)| near <= far);
        Fabric {
            nodes: self.nodes.into_values().collect(),
            links: links.map(|(near, far)| Link([near, far])).collect(),
            failures: self.failures,
        }
    }

    fn on_node_info(
        &mut self,
        route: DirectedRoute,
        behind: Option<End>,
        info: NodeInfo,
    ) -> Result<()> {
        let guid = info.node_guid();
        let ingress = End { node: guid, port: info.local_port() };
        if let Some(egress) = behind {
            match self.peers.get(&ingress) {
                // The cable was being followed from both ends at once.
                Some(&peer) if peer == egress => return Ok(()),
                None if !self.peers.contains_key(&egress) => {}
                _ => {
                    self.failures.push(Error::malformed(format!(
                        "route {route} ends at port {} of {guid}, against what other routes show: \
                         a GUID is used twice, or a cable was moved",
                        ingress.port
                    )));
                    return Ok(());
                }
            }
            self.peers.extend([(egress, ingress), (ingress, egress)]);
        }

        let is_switch = info.node_type() == NodeType::SWITCH;
        let mut ask = |target| self.queue.push_back(Probe { route: route.clone(), target });
        if !is_switch {
            ask(Target::Port(ingress));
        }
        if let Some(node) = self.nodes.get_mut(&guid) {
            // Keep an adapter's lowest port, so that the result does not depend on which reply came
            // first.
            if !is_switch && info.local_port() < node.info.local_port() {
                (node.info, node.route) = (info, route);
            }
            return Ok(());
        }
        if self.nodes.len() == MAX_NODES {
            return Err(Error::malformed(format!("the fabric has more than {MAX_NODES} nodes")));
        }
        ask(Target::Description(guid));
        if is_switch {
            (0..=info.port_count()).for_each(|port| ask(Target::Port(End { node: guid, port })));
        }
        self.nodes.insert(guid, Node { info, route, description: None, ports: BTreeMap::new() });
        Ok(())
    }

    fn on_port_info(&mut self, route: &DirectedRoute, end: End, info: PortInfo) {
        let Some(node) = self.nodes.get_mut(&end.node) else { return };
        // A switch forwards SMPs through its external ports. An adapter sends only its own, so the
        // search can leave through one only if it is the local node.
        let forwards_smps = if node.is_switch() { end.port != 0 } else { route.ports().is_empty() };
        let is_cabled = info.state() != PortState::DOWN;
        node.ports.insert(end.port, info);
        if forwards_smps && is_cabled && !self.peers.contains_key(&end) {
            let target = Target::Node { behind: Some(end) };
            match route.then(end.port) {
                Ok(route) => self.queue.push_back(Probe { route, target }),
                Err(error) => {
                    self.failures.push(error.during(format_args!("go beyond {}", end.node)))
                }
            }
        }
    }
}
