//! `rdmactl counters`

use std::fmt;

use futures::future::try_join_all;
use rdma_mad::attributes::{ExtendedPortCounters, NodeType, PortCounters};
use rdma_mad::{Client, ErrorKind, Guid, Lid, Result};
use serde::Serialize;

use crate::Outcome;
use crate::management::Management;

#[derive(clap::Args)]
pub struct Arguments {
    /// The port's GUID [default: the local port]
    #[arg(long, conflicts_with = "lid")]
    guid: Option<Guid>,
    /// The port's LID
    #[arg(long)]
    lid: Option<Lid>,
    /// Which of that node's ports [default: an adapter's addressed port, or all of a switch's]
    #[arg(long, value_name = "NUMBER")]
    node_port: Option<u8>,
    #[command(flatten)]
    management: Management,
}

pub async fn run(arguments: &Arguments) -> Outcome {
    let management = &arguments.management;
    let report = management.with_client(async |client| Ok(read(client, arguments).await?)).await?;
    management.format.print(&report)
}

async fn read(client: &Client, arguments: &Arguments) -> Result<Report> {
    let lid = match (arguments.lid, arguments.guid) {
        (Some(lid), _) => lid,
        (_, Some(guid)) => client.node_record(guid).await?.lid(),
        _ => {
            let local = client.local_port().await?;
            local.subnet_manager()?;
            local.lid().unwrap_or_default()
        }
    };
    let ports = match arguments.node_port {
        Some(port) => port..=port,
        None => match client.node_info(lid).await? {
            node if node.node_type() == NodeType::SWITCH => 1..=node.port_count(),
            node => node.local_port()..=node.local_port(),
        },
    };
    let read_port = async |port| {
        let counters = client.port_counters(lid, port).await?;
        let extended = match client.extended_port_counters(lid, port).await {
            Err(error) if error.kind() == ErrorKind::Unsupported => None,
            outcome => Some(outcome?),
        };
        Ok(PortReport { lid: lid.get(), port, counters, extended })
    };
    try_join_all(ports.map(read_port)).await.map(Report)
}

#[derive(Serialize)]
struct Report(Vec<PortReport>);

#[derive(Serialize)]
struct PortReport {
    lid: u16,
    port: u8,
    counters: PortCounters,
    extended: Option<ExtendedPortCounters>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, PortReport { lid, port, counters, extended }) in self.0.iter().enumerate() {
            let gap = if index == 0 { "" } else { "\n\n" };
            write!(f, "{gap}# LID {lid} port {port}\n{counters}")?;
            if let Some(extended) = extended {
                write!(f, "\n\n# LID {lid} port {port}, 64-bit counters\n{extended}")?;
            }
        }
        Ok(())
    }
}
