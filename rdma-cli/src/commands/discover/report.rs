//! A fabric as text, JSON and a graph.

use std::fmt::{self, Display};

use rdma_mad::attributes::{LinkSpeed, NodeType, Text};
use rdma_mad::discovery::{End, Fabric, Link, Node, Port};
use rdma_mad::{Guid, PortState};
use serde::{Serialize, Serializer};

#[derive(Serialize)]
pub struct Report {
    nodes: Vec<NodeReport>,
    links: Vec<LinkReport>,
    failures: Vec<String>,
}

#[derive(Serialize)]
struct NodeReport {
    lid: Option<u16>,
    #[serde(serialize_with = "as_text")]
    node_guid: Guid,
    #[serde(serialize_with = "as_text")]
    port_guid: Guid,
    #[serde(serialize_with = "as_text")]
    node_type: NodeType,
    description: Option<String>,
    port_count: u8,
    route: String,
    ports: Vec<PortReport>,
    #[serde(skip)]
    name: String,
}

#[derive(Serialize)]
struct PortReport {
    port: u8,
    lid: Option<u16>,
    port_guid: Option<String>,
    #[serde(serialize_with = "as_text")]
    state: PortState,
    physical_state: String,
}

#[derive(Serialize)]
struct LinkReport {
    from: EndReport,
    to: EndReport,
    width: Option<String>,
    speed: Option<String>,
    /// What both ends support, if the link runs below that.
    better_width: Option<String>,
    better_speed: Option<String>,
    /// The link's state, if it is up but does not carry data.
    #[serde(skip)]
    inactive_state: Option<PortState>,
}

#[derive(Serialize)]
struct EndReport {
    #[serde(serialize_with = "as_text")]
    node_guid: Guid,
    port: u8,
    #[serde(skip)]
    name: String,
}

