//! Finding a port by whichever GUID was typed: its own, or its node's.

use rdma_mad::attributes::NodeRecord;
use rdma_mad::{Client, ErrorKind, Guid, Lid, Result};

use crate::output::print_status;

/// The port that has this GUID, or else every port in the subnet of the node that has it. There is
/// at least one.
pub async fn ports(client: &Client, guid: Guid) -> Result<Vec<NodeRecord>> {
    let no_such_port = match client.node_record(guid).await {
        Err(error) if error.kind() == ErrorKind::NoRecord => error,
        record => return Ok(vec![record?]),
    };
    let of_node = || NodeRecord::query().node_guid(guid);
    match client.get(of_node()).await {
        Err(error) if error.kind() == ErrorKind::NoRecord => return Err(no_such_port),
        Err(error) if error.kind() == ErrorKind::TooManyRecords => {}
        record => return Ok(vec![record?]),
    }
    // Each port is asked for on its own, because ibsim cannot carry a table of two records.
    let mut records: Vec<NodeRecord> = Vec::new();
    for number in 1..=u8::MAX {
        if records.first().is_some_and(|record| number > record.port_count()) {
            break;
        }
        match client.get(of_node().local_port(number)).await {
            Err(error) if error.kind() == ErrorKind::NoRecord => {}
            record => records.push(record?),
        }
    }
    if records.is_empty() { Err(no_such_port) } else { Ok(records) }
}

/// Like [`ports`], but takes a node's lowest port, with a remark if it has others.
pub async fn port(client: &Client, guid: Guid) -> Result<NodeRecord> {
    let mut others = ports(client, guid).await?;
    let lowest = others.remove(0);
    for other in others {
        print_status(format_args!(
            "using port {} of the node {guid}; its port {} has the GUID {}",
            lowest.local_port(),
            other.local_port(),
            other.port_guid()
        ));
    }
    Ok(lowest)
}

/// The LID that was given, or that of the GUID that was given, or else the local port's.
pub async fn lid(client: &Client, lid: Option<Lid>, guid: Option<Guid>) -> Result<Lid> {
    match (lid, guid) {
        (Some(lid), _) => Ok(lid),
        (_, Some(guid)) => Ok(port(client, guid).await?.lid()),
        _ => {
            let local = client.local_port().await?;
            // A port without a LID has no subnet manager, and this error says why.
            local.subnet_manager()?;
            Ok(local.lid().unwrap_or_default())
        }
    }
}
