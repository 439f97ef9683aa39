//! What differs between a fabric and the JSON of an earlier discovery.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::report::Report;
use crate::output::escape;

/// This is several times the JSON of the largest possible subnet.
const MAX_FILE_LEN: u64 = 1 << 30;

/// The parts of `discover --json` that are compared. The first release wrote no `ports`.
#[derive(Deserialize)]
pub struct Snapshot {
    nodes: Vec<Node>,
    links: Vec<Link>,
}

#[derive(Deserialize)]
struct Node {
    node_guid: String,
    lid: Option<u16>,
    description: Option<String>,
    #[serde(default)]
    ports: Vec<Port>,
}

#[derive(Deserialize)]
struct Port {
    port: u8,
    lid: Option<u16>,
    state: String,
}

#[derive(Deserialize)]
struct Link {
    from: End,
    to: End,
    width: Option<String>,
    speed: Option<String>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
struct End {
    node_guid: String,
    port: u8,
}

impl Snapshot {
    pub fn read(path: &Path) -> Result<Self, String> {
        let mut text = String::new();
        let source = if path.as_os_str() == "-" { Path::new("/dev/stdin") } else { path };
        (File::open(source).and_then(|file| file.take(MAX_FILE_LEN).read_to_string(&mut text)))
            .map_err(|error| format!("cannot read {path:?}: {error}"))?;
        if text.len() as u64 == MAX_FILE_LEN {
            return Err(format!("cannot read {path:?}: it is past the limit of 1 GiB"));
        }
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
            format!("{path:?} is not what `discover --json` prints: {}", escape(&error.to_string()))
        })
    }

    pub fn of(report: &Report) -> serde_json::Result<Self> {
        serde_json::from_slice(&serde_json::to_vec(report)?)
    }

    fn nodes(&self) -> BTreeMap<&str, &Node> {
        self.nodes.iter().map(|node| (&*node.node_guid, node)).collect()
    }

    /// Each link's width and speed, if they were read.
    fn links(&self) -> BTreeMap<[&End; 2], Option<String>> {
        let rate = |link: &Link| Some(format!("{} {}", link.width.as_ref()?, link.speed.as_ref()?));
        self.links.iter().map(|link| ([&link.from, &link.to], rate(link))).collect()
    }
}

#[derive(Serialize)]
pub struct Differences(Vec<Difference>);

#[derive(Serialize)]
struct Difference {
    change: &'static str,
    /// The node, the port, or both ends of the link.
    at: Vec<Place>,
    before: Option<String>,
    after: Option<String>,
}

#[derive(Serialize)]
struct Place {
    node_guid: String,
    description: Option<String>,
    port: Option<u8>,
}

impl Differences {
    pub fn between(earlier: &Snapshot, later: &Snapshot) -> Self {
        let (old_nodes, new_nodes) = (earlier.nodes(), later.nodes());
        let (old_links, new_links) = (earlier.links(), later.links());
        let place = |guid: &str, port| Place {
            node_guid: guid.to_owned(),
            description: new_nodes
                .get(guid)
                .or(old_nodes.get(guid))
                .and_then(|node| node.description.clone()),
            port,
        };
        let ends = |ends: &[&End; 2]| ends.map(|end| place(&end.node_guid, Some(end.port))).into();
        let mut found = Self(Vec::new());
        for (guid, old) in &old_nodes {
            let Some(new) = new_nodes.get(guid) else {
                found.add("node-missing", vec![place(guid, None)], None, None);
                continue;
            };
            let at = |port| vec![place(guid, port)];
            found.compare(
                "description",
                || at(None),
                old.description.as_ref(),
                new.description.as_ref(),
            );
            found.compare("lid", || at(None), old.lid, new.lid);
            for old_port in &old.ports {
                let Some(new_port) = new.ports.iter().find(|new| new.port == old_port.port) else {
                    continue;
                };
                let at = || at(Some(old_port.port));
                found.compare("state", at, Some(&old_port.state), Some(&new_port.state));
                // The node's own LID was compared above, and a switch's ports all have that one.
                found.compare(
                    "lid",
                    at,
                    old_port.lid.filter(|&lid| Some(lid) != old.lid),
                    new_port.lid,
                );
            }
        }
        for guid in new_nodes.keys().filter(|guid| !old_nodes.contains_key(*guid)) {
            found.add("node-added", vec![place(guid, None)], None, None);
        }
        for (link, old) in &old_links {
            match new_links.get(link) {
                Some(new) => found.compare("rate", || ends(link), old.as_ref(), new.as_ref()),
                None => found.add("link-missing", ends(link), old.clone(), None),
            }
        }
        for (link, new) in new_links.iter().filter(|(link, _)| !old_links.contains_key(*link)) {
            found.add("link-added", ends(link), None, new.clone());
        }
        found
    }

    fn add(
        &mut self,
        change: &'static str,
        at: Vec<Place>,
        before: Option<String>,
        after: Option<String>,
    ) {
        self.0.push(Difference { change, at, before, after });
    }

    /// Adds a difference if a value changed. One that could not be read is not known to have.
    fn compare<T: PartialEq + ToString>(
        &mut self,
        change: &'static str,
        at: impl Fn() -> Vec<Place>,
        before: Option<T>,
        after: Option<T>,
    ) {
        if let Some((before, after)) = before.zip(after).filter(|(before, after)| before != after) {
            self.add(change, at(), Some(before.to_string()), Some(after.to_string()));
        }
    }
}

impl fmt::Display for Differences {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Difference { change, at, before, after } in &self.0 {
            let places = at.iter().map(|Place { node_guid, description, port }| {
                let port = port.map(|port| format!(" port {port}")).unwrap_or_default();
                format!("{} ({node_guid}){port}", description.as_deref().unwrap_or("?"))
            });
            let mut line = format!("{change:12}  {}", places.collect::<Vec<_>>().join(" -- "));
            line.extend(before.iter().map(|before| format!(", was {before}")));
            line.extend(after.iter().map(|after| format!(", is {after}")));
            writeln!(f, "{}", escape(&line))?;
        }
        write!(f, "differences: {}", self.0.len())
    }
}