fn as_text<S: Serializer>(value: &impl Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

/// The node's description, escaped for a terminal.
fn name(node: &Node) -> String {
    node.description().as_ref().map_or_else(|| "?".to_owned(), Text::to_string)
}

impl Report {
    pub fn new(fabric: &Fabric) -> Self {
        let port = |port: &Port| PortReport {
            port: port.number(),
            lid: port.lid().map(|lid| lid.get()),
            port_guid: port.guid().map(|guid| guid.to_string()),
            state: port.info().state(),
            physical_state: port.info().physical_state().to_string(),
        };
        let node = |node: &Node| NodeReport {
            lid: node.lid().map(|lid| lid.get()),
            node_guid: node.info().node_guid(),
            port_guid: node.info().port_guid(),
            node_type: node.info().node_type(),
            description: node.description().as_ref().map(Text::to_string_lossy),
            port_count: node.info().port_count(),
            route: node.route().to_string(),
            ports: node.ports().filter(|port| port.number() != 0).map(port).collect(),
            name: name(node),
        };
        let end = |end: End| EndReport {
            node_guid: end.node(),
            port: end.port(),
            name: fabric.node(end.node()).map(name).unwrap_or_default(),
        };
        let link = |link: &Link| {
            let ports = || link.ends().into_iter().filter_map(|end| fabric.port(end));
            // Both ends have the same speed, but only one may be able to tell FDR10 from QDR.
            let port = ports().min_by_key(|port| port.speed() != LinkSpeed::FDR10);
            let [from, to] = link.ends().map(end);
            LinkReport {
                from,
                to,
                width: port.map(|port| port.info().link_width_active().to_string()),
                speed: port.map(|port| port.speed().to_string()),
                better_width: port.and_then(Port::better_width).map(|width| width.to_string()),
                better_speed: port.and_then(Port::better_speed).map(|speed| speed.to_string()),
                inactive_state: ports()
                    .map(|port| port.info().state())
                    .find(|&state| state != PortState::ACTIVE),
            }
        };
        Self {
            nodes: fabric.nodes().iter().map(node).collect(),
            links: fabric.links().iter().map(link).collect(),
            failures: fabric.failures().iter().map(ToString::to_string).collect(),
        }
    }
}

impl NodeReport {
    /// Lists a switch's ports that are down, or each port of an adapter that has several.
    fn write_ports(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.node_type == NodeType::SWITCH {
            let down: Vec<_> =
                self.ports.iter().filter(|port| port.state == PortState::DOWN).collect();
            let ranges =
                down.chunk_by(|left, right| right.port - left.port == 1).map(|run| match run {
                    [first, .., last] => format!("{}-{}", first.port, last.port),
                    _ => run[0].port.to_string(),
                });
            if !down.is_empty() {
                writeln!(f, "       down: {}", ranges.collect::<Vec<_>>().join(", "))?;
            }
        } else if self.port_count > 1 {
            for PortReport { port, lid, port_guid, state, .. } in &self.ports {
                write!(f, "       port {port}: {state}")?;
                lid.map_or(Ok(()), |lid| write!(f, ", LID {lid}"))?;
                port_guid.iter().try_for_each(|guid| write!(f, ", GUID {guid}"))?;
                writeln!(f)?;
            }
        }
        Ok(())
    }
}

impl LinkReport {
    fn better(&self) -> Option<String> {
        let parts = [&self.better_width, &self.better_speed].into_iter().flatten().cloned();
        parts.reduce(|width, speed| format!("{width} {speed}"))
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "  LID  {:18}  TYPE    PORTS  DESCRIPTION", "NODE GUID")?;
        for node @ NodeReport { lid, node_guid, node_type, port_count, name, .. } in &self.nodes {
            let lid = lid.map_or_else(|| "?".to_owned(), |lid| lid.to_string());
            writeln!(f, "{lid:>5}  {node_guid}  {node_type:6}  {port_count:5}  {name}")?;
            node.write_ports(f)?;
        }
        writeln!(f, "\n{:22}  {:22}  LINK       DESCRIPTIONS", "NODE GUID/PORT", "NODE GUID/PORT")?;
        for link @ LinkReport { from, to, width, speed, .. } in &self.links {
            let [width, speed] = [width, speed].map(|text| text.as_deref().unwrap_or("?"));
            write!(f, "{}/{:<3}  {}/{:<3}  ", from.node_guid, from.port, to.node_guid, to.port)?;
            write!(f, "{width:>3} {speed:5}  {} -- {}", from.name, to.name)?;
            link.better().map_or(Ok(()), |better| write!(f, "  [could be {better}]"))?;
            link.inactive_state.map_or(Ok(()), |state| write!(f, "  [{state}]"))?;
            writeln!(f)?;
        }
        write!(f, "\n{} nodes, {} links", self.nodes.len(), self.links.len())?;
        match self.links.iter().filter_map(LinkReport::better).count() {
            0 => Ok(()),
            count => write!(f, ", {count} below what both ends support"),
        }
    }
}

/// Displays a report in Graphviz's DOT language.
pub struct Graph<'a>(pub &'a Report);

impl Display for Graph<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "graph fabric {{")?;
        for NodeReport { node_guid, node_type, name, .. } in &self.0.nodes {
            let shape = if *node_type == NodeType::SWITCH { "box" } else { "ellipse" };
            let label = label(name);
            writeln!(f, r#"  "{node_guid}" [shape={shape}, label="{label}\n{node_guid}"];"#)?;
        }
        for LinkReport { from, to, .. } in &self.0.links {
            write!(f, r#"  "{}" -- "{}" "#, from.node_guid, to.node_guid)?;
            writeln!(f, "[taillabel={}, headlabel={}];", from.port, to.port)?;
        }
        write!(f, "}}")
    }
}

/// Escapes text for a Graphviz label, in which backslashes and HTML entities are both special.
fn label(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', "\\\"").replace('&', "&amp;")
}

#[test]
fn a_label_cannot_end_its_string() {
    assert_eq!(label(r#"a\"]; b [label="&lt;\N"#), r#"a\\\"]; b [label=\"&amp;lt;\\N"#);
}
