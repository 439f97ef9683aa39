//! What discovery finds.

use std::collections::BTreeMap;

use rdma_core::{Guid, Lid};

use super::Port;
use crate::attributes::{NodeInfo, NodeType, PortInfo, Text};
use crate::error::Error;
use crate::message::DirectedRoute;

/// The nodes and cables that a port can reach.
#[derive(Clone, Debug)]
pub struct Fabric {
    pub(super) nodes: Vec<Node>,
    pub(super) links: Vec<Link>,
    pub(super) failures: Vec<Error>,
}

impl Fabric {
    /// The nodes, in the order of their GUIDs.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The node with this node GUID.
    pub fn node(&self, guid: Guid) -> Option<&Node> {
        let index = self.nodes.binary_search_by_key(&guid, |node| node.info.node_guid()).ok()?;
        self.nodes.get(index)
    }

    /// The port at one end of a cable, if it answered.
    pub fn port(&self, end: End) -> Option<&Port> {
        self.node(end.node)?.ports.get(&end.port)
    }

    /// Every cable, listed once and sorted by its ends.
    pub fn links(&self) -> &[Link] {
        &self.links
    }

    /// An error for each SMP that got no usable reply. Unless this is empty, nodes or cables may be
    /// missing.
    pub fn failures(&self) -> &[Error] {
        &self.failures
    }
}

/// A switch, adapter or router.
#[derive(Clone, Debug)]
pub struct Node {
    pub(super) info: NodeInfo,
    pub(super) route: DirectedRoute,
    pub(super) description: Option<Text>,
    pub(super) ports: BTreeMap<u8, Port>,
}

impl Node {
    /// The node's NodeInfo. An adapter's is the one read through its lowest port that was reached.
    pub fn info(&self) -> &NodeInfo {
        &self.info
    }

    /// A route to the node.
    pub fn route(&self) -> &DirectedRoute {
        &self.route
    }

    /// The name that the node gives itself, if it answered.
    pub fn description(&self) -> Option<Text> {
        self.description
    }

    /// The LID that goes with [`info`](Self::info)'s port GUID, if the port answered. It is zero
    /// until a subnet manager assigns one.
    pub fn lid(&self) -> Option<Lid> {
        let port = if self.is_switch() { 0 } else { self.info.local_port() };
        self.port(port).map(PortInfo::lid)
    }

    /// The PortInfo of a port, if it answered.
    pub fn port(&self, number: u8) -> Option<&PortInfo> {
        self.ports.get(&number).map(Port::info)
    }

    /// Every port that answered, by number. That includes those whose links are down, and a
    /// switch's port 0.
    pub fn ports(&self) -> impl Iterator<Item = &Port> {
        self.ports.values()
    }

    pub(super) fn is_switch(&self) -> bool {
        self.info.node_type() == NodeType::SWITCH
    }
}

/// A cable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Link(pub(super) [End; 2]);

impl Link {
    /// Both ends, the lower first.
    pub fn ends(&self) -> [End; 2] {
        self.0
    }
}

/// The port that a cable is plugged into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct End {
    pub(super) node: Guid,
    pub(super) port: u8,
}

impl End {
    /// The node's GUID.
    pub fn node(&self) -> Guid {
        self.node
    }

    /// The port's number on that node.
    pub fn port(&self) -> u8 {
        self.port
    }
}

/// How far a discovery has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    pub(super) nodes: usize,
    pub(super) links: usize,
}

impl Progress {
    /// The nodes found so far.
    pub fn nodes(&self) -> usize {
        self.nodes
    }

    /// The cables found so far.
    pub fn links(&self) -> usize {
        self.links
    }
}
