//! `rdmactl trace`

use std::fmt;

use clap::ArgGroup;
use rdma_mad::{Guid, Lid};
use serde::Serialize;

use super::lookup;
use crate::Outcome;
use crate::management::Management;
use crate::output::escape;
use crate::values::guid;

#[derive(clap::Args)]
#[command(group(ArgGroup::new("to").required(true)))]
pub struct Arguments {
    /// The destination's GUID: its port's, or its node's
    #[arg(long, group = "to", value_parser = guid::parse)]
    guid: Option<Guid>,
    /// The destination's LID
    #[arg(long, group = "to")]
    lid: Option<Lid>,
    /// The source's GUID [default: the local port]
    #[arg(long, value_name = "GUID", group = "from", value_parser = guid::parse)]
    from_guid: Option<Guid>,
    /// The source's LID
    #[arg(long, value_name = "LID", group = "from")]
    from_lid: Option<Lid>,
    #[command(flatten)]
    management: Management,
}

pub async fn run(arguments: &Arguments) -> Outcome {
    let tracing = arguments.management.with_client(async |client| {
        let from = lookup::lid(client, arguments.from_lid, arguments.from_guid).await?;
        let to = lookup::lid(client, arguments.lid, arguments.guid).await?;
        Ok(client.trace_route(from, to).await?)
    });
    let trace = tracing.await?;
    let hops = trace.hops().iter().map(|hop| Hop {
        lid: hop.lid().get(),
        node_guid: hop.info().node_guid().to_string(),
        port_guid: hop.info().port_guid().to_string(),
        node_type: hop.info().node_type().to_string(),
        description: hop.description().to_string_lossy(),
        in_port: hop.ingress(),
        out_port: hop.egress(),
    });
    let failure = trace.failure().map(ToString::to_string);
    arguments.management.format.print(&Report { hops: hops.collect(), failure })?;
    trace.failure().map_or(Ok(()), |failure| Err(failure.to_string().into()))
}

#[derive(Serialize)]
struct Report {
    hops: Vec<Hop>,
    failure: Option<String>,
}

#[derive(Serialize)]
struct Hop {
    lid: u16,
    node_guid: String,
    port_guid: String,
    node_type: String,
    description: String,
    in_port: Option<u8>,
    out_port: Option<u8>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "  LID  {:18}  TYPE     IN  OUT  DESCRIPTION", "PORT GUID")?;
        self.hops.iter().try_for_each(|hop| {
            let [ingress, egress] = [hop.in_port, hop.out_port]
                .map(|port| port.map_or_else(|| "-".to_owned(), |port| port.to_string()));
            write!(f, "\n{:5}  {}  {:6}  ", hop.lid, hop.port_guid, hop.node_type)?;
            write!(f, "{ingress:>3}  {egress:>3}  {}", escape(&hop.description))
        })
    }
}
