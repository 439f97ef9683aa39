//! `rdmactl counters`

mod changes;
mod read;
mod report;

use std::time::Duration;

use rdma_mad::attributes::NodeType;
use rdma_mad::{Client, Guid, Lid};
use tokio::time::MissedTickBehavior;

use self::changes::Changes;
use self::read::{Sweep, Target};
use self::report::Report;
use super::{discover, lookup};
use crate::Outcome;
use crate::management::{Interrupted, Management};
use crate::values::{guid, time};

#[derive(clap::Args)]
pub struct Arguments {
    /// The port's GUID, or its node's [default: the local port]
    #[arg(long, conflicts_with = "lid", value_parser = guid::parse)]
    guid: Option<Guid>,
    /// The port's LID
    #[arg(long)]
    lid: Option<Lid>,
    /// Which of that node's ports [default: an adapter's addressed port, or all of a switch's]
    #[arg(long, value_name = "NUMBER")]
    node_port: Option<u8>,
    /// Every port of the fabric, with the names of both ends of its cable
    #[arg(short, long, conflicts_with_all = ["guid", "lid", "node_port"])]
    all: bool,
    /// Only the ports that have counted errors, or with --interval new errors
    #[arg(short, long)]
    errors: bool,
    /// Read again this often until Ctrl-C, and show what changed; a bare number is seconds
    #[arg(short, long, value_name = "TIME", value_parser = time::period)]
    interval: Option<Duration>,
    /// Stop after this many intervals
    #[arg(short, long, value_name = "N", requires = "interval")]
    count: Option<u64>,
    #[command(flatten)]
    management: Management,
}

pub async fn run(arguments: &Arguments) -> Outcome {
    match arguments.management.with_client(async |client| show(client, arguments).await).await {
        Err(error) if error.is::<Interrupted>() && arguments.interval.is_some() => Ok(()),
        outcome => outcome,
    }
}

async fn show(client: &Client, arguments: &Arguments) -> Outcome {
    let &Arguments { errors: errors_only, ref management, .. } = arguments;
    let (targets, mut failures) = if arguments.all {
        let fabric = discover::with_progress(client).await?;
        // Counters are read by LID, so this says why if no subnet manager has assigned any.
        client.local_port().await?.subnet_manager()?;
        (Target::all(&fabric), fabric.failures().to_vec())
    } else {
        (chosen_targets(client, arguments).await?, Vec::new())
    };
    let first = Sweep::read(client, &targets, errors_only && arguments.interval.is_none()).await;
    if let (false, Some(failure)) = (arguments.all, first.failures.first()) {
        return Err(failure.clone().into());
    }
    failures.extend_from_slice(&first.failures);
    let Some(interval) = arguments.interval else {
        management.format.print(&Report::new(&first, errors_only))?;
        return discover::report_failures(&failures);
    };

    // A port that does not answer must not end the watch, so failures only set the exit status.
    let mut outcome = discover::report_failures(&failures);
    let (mut earlier, mut ticks) = (first, tokio::time::interval(interval));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let start = ticks.tick().await;
    for _ in 0..arguments.count.unwrap_or(u64::MAX) {
        ticks.tick().await;
        let later = Sweep::read(client, &targets, false).await;
        let changes = Changes::between(&earlier, &later, errors_only, start.elapsed());
        management.format.print(&changes)?;
        outcome = outcome.and(discover::report_failures(&later.failures));
        earlier.update(later);
    }
    outcome
}

async fn chosen_targets(client: &Client, arguments: &Arguments) -> rdma_mad::Result<Vec<Target>> {
    let lids = match arguments.guid {
        Some(guid) => {
            let mut ports = lookup::ports(client, guid).await?;
            if let Some(number) = arguments.node_port {
                // One LID is enough, and the chosen port's own is sure to reach its counters.
                ports.sort_by_key(|port| port.local_port() != number);
                ports.truncate(1);
            }
            ports.iter().map(|port| port.lid()).collect()
        }
        None => vec![lookup::lid(client, arguments.lid, None).await?],
    };
    let mut targets = Vec::new();
    for lid in lids {
        let ports = match arguments.node_port {
            Some(port) => port..=port,
            None => match client.node_info(lid).await? {
                node if node.node_type() == NodeType::SWITCH => 1..=node.port_count(),
                node => node.local_port()..=node.local_port(),
            },
        };
        targets.extend(ports.map(|port| Target { lid: lid.get(), port, cable: None }));
    }
    Ok(targets)
}
