//! `rdmactl bench`

mod call;
mod control;
mod load;
mod measure;
mod peer;
mod plan;
mod rails;
mod report;
mod serve;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use rdma_async::{Connection, ConnectionOptions, Device, Wait};

use self::measure::Client;
use self::peer::Peer;
use self::plan::{MAX_BYTES_IN_FLIGHT, Operation, Plan};
use self::report::{Report, Row};
use super::listening::Listening;
use super::network::{self, Network};
use super::server::Server;
use crate::Outcome;
use crate::failure::{Result, Usage};
use crate::interrupt::Interrupt;
use crate::output::{self, Format, print_status};
use crate::values::address::Endpoint;
use crate::values::{size, time};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("role").required(true).args(["server", "listen", "loopback"]))]
pub struct Arguments {
    #[command(flatten)]
    format: Format,
    operation: Operation,
    /// The server to measure against. The port is 7471 by default. Several addresses are rails to
    /// one server, over which each write or read is striped
    #[arg(value_name = "ADDR[:PORT]", value_parser = network::remote)]
    server: Vec<Endpoint>,
    /// Serve one run, as its client asks, and exit. A port alone means every IPv4 address. Repeat
    /// this for several addresses
    #[arg(long, value_name = "ADDR[:PORT]", value_parser = network::local)]
    listen: Vec<Endpoint>,
    /// Serve any number of runs, until Ctrl-C
    #[arg(short, long, conflicts_with_all = ["server", "loopback"])]
    keep_listening: bool,
    /// Run both ends in this thread, connected by hand
    #[arg(long, conflicts_with_all = ["from", "connect_timeout"])]
    loopback: bool,
    /// Bytes in each operation, such as 4K. Several, as in 64,4K or doubling as in 64..1M, make a
    /// table [default: 64, and always 8 for atomic]
    #[arg(short, long, value_name = "BYTES", value_parser = sizes)]
    size: Option<Sizes>,
    /// Every power of two from 2 bytes to 8 MiB
    #[arg(short, long, conflicts_with = "size")]
    all_sizes: bool,
    /// Operations, or batches, in flight on each queue pair: one future each [default: 1]
    #[arg(short = 't', long, value_name = "COUNT")]
    depth: Option<u32>,
    /// Operations behind each doorbell: one future for them all [default: 1]
    #[arg(long, value_name = "COUNT")]
    batch: Option<u32>,
    /// Keep --depth operations in flight in one ordered pipeline, which shares doorbells
    #[arg(long, conflicts_with_all = ["batch", "latency"])]
    pipeline: bool,
    /// How many queue pairs share the work [default: 1]
    #[arg(short, long, value_name = "COUNT")]
    queue_pairs: Option<u32>,
    /// Have the server do the same towards the client at the same time, and add up both
    #[arg(short, long, conflicts_with = "latency")]
    bidirectional: bool,
    /// How this end waits
    #[arg(long, value_enum, default_value_t = Waiting::Adaptive)]
    wait: Waiting,
    /// How long to measure each size, after a tenth as long to warm up; a bare number is seconds
    /// [default: 3s, or 1s for several sizes]
    #[arg(short = 'D', long, visible_alias = "duration", value_name = "TIME")]
    #[arg(value_parser = time::period)]
    seconds: Option<Duration>,
    /// Time every operation or batch; for send, a round trip
    #[arg(long)]
    latency: bool,
    #[command(flatten)]
    network: Network,
}

#[derive(Clone)]
struct Sizes(Vec<u32>);

fn sizes(text: &str) -> std::result::Result<Sizes, String> {
    size::parse_list(text, 1..=MAX_BYTES_IN_FLIGHT).map(Sizes)
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Waiting {
    Sleep,
    Adaptive,
    Spin,
}

impl Arguments {
    fn sizes(&self) -> Vec<u32> {
        match &self.size {
            Some(Sizes(sizes)) => sizes.clone(),
            None if self.all_sizes => size::doublings(2, 8 << 20).collect(),
            None if self.operation == Operation::Atomic => vec![8],
            None => vec![64],
        }
    }

    /// The plan for the largest size. Its connections serve for the smaller ones too.
    fn plan(&self, sizes: &[u32]) -> std::result::Result<Plan, Usage> {
        let mut plan = Plan {
            operation: self.operation,
            size: 0,
            depth: self.depth.unwrap_or(1),
            batch: self.batch.unwrap_or(1),
            pipeline: self.pipeline,
            queue_pairs: self.queue_pairs.unwrap_or(1),
            bidirectional: self.bidirectional,
            latency: self.latency,
            run_id: RandomState::new().hash_one(()) as u32,
        };
        for &size in sizes {
            Plan { size, ..plan }.checked().map_err(Usage)?;
            plan.size = plan.size.max(size);
        }
        Ok(plan)
    }

    fn wait(&self) -> Wait {
        match self.wait {
            Waiting::Sleep => Wait::Sleep,
            Waiting::Adaptive => Wait::default(),
            Waiting::Spin => Wait::Spin,
        }
    }

    /// The flags that were given and that only a client obeys.
    fn client_flags(&self) -> Vec<&'static str> {
        let flags = [
            ("--size", self.size.is_some()),
            ("--all-sizes", self.all_sizes),
            ("--depth", self.depth.is_some()),
            ("--batch", self.batch.is_some()),
            ("--pipeline", self.pipeline),
            ("--queue-pairs", self.queue_pairs.is_some()),
            ("--bidirectional", self.bidirectional),
            ("--seconds", self.seconds.is_some()),
            ("--latency", self.latency),
        ];
        flags.into_iter().filter_map(|(flag, is_given)| is_given.then_some(flag)).collect()
    }
}

