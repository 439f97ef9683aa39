//! `rdmactl sa node` and `rdmactl sa nodes`

use std::fmt;

use clap::ArgGroup;
use rdma_mad::attributes::{NodeRecord, NodeType, Query};
use rdma_mad::{Client, Guid, Lid};
use serde::Serialize;

use crate::Outcome;
use crate::commands::lookup;
use crate::management::Management;
use crate::values::guid;

#[derive(clap::Args)]
#[command(group(ArgGroup::new("which").required(true)))]
pub struct One {
    /// The port's GUID, or its node's
    #[arg(long, group = "which", value_parser = guid::parse)]
    guid: Option<Guid>,
    /// The port's LID, in decimal or as 0x and hex
    #[arg(long, group = "which")]
    lid: Option<Lid>,
    #[command(flatten)]
    management: Management,
}

pub async fn one(One { guid, lid, management }: &One) -> Outcome {
    let find = async |client: &Client| match *guid {
        Some(guid) => Ok(lookup::port(client, guid).await?),
        None => Ok(client.get(NodeRecord::query().lid(lid.unwrap_or_default())).await?),
    };
    let record = management.with_client(find).await?;
    management.format.print(&record)
}

#[derive(clap::Args)]
pub struct All {
    /// Only nodes of this type
    #[arg(long = "type", value_name = "TYPE", ignore_case = true)]
    kind: Option<Kind>,
    /// Only nodes with exactly this description
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
    #[command(flatten)]
    management: Management,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    Ca = 1,
    Switch = 2,
    Router = 3,
}

pub async fn all(All { kind, description, management }: &All) -> Outcome {
    let query = description.iter().fold(NodeRecord::query(), Query::description);
    let query =
        kind.iter().fold(query, |query, &kind| query.node_type(NodeType::from_code(kind as u8)));
    let mut records =
        management.with_client(async |client| Ok(client.get_table(query).await?)).await?;
    records.sort_by_key(NodeRecord::lid);
    management.format.print(&Table(records))
}

#[derive(Serialize)]
struct Table(Vec<NodeRecord>);

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "  LID  {:18}  {:18}  TYPE    DESCRIPTION", "NODE GUID", "PORT GUID")?;
        self.0.iter().try_for_each(|node| {
            write!(f, "\n{:5}  {}  {}  ", node.lid(), node.node_guid(), node.port_guid())?;
            write!(f, "{:6}  {}", node.node_type(), node.description())
        })
    }
}
