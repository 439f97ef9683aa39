//! `rdmactl discover`

mod compare;
mod report;

use std::path::PathBuf;

use indicatif::{ProgressBar, ProgressFinish};
use rdma_mad::Client;
use rdma_mad::discovery::{Fabric, Progress};

use self::compare::{Differences, Snapshot};
use self::report::{Graph, Report};
use crate::management::Management;
use crate::{Outcome, output};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print a graph for Graphviz
    #[arg(long, visible_alias = "dot", conflicts_with = "json")]
    graphviz: bool,
    /// Print only what differs from this file, which an earlier `discover --json` wrote; `-` is
    /// standard input
    #[arg(long, value_name = "FILE", conflicts_with = "graphviz")]
    compare: Option<PathBuf>,
    #[command(flatten)]
    management: Management,
}

pub async fn run(Arguments { graphviz, compare, management }: &Arguments) -> Outcome {
    let earlier = compare.as_deref().map(Snapshot::read).transpose()?;
    let fabric = management.with_client(async |client| Ok(with_progress(client).await?)).await?;
    let report = Report::new(&fabric);
    match earlier {
        Some(earlier) => {
            management.format.print(&Differences::between(&earlier, &Snapshot::of(&report)?))
        }
        None if *graphviz => output::line(Graph(&report)),
        None => management.format.print(&report),
    }?;
    report_failures(fabric.failures())
}

/// Discovers the fabric, with a spinner if standard error is a terminal.
pub async fn with_progress(client: &Client) -> rdma_mad::Result<Fabric> {
    let spinner = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
    let show = |found: Progress| {
        if !spinner.is_hidden() {
            spinner.set_message(format!("nodes: {}, links: {}", found.nodes(), found.links()));
        }
    };
    client.discover_with(show).await
}

/// Prints the requests that failed in a survey of the fabric, and fails if there are any.
pub fn report_failures<'a>(failures: impl IntoIterator<Item = &'a rdma_mad::Error>) -> Outcome {
    match failures.into_iter().inspect(|failure| output::print_status(failure)).count() {
        0 => Ok(()),
        count => {
            Err(format!("the result may be incomplete: {count} of the requests failed").into())
        }
    }
}
