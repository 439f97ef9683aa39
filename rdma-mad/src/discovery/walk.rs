//! The breadth-first search: which SMPs to send next, given the replies so far. It does no I/O, and
//! accepts replies in any order.

use std::collections::BTreeMap;

use rdma_core::{Guid, PortState};

use super::schedule::Schedule;
use super::{End, Fabric, Link, Node, Port, Progress};
use crate::attributes::{LinkSpeed, MellanoxPortInfo, NodeInfo, NodeType, PortInfo, Text};
use crate::error::{Error, Result};
use crate::message::{Address, DirectedRoute};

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
    /// A switch's port, or the adapter's port by which the route arrives.
    Port(End),
    /// Another port of an adapter. It may be down, or cabled to another fabric.
    OtherPort(End),
    /// The vendor's attribute that tells whether a port at QDR is really at FDR10.
    Mellanox(End),
}

impl Target {
    /// The node that has to handle the SMP. Until a node is known, that is the one that forwards
    /// the SMP to it.
    pub fn handler(self) -> Option<Guid> {
        match self {
            Self::Node { behind } => behind.map(|end| end.node),
            Self::Description(guid) => Some(guid),
            Self::Port(end) | Self::OtherPort(end) | Self::Mellanox(end) => Some(end.node),
        }
    }
}

pub(super) enum Response {
    Node(NodeInfo),
    Description(Text),
    Port(PortInfo),
    Mellanox(MellanoxPortInfo),
}

#[derive(Default)]
pub(super) struct Walk {
    schedule: Schedule,
    nodes: BTreeMap<Guid, Node>,
    /// The GUID of each adapter's port by which a route arrived.
    port_guids: BTreeMap<End, Guid>,
    /// The far end of each known cable. A cable has an entry for each of its two ends.
    peers: BTreeMap<End, End>,
    failures: Vec<Error>,
}

impl Walk {
    pub fn new() -> Self {
        let mut walk = Self::default();
        walk.schedule
            .push(Probe { route: DirectedRoute::local(), target: Target::Node { behind: None } });
        walk
    }

    /// Returns `None` if nothing may be sent until another response has arrived.
    pub fn next(&mut self) -> Option<Probe> {
        loop {
            let probe = self.schedule.pop()?;
            match probe.target {
                Target::Node { behind: Some(end) } if self.peers.contains_key(&end) => {
                    self.schedule.finish(&probe)
                }
                _ => return Some(probe),
            }
        }
    }

    /// Records the outcome of a probe, and queues the probes that follow from it. An error means
    /// that the walk cannot continue.
    pub fn on_response(&mut self, probe: Probe, response: Result<Response>) -> Result<()> {
        self.schedule.finish(&probe);
        let Probe { route, target } = probe;
        match (target, response) {
            (Target::Node { behind }, Ok(Response::Node(info))) => {
                self.on_node_info(route, behind, info)?
            }
            (Target::Description(guid), Ok(Response::Description(text))) => {
                self.nodes.entry(guid).and_modify(|node| node.description = Some(text));
            }
            (Target::Port(end), Ok(Response::Port(info))) => self.on_port_info(&route, end, info),
            (Target::OtherPort(end), Ok(Response::Port(info))) => {
                if let Some(node) = self.nodes.get_mut(&end.node) {
                    node.ports.entry(end.port).or_insert_with(|| Port::new(end.port, info, route));
                }
            }
            (Target::Mellanox(end), Ok(Response::Mellanox(info))) => {
                if let Some(port) = self.port_mut(end) {
                    port.mellanox = Some(info);
                }
            }
            (_, Ok(_)) => unreachable!("each target has its own kind of response"),
            // A node may refuse these two, and no node or cable is missed if it does.
            (Target::OtherPort(_) | Target::Mellanox(_), Err(error))
                if error.status().is_some() => {}
            (_, Err(error)) if error.is_fatal() || self.nodes.is_empty() => return Err(error),
            (_, Err(error)) => self.failures.push(error),
        }
        Ok(())
    }

    pub fn progress(&self) -> Progress {
        Progress { nodes: self.nodes.len(), links: self.peers.len() / 2 }
    }

    pub fn finish(mut self) -> Fabric {
        self.address_ports();
        self.connect_ports();
        let links = self.peers.into_iter().filter(|(near, far)| near <= far);
        Fabric {
            nodes: self.nodes.into_values().collect(),
            links: links.map(|(near, far)| Link([near, far])).collect(),
            failures: self.failures,
        }
    }

    /// Gives each port the GUID and the LID that reach it.
    fn address_ports(&mut self) {
        for (&guid, node) in &mut self.nodes {
            let (is_switch, node_lid) = (node.is_switch(), node.lid());
            for port in node.ports.values_mut() {
                (port.guid, port.lid) = if is_switch {
                    (Some(node.info.port_guid()), node_lid)
                } else {
                    let reached = self.port_guids.get(&End { node: guid, port: port.number });
                    (reached.copied(), reached.map(|_| port.info.lid()))
                };
                port.lid = port.lid.filter(|&lid| Address::from(lid).check().is_ok());
            }
        }
    }

    /// Tells each cabled port of its peer, and of what the two could do together.
    fn connect_ports(&mut self) {
        for (near, far) in self.peers.clone() {
            let [ours, theirs] =
                [near, far].map(|end| self.nodes.get(&end.node)?.ports.get(&end.port));
            let better = ours.zip(theirs).map(|(ours, theirs)| ours.better_with(theirs));
            if let Some(port) = self.port_mut(near) {
                port.peer = Some(far);
                (port.better_width, port.better_speed) = better.unwrap_or_default();
            }
        }
    }

    fn port_mut(&mut self, end: End) -> Option<&mut Port> {
        self.nodes.get_mut(&end.node)?.ports.get_mut(&end.port)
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
        let mut ask = |target| self.schedule.push(Probe { route: route.clone(), target });
        if !is_switch {
            self.port_guids.insert(ingress, info.port_guid());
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
        } else {
            let others = (1..=info.port_count()).filter(|&port| port != ingress.port);
            others.for_each(|port| ask(Target::OtherPort(End { node: guid, port })));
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
        let may_be_fdr10 = is_cabled && end.port != 0 && info.link_speed() == LinkSpeed::QDR;
        if may_be_fdr10 && MellanoxPortInfo::is_known_to(&node.info) {
            self.schedule.push(Probe { route: route.clone(), target: Target::Mellanox(end) });
        }
        node.ports.insert(end.port, Port::new(end.port, info, route.clone()));
        if forwards_smps && is_cabled && !self.peers.contains_key(&end) {
            let target = Target::Node { behind: Some(end) };
            match route.then(end.port) {
                Ok(route) => self.schedule.push(Probe { route, target }),
                Err(error) => {
                    self.failures.push(error.during(format_args!("go beyond {}", end.node)))
                }
            }
        }
    }
}
