//! `rdmactl sa path`

use clap::ArgGroup;
use rdma_mad::attributes::PathRecord;
use rdma_mad::{Client, ErrorKind, Gid, Guid, Lid};

use crate::Outcome;
use crate::commands::lookup;
use crate::management::Management;
use crate::values::guid;

#[derive(clap::Args)]
#[command(group(ArgGroup::new("to").required(true)))]
pub struct Arguments {
    /// The far port's GUID, or its node's
    #[arg(long, group = "to", value_parser = guid::parse)]
    guid: Option<Guid>,
    /// The far port's LID
    #[arg(long, group = "to")]
    lid: Option<Lid>,
    /// The far port's GID
    #[arg(long, group = "to")]
    gid: Option<Gid>,
    /// The near port's GUID, or its node's [default: the local port]
    #[arg(long, value_name = "GUID", group = "from", value_parser = guid::parse)]
    from_guid: Option<Guid>,
    /// The near port's LID
    #[arg(long, value_name = "LID", group = "from")]
    from_lid: Option<Lid>,
    /// The near port's GID
    #[arg(long, value_name = "GID", group = "from")]
    from_gid: Option<Gid>,
    #[command(flatten)]
    management: Management,
}

pub async fn run(arguments: &Arguments) -> Outcome {
    let management = &arguments.management;
    let path = management.with_client(async |client| Ok(find(client, arguments).await?)).await?;
    management.format.print(&path)
}

async fn find(client: &Client, ends: &Arguments) -> rdma_mad::Result<PathRecord> {
    let local = client.local_port().await?;
    let gid_of = async |gid: Option<Gid>, guid: Option<Guid>| {
        let port_guid = match (gid, guid) {
            (Some(gid), _) => return Ok(gid),
            (_, None) => local.guid(),
            (_, Some(guid)) => match lookup::port(client, guid).await {
                // A virtual function's GUID has paths, but no NodeRecord.
                Err(error) if error.kind() == ErrorKind::NoRecord => guid,
                record => record?.port_guid(),
            },
        };
        let mut octets = local.gid().octets();
        octets[8..].copy_from_slice(&port_guid.get().to_be_bytes());
        Ok::<_, rdma_mad::Error>(Gid::new(octets))
    };
    let query = PathRecord::query().path_count(1);
    let query = match ends.from_lid {
        Some(lid) => query.source_lid(lid),
        None => query.source_gid(gid_of(ends.from_gid, ends.from_guid).await?),
    };
    let query = match ends.lid {
        Some(lid) => query.destination_lid(lid),
        None => query.destination_gid(gid_of(ends.gid, ends.guid).await?),
    };
    client.get(query).await
}
