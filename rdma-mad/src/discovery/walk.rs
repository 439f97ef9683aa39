//! Which SMPs to send next, given the replies so far. It does no I/O, and takes replies in any order.

use std::collections::{BTreeMap, VecDeque};

use rdma_core::Guid;

use super::{End, Fabric, Link, Node, Progress};
use crate::PortState;
use crate::attributes::{NodeInfo, NodeType, PortInfo, Text};
use crate::message::DirectedRoute;
use crate::{Error, Result};

/// A subnet has no more unicast LIDs, so a walk that finds more nodes is being lied to.
pub(super) const MAX_NODES: usize = 0xbfff;

pub(super) struct Probe {
    pub route: DirectedRoute,
    pub question: Question,
}

#[derive(Clone, Copy)]
pub(super) enum Question {
    /// Who is at the far end of this port's cable, or with `None` at the start.
    Node {
        behind: Option<End>,
    },
    Description(Guid),
    Port(End),
}

pub(super) enum Finding {
    Node(NodeInfo),
    Description(Text),
    Port(PortInfo),
}

pub(super) struct Walk {
    /// First in, first out, which keeps routes short.
    queue: VecDeque<Probe>,
    nodes: BTreeMap<Guid, Node>,
    /// Each cable, from both its ends.
    peers: BTreeMap<End, End>,
    failures: Vec<Error>,
}

impl Walk {
    pub fn new() -> Self {
        let first =
            Probe { route: DirectedRoute::local(), question: Question::Node { behind: None } };
        let queue = [first].into();
        Self { queue, nodes: BTreeMap::new(), peers: BTreeMap::new(), failures: Vec::new() }
    }

    pub fn next(&mut self) -> Option<Probe> {
        loop {
            let probe = self.queue.pop_front()?;
            match probe.question {
                Question::Node { behind: Some(end) } if self.peers.contains_key(&end) => {}
                _ => return Some(probe),
            }
        }
    }

    /// An error ends the walk.
    pub fn learn(&mut self, probe: Probe, finding: Result<Finding>) -> Result<()> {
        let Probe { route, question } = probe;
        match (question, finding) {
            (Question::Node { behind }, Ok(Finding::Node(info))) => {
                self.meet(route, behind, info)?
            }
            (Question::Description(guid), Ok(Finding::Description(text))) => {
                self.nodes.entry(guid).and_modify(|node| node.description = Some(text));
            }
            (Question::Port(end), Ok(Finding::Port(info))) => self.inspect(&route, end, info),
            (_, Ok(_)) => unreachable!("each question has its own kind of finding"),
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

    fn meet(&mut self, route: DirectedRoute, behind: Option<End>, info: NodeInfo) -> Result<()> {
        let guid = info.node_guid();
        let entrance = End { node: guid, port: info.local_port() };
        if let Some(exit) = behind {
            match self.peers.get(&entrance) {
                // The cable was being followed from both ends at once.
                Some(&peer) if peer == exit => return Ok(()),
                None if !self.peers.contains_key(&exit) => {}
                _ => {
                    self.failures.push(Error::malformed(format!(
                        "route {route} ends at port {} of {guid}, against what other routes show: \
                         a GUID is used twice, or a cable was moved",
                        entrance.port
                    )));
                    return Ok(());
                }
            }
            self.peers.extend([(exit, entrance), (entrance, exit)]);
        }

        let is_switch = info.node_type() == NodeType::SWITCH;
        let mut ask = |question| self.queue.push_back(Probe { route: route.clone(), question });
        if !is_switch {
            ask(Question::Port(entrance));
        }
        if let Some(node) = self.nodes.get_mut(&guid) {
            // The same fabric gives the same answer, whichever reply came first.
            if !is_switch && info.local_port() < node.info.local_port() {
                (node.info, node.route) = (info, route);
            }
            return Ok(());
        }
        if self.nodes.len() == MAX_NODES {
            return Err(Error::malformed(format!("the fabric has more than {MAX_NODES} nodes")));
        }
        ask(Question::Description(guid));
        if is_switch {
            (0..=info.port_count()).for_each(|port| ask(Question::Port(End { node: guid, port })));
        }
        self.nodes.insert(guid, Node { info, route, description: None, ports: BTreeMap::new() });
        Ok(())
    }

    fn inspect(&mut self, route: &DirectedRoute, end: End, info: PortInfo) {
        let Some(node) = self.nodes.get_mut(&end.node) else { return };
        // An adapter forwards no SMPs but its own.
        let leads_on = if node.is_switch() { end.port != 0 } else { route.ports().is_empty() };
        let is_cabled = info.state() != PortState::DOWN;
        node.ports.insert(end.port, info);
        if leads_on && is_cabled && !self.peers.contains_key(&end) {
            let question = Question::Node { behind: Some(end) };
            match route.then(end.port) {
                Ok(route) => self.queue.push_back(Probe { route, question }),
                Err(error) => {
                    self.failures.push(error.during(format_args!("go beyond {}", end.node)))
                }
            }
        }
    }
}
