//! `rdmactl bench`

mod measure;
mod peer;
mod plan;

use std::time::Duration;

use rdma_async::{Device, DeviceChoice, Wait};

use self::peer::Peer;
use self::plan::{Operation, Plan};
use super::network::Network;
use crate::Outcome;
use crate::output::Format;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("role").required(true).args(["server", "listen", "loopback"]))]
pub struct Arguments {
    #[command(flatten)]
    format: Format,
    operation: Operation,
    /// The server to measure against
    #[arg(value_name = "ADDR:PORT")]
    server: Option<String>,
    /// Serve one run, with the client's sizes, and exit
    #[arg(long, value_name = "ADDR:PORT")]
    listen: Option<String>,
    /// Run both ends in this thread, connected by hand
    #[arg(long, conflicts_with = "from")]
    loopback: bool,
    /// The device [default: $RDMA_DEVICE, or by route]
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// Bytes in each operation [default: 64, and always 8 for atomic]
    #[arg(long, value_name = "BYTES")]
    size: Option<u32>,
    /// Operations, or batches, in flight: one future each
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    depth: u32,
    /// Operations behind each doorbell: one future for them all
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    batch: u32,
    /// How this end waits
    #[arg(long, value_enum, default_value_t = Waiting::Adaptive)]
    wait: Waiting,
    /// How long to measure, after a tenth as long to warm up
    #[arg(long, default_value = "3", value_parser = seconds)]
    seconds: Duration,
    /// Time every operation or batch; for send, a round trip
    #[arg(long)]
    latency: bool,
    #[command(flatten)]
    network: Network,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Waiting {
    Sleep,
    Adaptive,
    Spin,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give from 0.001 to 86400 seconds, such as 2.5")
}

pub async fn run(arguments: &Arguments) -> Outcome {
    let &Arguments { operation, size, depth, batch, latency, .. } = arguments;
    let size = size.unwrap_or(if operation == Operation::Atomic { 8 } else { 64 });
    let plan = Plan { operation, size, depth, batch, latency }.checked()?;
    let device = arguments.device.as_deref().map(Device::open).transpose()?;
    let choice = device.clone().map_or(DeviceChoice::Automatic, DeviceChoice::Device);
    let wait = match arguments.wait {
        Waiting::Sleep => Wait::Sleep,
        Waiting::Adaptive => Wait::default(),
        Waiting::Spin => Wait::Spin,
    };
    let options = arguments.network.options().device(choice).wait(wait);
    if let Some(address) = &arguments.listen {
        let (end, plan) = Peer::accept(address, options, operation).await?;
        // Serve in a spawned task, because waking the future of `block_on` costs system calls.
        return Ok(tokio::spawn(end.serve(plan)).await??);
    }
    let end = match &arguments.server {
        Some(address) => Peer::connect(address, options, plan).await?,
        None => {
            let device = device.map_or_else(Device::preferred, Ok)?;
            let [near, far] = Peer::loopback(&device, arguments.network.traffic_class, wait, plan)?;
            // The result can be ignored, because any failure also fails the client's operations.
            tokio::spawn(far.serve(plan));
            near
        }
    };
    arguments.format.print(&measure::run(end, plan, arguments.seconds).await?)
}
