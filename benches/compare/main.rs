//! Measures `rdmactl bench` beside its baselines. `benches/compare/run` builds and starts it.

mod baseline;
mod cases;
mod counts;
mod load;
mod local;
mod plot;
mod programs;
mod publish;

use clap::Parser;

#[derive(Parser)]
enum Command {
    /// Our own cost, on the libibverbs double
    Cost,
    /// The instructions, allocations and system calls of each way to post
    Instructions,
    /// The doorbells of each way to post
    Doorbells,
    /// The verbs provider on Soft-RoCE
    Guest,
    /// The embedded provider through shared memory, between two processes
    Local,
    /// The embedded provider over UDP, between two processes
    Embedded,
    /// Latency and throughput by message size, as a plot
    Sizes { path: String },
    /// Puts standard input on the performance page as a part's tables, and updates the README's
    Publish { part: String },
    /// One end of a run over bare UDP, a bare ring, or a stream on tokio
    Baseline(baseline::Arguments),
    /// A fixed number of operations, with both ends in this process
    Overhead(load::Arguments),
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    match Command::parse() {
        Command::Cost => cases::cost(),
        Command::Instructions => counts::instructions(),
        Command::Doorbells => counts::doorbells(),
        Command::Guest => cases::guest(),
        Command::Local => local::local(),
        Command::Embedded => cases::embedded(),
        Command::Sizes { path } => plot::draw(&path)?,
        Command::Publish { part } => publish::publish(&part)?,
        Command::Baseline(arguments) => baseline::run(&arguments)?,
        Command::Overhead(arguments) => load::run(&arguments).map_err(|error| error.to_string())?,
    }
    Ok(())
}
