//! Asks the subnet administrator about every node of a fabric at once, a task for each.
//!
//! ```text
//! examples/with-ibsim --hosts 648 cargo run --example node_records
//! ```

use std::error::Error;
use std::io::{self, Write};
use std::time::Instant;

use rdma_mad::{Client, ClientOptions};
use tokio::task::JoinSet;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    // Returning drops the client, and so gives the simulator its slot back. Being killed does not.
    tokio::select! {
        biased;
        _ = tokio::signal::ctrl_c() => Err("interrupted".into()),
        outcome = list_nodes() => outcome,
    }
}

async fn list_nodes() -> Result<(), Box<dyn Error>> {
    let client = match std::env::var("IBSIM_SOCKNAME") {
        Ok(name) => Client::open_with(&ClientOptions::new().simulator(name)).await?,
        Err(_) => Client::open().await?,
    };
    let fabric = client.discover().await?;

    // The client keeps 32 of these on the wire, and the rest wait their turn.
    let start = Instant::now();
    let mut queries = JoinSet::new();
    for node in fabric.nodes() {
        let (client, guid) = (client.clone(), node.info().port_guid());
        queries.spawn(async move { client.node_record(guid).await });
    }
    let mut records = queries.join_all().await.into_iter().collect::<Result<Vec<_>, _>>()?;
    let elapsed = start.elapsed();
    client.close().await;

    records.sort_by_key(|record| record.lid());
    let mut output = io::stdout().lock();
    for record in &records {
        let (lid, guid, kind) = (record.lid(), record.port_guid(), record.node_type());
        writeln!(output, "{lid:5}  {guid}  {kind:6}  {}", record.description())?;
    }
    Ok(writeln!(output, "{} records in {elapsed:.1?}", records.len())?)
}
