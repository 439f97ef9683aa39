//! A fabric as text, JSON and a graph.

use std::fmt::{self, Display};

use rdma_mad::Guid;
use rdma_mad::attributes::{NodeType, Text};
use rdma_mad::discovery::{End, Fabric, Link, Node};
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
    #[serde(skip)]
    name: String,
}

#[derive(Serialize)]
struct LinkReport {
    from: EndReport,
    to: EndReport,
    width: Option<String>,
    speed: Option<String>,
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
        let node = |node: &Node| NodeReport {
            lid: node.lid().map(|lid| lid.get()),
            node_guid: node.info().node_guid(),
            port_guid: node.info().port_guid(),
            node_type: node.info().node_type(),
            description: node.description().as_ref().map(Text::to_string_lossy),
            port_count: node.info().port_count(),
            route: node.route().to_string(),
            name: name(node),
        };
        let end = |end: End| EndReport {
            node_guid: end.node(),
            port: end.port(),
            name: fabric.node(end.node()).map(name).unwrap_or_default(),
        };
        let link = |link: &Link| {
            let port = link.ends().iter().find_map(|end| fabric.node(end.node())?.port(end.port()));
            let [from, to] = link.ends().map(end);
            let width = port.map(|port| port.link_width_active().to_string());
            LinkReport { from, to, width, speed: port.map(|port| port.link_speed().to_string()) }
        };
        Self {
            nodes: fabric.nodes().iter().map(node).collect(),
            links: fabric.links().iter().map(link).collect(),
            failures: fabric.failures().iter().map(ToString::to_string).collect(),
        }
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "  LID  {:18}  TYPE    PORTS  DESCRIPTION", "NODE GUID")?;
        for NodeReport { lid, node_guid, node_type, port_count, name, .. } in &self.nodes {
            let lid = lid.map_or_else(|| "?".to_owned(), |lid| lid.to_string());
            writeln!(f, "{lid:>5}  {node_guid}  {node_type:6}  {port_count:5}  {name}")?;
        }
        writeln!(f, "\n{:22}  {:22}  LINK     DESCRIPTIONS", "NODE GUID/PORT", "NODE GUID/PORT")?;
        for LinkReport { from, to, width, speed } in &self.links {
            let [width, speed] = [width, speed].map(|text| text.as_deref().unwrap_or("?"));
            write!(f, "{}/{:<3}  {}/{:<3}  ", from.node_guid, from.port, to.node_guid, to.port)?;
            writeln!(f, "{width:>3} {speed:3}  {} -- {}", from.name, to.name)?;
        }
        write!(f, "\n{} nodes, {} links", self.nodes.len(), self.links.len())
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
