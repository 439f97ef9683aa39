//! `rdmactl discover`

mod report;

use indicatif::{ProgressBar, ProgressFinish};
use rdma_mad::discovery::Progress;

use self::report::{Graph, Report};
use crate::management::Management;
use crate::{Outcome, output};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print a graph for Graphviz
    #[arg(long, visible_alias = "dot", conflicts_with = "json")]
    graphviz: bool,
    #[command(flatten)]
    management: Management,
}

pub async fn run(Arguments { graphviz, management }: &Arguments) -> Outcome {
    let discovery = management.with_client(async |client| {
        // The spinner hides itself unless standard error is a terminal.
        let spinner = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
        let show = |found: Progress| {
            spinner.set_message(format!("nodes: {}, links: {}", found.nodes(), found.links()));
        };
        Ok(client.discover_with(show).await?)
    });
    let fabric = discovery.await?;
    let report = Report::new(&fabric);
    if *graphviz { output::line(Graph(&report)) } else { management.format.print(&report) }?;
    fabric.failures().iter().for_each(output::print_status);
    match fabric.failures().len() {
        0 => Ok(()),
        count => Err(format!("the fabric may be incomplete: {count} of the SMPs failed").into()),
    }
}
