//! A fixed number of operations with both ends on one thread, so that their cost can be counted.

// A dependency on the tests would turn tokio's test features on in the programs that are measured.
#[path = "../../../tests/src/allocator.rs"]
mod allocator;
mod connections;
mod queue_pairs;

use std::sync::Barrier;
use std::time::Duration;

use allocator::{Counting, allocations};
use rdma_async::Device;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Way {
    /// Awaited WRITEs on the double, or batches of them
    Futures,
    /// WRITEs on the double, in a pipeline
    Pipeline,
    /// Awaited receives of frames on the double. Only the receiving is timed
    Receives,
    /// Messages between a connection's halves, on the embedded provider as all below
    Messages,
    /// Writes to a byte stream, each of them flushed
    Stream,
    /// Echo calls
    Calls,
    /// Round trips on a connection
    RoundTrips,
    /// Round trips on tokio's TCP
    TcpRoundTrips,
}

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long, default_value = "futures")]
    way: Way,
    /// For each thread
    #[arg(long)]
    count: usize,
    #[arg(long, default_value_t = 64)]
    size: usize,
    #[arg(long, default_value_t = 1)]
    batch: usize,
    /// In flight on each queue pair, or a byte stream's window
    #[arg(long, default_value_t = 1)]
    depth: usize,
    /// On each thread's completion queue
    #[arg(long, default_value_t = 1)]
    pairs: usize,
    #[arg(long, default_value_t = 1)]
    threads: usize,
    /// Never spin, so that a future whose completion is late has to sleep
    #[arg(long)]
    sleep: bool,
    /// Receives have their VLAN tag and a timestamp
    #[arg(long)]
    fields: bool,
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

pub fn run(arguments: &Arguments) -> Result<()> {
    let device = Device::open(match arguments.way {
        Way::Futures | Way::Pipeline => "double_ib",
        Way::Receives => "double_eth",
        _ => Device::SOFT,
    })?;
    let ready = Barrier::new(arguments.threads);
    let thread = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(measure(&device, arguments, &ready))
    };
    let times = std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..arguments.threads).map(|_| scope.spawn(thread)));
        let times = threads.into_iter().map(|thread| thread.join().expect("no panic"));
        times.collect::<Result<Vec<_>>>()
    })?;
    let longest = times.into_iter().max().unwrap_or_default();
    let report = serde_json::json!({
        "ns_per_op": longest.as_nanos() as f64 / (arguments.count * arguments.threads) as f64,
        "allocations": allocations(),
        "doorbells": device.counters().doorbells(),
    });
    println!("{report}");
    Ok(())
}

async fn measure(device: &Device, arguments: &Arguments, ready: &Barrier) -> Result<Duration> {
    match arguments.way {
        Way::Futures | Way::Pipeline => queue_pairs::writes(device, arguments, ready).await,
        Way::Receives => queue_pairs::receives(device, arguments).await,
        Way::Messages => connections::messages(device, arguments).await,
        Way::Stream => connections::stream(device, arguments).await,
        Way::Calls => connections::calls(device, arguments).await,
        Way::RoundTrips => connections::round_trips(device, arguments).await,
        Way::TcpRoundTrips => connections::tcp_round_trips(arguments).await,
    }
}
