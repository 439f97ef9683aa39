//! `rdmactl managers`

use std::fmt;

use rdma_mad::discovery::Node;
use serde::Serialize;

use super::discover;
use crate::Outcome;
use crate::management::Management;
use crate::output::escape;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    management: Management,
}

pub async fn run(Arguments { management }: &Arguments) -> Outcome {
    let found = management.with_client(async |client| {
        let fabric = discover::with_progress(client).await?;
        let managers = client.subnet_managers(&fabric).await;
        Ok((fabric, managers))
    });
    let (fabric, managers) = found.await?;
    let rows = managers.iter().map(|manager| {
        let info = manager.info().ok();
        let description = fabric.node(manager.node()).and_then(Node::description);
        Row {
            lid: manager.lid().map(|lid| lid.get()),
            node_guid: manager.node().to_string(),
            port_guid: manager.port_guid().to_string(),
            description: description.map(|text| text.to_string_lossy()),
            state: info.map(|info| info.state().to_string()),
            priority: info.map(|info| info.priority()),
            activity_count: info.map(|info| info.activity_count()),
        }
    });
    management.format.print(&Table(rows.collect()))?;
    let unanswered = managers.iter().filter_map(|manager| manager.info().err());
    discover::report_failures(fabric.failures().iter().chain(unanswered))?;
    if managers.is_empty() {
        return Err("no subnet manager runs on this fabric; start one, such as opensm".into());
    }
    Ok(())
}

#[derive(Serialize)]
struct Table(Vec<Row>);

#[derive(Serialize)]
struct Row {
    lid: Option<u16>,
    node_guid: String,
    port_guid: String,
    description: Option<String>,
    state: Option<String>,
    priority: Option<u8>,
    activity_count: Option<u32>,
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn known(value: Option<impl ToString>) -> String {
            value.map_or_else(|| "?".to_owned(), |value| escape(&value.to_string()))
        }
        write!(f, "  LID  {:18}  STATE        PRIORITY    ACTIVITY  DESCRIPTION", "PORT GUID")?;
        self.0.iter().try_for_each(|row| {
            write!(
                f,
                "\n{:>5}  {}  {:11}  ",
                known(row.lid),
                row.port_guid,
                known(row.state.as_ref())
            )?;
            write!(f, "{:>8}  {:>10}  ", known(row.priority), known(row.activity_count))?;
            f.write_str(&known(row.description.as_ref()))
        })
    }
}
