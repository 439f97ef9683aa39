//! Reading the counters of many ports at once.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Instant;

use futures::stream::{self, StreamExt};
use rdma_mad::attributes::{ExtendedPortCounters, PortCounters};
use rdma_mad::discovery::{Fabric, Node};
use rdma_mad::{Class, Client, Error, ErrorKind, Guid, Lid};
use serde::Serialize;

use crate::output::escape;

/// How many nodes are read at once. Each is asked one thing at a time, since a switch's agent is
/// slow and has a short queue.
const NODES_AT_ONCE: usize = 32;
/// The port number that asks for the sums over a node's ports.
const ALL_PORTS: u8 = 0xff;
/// The capability bit of an agent that keeps those sums (16.1.3.1).
const ALL_PORT_SELECT: u16 = 1 << 8;

/// A port whose counters are wanted.
#[derive(Serialize)]
pub struct Target {
    pub lid: u16,
    pub port: u8,
    /// This is known only if the fabric was discovered.
    #[serde(flatten)]
    pub cable: Option<Cable>,
}

#[derive(Serialize)]
pub struct Cable {
    #[serde(flatten)]
    node: Name,
    peer: Option<Peer>,
}

#[derive(Serialize)]
struct Peer {
    #[serde(flatten)]
    node: Name,
    port: u8,
}

#[derive(Serialize)]
struct Name {
    node_guid: String,
    description: Option<String>,
}

impl Target {
    /// Every port that has a LID to be reached by. A switch's ports count even when they are down,
    /// because their counters tell why.
    pub fn all(fabric: &Fabric) -> Vec<Self> {
        let name = |guid: Guid| Name {
            node_guid: guid.to_string(),
            description: fabric
                .node(guid)
                .and_then(Node::description)
                .map(|text| text.to_string_lossy()),
        };
        let mut targets = Vec::new();
        for node in fabric.nodes() {
            for port in node.ports().filter(|port| port.number() != 0) {
                let Some(lid) = port.lid() else { continue };
                let peer = port.peer().map(|end| Peer { node: name(end.node()), port: end.port() });
                let cable = Some(Cable { node: name(node.info().node_guid()), peer });
                targets.push(Self { lid: lid.get(), port: port.number(), cable });
            }
        }
        targets
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { lid, port, cable } = self;
        let Some(Cable { node, peer }) = cable else { return write!(f, "LID {lid} port {port}") };
        write!(f, "{node} LID {lid} port {port} -- ")?;
        match peer {
            Some(Peer { node, port }) => write!(f, "{node} port {port}"),
            None => f.write_str("no link"),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", escape(self.description.as_deref().unwrap_or("?")), self.node_guid)
    }
}

#[derive(Serialize)]
pub struct Reading<'a> {
    #[serde(flatten)]
    pub target: &'a Target,
    pub counters: PortCounters,
    pub extended: Option<ExtendedPortCounters>,
    #[serde(skip)]
    pub time: Instant,
}

/// A counter's name, its value, and the value at which it stops.
pub type Counter = (&'static str, u64, u64);

/// The counters of errors. `transmit_wait` is not among them: it shows congestion, and rises on
/// healthy links too.
pub fn error_counters(counters: &PortCounters) -> [Counter; 13] {
    macro_rules! with_widths {
        ($($name:ident: $bits:literal,)*) => {
            [$((stringify!($name), u64::from(counters.$name()), (1 << $bits) - 1)),*]
        };
    }
    with_widths! {
        symbol_errors: 16,
        link_error_recoveries: 8,
        link_downs: 8,
        receive_errors: 16,
        receive_remote_physical_errors: 16,
        receive_switch_relay_errors: 16,
        transmit_discards: 16,
        transmit_constraint_errors: 8,
        receive_constraint_errors: 8,
        local_link_integrity_errors: 4,
        excessive_buffer_overruns: 4,
        qp1_dropped: 16,
        vl15_dropped: 16,
    }
}

/// One reading of every target.
#[derive(Default)]
pub struct Sweep<'a> {
    /// The readings by LID and port.
    pub readings: BTreeMap<(u16, u8), Reading<'a>>,
    /// How many ports answered, including those that were left out for having no errors.
    pub answered: usize,
    pub failures: Vec<Error>,
}

impl<'a> Sweep<'a> {
    pub async fn read(client: &Client, targets: &'a [Target], errors_only: bool) -> Self {
        let read_node = async |ports: &'a [Target]| {
            if errors_only && ports.len() > 2 {
                match is_free_of_errors(client, Lid::new(ports[0].lid)).await {
                    Ok(true) => return ports.iter().map(|_| Ok(None)).collect(),
                    Err(error) if is_silence(&error) => return vec![Err(error)],
                    _ => {}
                }
            }
            let mut outcomes = Vec::new();
            for target in ports {
                let outcome = read_port(client, target, errors_only).await;
                let is_silent = outcome.as_ref().is_err_and(is_silence);
                outcomes.push(outcome);
                if is_silent {
                    break;
                }
            }
            outcomes
        };
        let nodes = stream::iter(targets.chunk_by(|left, right| left.lid == right.lid));
        let outcomes: Vec<_> = nodes.map(read_node).buffer_unordered(NODES_AT_ONCE).collect().await;
        let mut sweep = Self::default();
        for outcome in outcomes.into_iter().flatten() {
            match outcome {
                Ok(reading) => {
                    sweep.answered += 1;
                    let keyed = reading.map(|found| ((found.target.lid, found.target.port), found));
                    sweep.readings.extend(keyed);
                }
                Err(error) => sweep.failures.push(error),
            }
        }
        sweep
    }

    /// Takes the readings of a later sweep. A port that it missed keeps its last reading.
    pub fn update(&mut self, later: Self) {
        self.readings.extend(later.readings);
    }
}

/// Whether a node gave no answer. It would cost the same timeouts again for each of its ports.
fn is_silence(error: &Error) -> bool {
    error.status().is_none()
}

fn has_errors(counters: &PortCounters) -> bool {
    error_counters(counters).iter().any(|&(_, value, _)| value > 0)
}

/// Whether a switch's sums over all its ports show no errors, which saves a request for each port.
/// The answer is `false` for a switch that keeps no sums.
async fn is_free_of_errors(client: &Client, switch: Lid) -> rdma_mad::Result<bool> {
    let class = client.class_port_info(switch, Class::PERFORMANCE).await?;
    Ok(class.capability_mask() & ALL_PORT_SELECT != 0
        && !has_errors(&client.port_counters(switch, ALL_PORTS).await?))
}

async fn read_port<'a>(
    client: &Client,
    target: &'a Target,
    errors_only: bool,
) -> rdma_mad::Result<Option<Reading<'a>>> {
    let (lid, port) = (Lid::new(target.lid), target.port);
    let counters = client.port_counters(lid, port).await?;
    if errors_only && !has_errors(&counters) {
        return Ok(None);
    }
    let extended = match client.extended_port_counters(lid, port).await {
        Err(error) if error.kind() == ErrorKind::Unsupported => None,
        outcome => Some(outcome?),
    };
    Ok(Some(Reading { target, counters, extended, time: Instant::now() }))
}