pub async fn run(arguments: &Arguments) -> Outcome {
    let sizes = arguments.sizes();
    let plan = arguments.plan(&sizes)?;
    let options = arguments.network.options()?.wait(arguments.wait());
    let interrupt = Interrupt::catch()?;
    if !arguments.listen.is_empty() {
        return listen(options, interrupt, arguments).await;
    } else if arguments.server.len() > 1 {
        let servers = arguments.network.servers(&arguments.server)?;
        let connecting = rails::Client::connect(&servers, &options, plan);
        let client = interrupt.unless_arrived(connecting).await.ok_or("interrupted")??;
        sweep(arguments, &interrupt, async |size, time| {
            client.measure(size, time, &interrupt).await
        })
        .await?;
        return client.close().await;
    }

    let connecting = async {
        match plan.operation {
            Operation::Call => {
                Client::of_calls(connect_for_calls(arguments, &options, plan).await?, plan)
            }
            _ => Client::new(connect(arguments, &options, plan).await?, plan).await,
        }
    };
    let client = interrupt.unless_arrived(connecting).await.ok_or("interrupted")??;
    sweep(arguments, &interrupt, async |size, time| client.measure(size, time, &interrupt).await)
        .await?;
    client.close().await
}

/// Measures and prints each size.
async fn sweep(
    arguments: &Arguments,
    interrupt: &Interrupt,
    measure: impl AsyncFn(u32, Duration) -> Result<Report>,
) -> Outcome {
    let sizes = arguments.sizes();
    let is_table = sizes.len() > 1;
    let duration = arguments.seconds.unwrap_or(Duration::from_secs(if is_table { 1 } else { 3 }));
    for (index, &size) in sizes.iter().enumerate() {
        let report = measure(size, duration).await?;
        if is_table && !arguments.format.json {
            output::line(Row { report: &report, is_first: index == 0 })?;
        } else {
            arguments.format.print(&report)?;
        }
        if interrupt.has_arrived() {
            break;
        }
    }
    Ok(())
}

async fn listen(
    options: ConnectionOptions,
    interrupt: Interrupt,
    arguments: &Arguments,
) -> Outcome {
    let listener = Listening::new(&arguments.listen, &options).await?;
    // These are not refused, because scripts give both ends the same flags, as perftest needs.
    let flags = arguments.client_flags().join(", ");
    if !flags.is_empty() {
        print_status(format_args!(
            "the client decides what is measured, so this has no effect here: {flags}"
        ));
    }
    let &Arguments { keep_listening, format, operation, .. } = arguments;
    let server = Server { options, keep_listening, format, interrupt };
    server.run(listener, serve::admitter(operation)).await
}

async fn connect(
    arguments: &Arguments,
    options: &ConnectionOptions,
    plan: Plan,
) -> Result<Vec<Peer>> {
    let mut peers = Vec::new();
    if let Some(server) = arguments.server.first() {
        let server = arguments.network.server(server)?;
        for _ in 0..plan.queue_pairs {
            peers
                .push(Peer::Connected(peer::connect(&server, options.clone(), plan).await?.into()));
        }
        return Ok(peers);
    }
    let device = arguments.network.device()?.map_or_else(Device::preferred, Ok)?;
    for _ in 0..plan.queue_pairs {
        let [near, far] = Peer::loopback(&device, &arguments.network, arguments.wait(), plan)?;
        // The result can be ignored, because any failure also fails the client's operations.
        tokio::spawn(serve::serve(Arc::new(far), plan));
        peers.push(near);
    }
    Ok(peers)
}

async fn connect_for_calls(
    arguments: &Arguments,
    options: &ConnectionOptions,
    plan: Plan,
) -> Result<Vec<Connection>> {
    let server = arguments.server.first().map(|it| arguments.network.server(it)).transpose()?;
    let mut connections = Vec::new();
    for _ in 0..plan.queue_pairs {
        connections.push(match &server {
            Some(server) => peer::connect(server, options.clone(), plan).await?,
            None => {
                let device = arguments.network.device()?.map_or_else(Device::preferred, Ok)?;
                call::loopback(&device, options, plan).await?
            }
        });
    }
    Ok(connections)
}
