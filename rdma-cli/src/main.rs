//! `rdmactl`: commands to inspect, test and use RDMA devices. It uses only the libraries' public
//! API.

#![forbid(unsafe_code)]

mod commands;
mod failure;
mod help;
mod interrupt;
mod management;
mod output;
mod values;

use std::process::ExitCode;

use clap::{FromArgMatches, Parser};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

/// Inspect, test and use RDMA devices.
#[derive(Parser)]
#[command(name = "rdmactl", version)]
enum Command {
    /// List the devices of both providers, with their ports and GIDs
    Devices(commands::devices::Arguments),
    /// Say why RDMA does not work here, with a remedy for each cause
    Doctor(commands::doctor::Arguments),
    /// Find the MAC address and VLAN that frames for a GID need
    Resolve(commands::resolve::Arguments),
    /// Print the Ethernet frames that arrive, with their VLAN tags and times
    Capture(commands::capture::Arguments),
    /// Time READs and WRITEs against another rdmactl ping, or against rping
    Ping(commands::ping::Arguments),
    /// Measure latency and throughput
    Bench(commands::bench::Arguments),
    /// Send a file, or receive one
    Copy(commands::copy::Arguments),
    /// Ask an InfiniBand subnet's administrator
    #[command(subcommand)]
    Sa(commands::sa::Command),
    /// Read the error and traffic counters of an InfiniBand port, or of a whole fabric
    Counters(commands::counters::Arguments),
    /// Find every node and cable of an InfiniBand fabric
    Discover(commands::discover::Arguments),
    /// Show the switches and ports that packets pass between two InfiniBand ports
    Trace(commands::trace::Arguments),
    /// List an InfiniBand fabric's subnet managers, with their states
    Managers(commands::managers::Arguments),
    /// Carry Ethernet between a TAP interface and other VNIC ports; Ctrl-C prints the statistics
    Vnic(commands::vnic::Arguments),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

type Outcome = failure::Result<()>;

impl Command {
    async fn run(self) -> Outcome {
        match self {
            Self::Copy(arguments) => commands::copy::run(arguments).await,
            Self::Devices(arguments) => commands::devices::run(&arguments),
            Self::Ping(arguments) => commands::ping::run(&arguments).await,
            Self::Sa(command) => commands::sa::run(&command).await,
            Self::Counters(arguments) => commands::counters::run(&arguments).await,
            Self::Discover(arguments) => commands::discover::run(&arguments).await,
            Self::Trace(arguments) => commands::trace::run(&arguments).await,
            Self::Managers(arguments) => commands::managers::run(&arguments).await,
            Self::Bench(arguments) => commands::bench::run(&arguments).await,
            Self::Capture(arguments) => commands::capture::run(&arguments).await,
            Self::Doctor(arguments) => commands::doctor::run(&arguments).await,
            Self::Resolve(arguments) => commands::resolve::run(&arguments).await,
            Self::Completions { shell } => help::print_completions(shell),
            Self::Vnic(arguments) => commands::vnic::run(&arguments).await,
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::WARN.into());
    tracing_subscriber::fmt()
        .with_env_filter(filter.from_env_lossy())
        .with_writer(|| failure::Log)
        .init();
    let command = Command::from_arg_matches(&help::command().get_matches());
    match command.unwrap_or_else(|error| error.exit()).run().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => failure::report(&error),
    }
}
