//! Measures `rdmactl bench` beside its baselines. `benches/compare/run` builds and starts it.

mod baseline;
mod cases;
mod overhead;
mod plot;
mod programs;
mod table;

use clap::Parser;

#[derive(Parser)]
enum Command {
    /// Our own cost, on the libibverbs double
    Cost,
    /// The verbs provider on Soft-RoCE
    Guest,
    /// The embedded provider, between two processes
    Embedded,
    /// Latency and throughput by message size, as a plot
    Sizes,
    /// One end of a run over bare UDP or tokio's TCP
    Baseline(baseline::Arguments),
    /// Awaited WRITEs on many queue pairs or threads
    Overhead(overhead::Arguments),
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    match Command::parse() {
        Command::Cost => cases::cost(),
        Command::Guest => cases::guest(),
        Command::Embedded => cases::embedded(),
        Command::Sizes => plot::draw("docs/performance.svg")?,
        Command::Baseline(arguments) => baseline::run(&arguments)?,
        Command::Overhead(arguments) => overhead::run(&arguments)?,
    }
    Ok(())
}
