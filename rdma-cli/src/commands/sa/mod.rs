//! `rdmactl sa`

mod nodes;
mod path;
mod watch;

use crate::Outcome;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the NodeRecord of one port
    Node(nodes::One),
    /// List the NodeRecords
    Nodes(nodes::All),
    /// Show the PathRecord from one port to another
    Path(path::Arguments),
    /// Print the subnet's notices as they come, until interrupted
    Watch(watch::Arguments),
}

pub async fn run(command: &Command) -> Outcome {
    match command {
        Command::Node(arguments) => nodes::one(arguments).await,
        Command::Nodes(arguments) => nodes::all(arguments).await,
        Command::Path(arguments) => path::run(arguments).await,
        Command::Watch(arguments) => watch::run(arguments).await,
    }
}
