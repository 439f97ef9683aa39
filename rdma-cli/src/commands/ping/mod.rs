//! `rdmactl ping`, which works with rping at the other end.

mod protocol;

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use rdma_async::{Connection, Listener};
use serde::Serialize;

use super::network::Network;
use crate::Outcome;
use crate::output::{Format, print_status};
use protocol::{Client, MAX_SIZE};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    format: Format,
    /// The server: `rdmactl ping --listen`, or `rping -s`, whose port is 7174
    #[arg(value_name = "ADDR:PORT", required_unless_present = "listen")]
    server: Option<String>,
    /// Serve one client here, and exit when it is done
    #[arg(long, value_name = "ADDR:PORT", conflicts_with_all = ["server", "count", "size"])]
    listen: Option<String>,
    /// How many pings to send
    #[arg(long, value_name = "N", default_value_t = 5)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,
    /// The length of each; give `rping -s` at least as much with -S
    #[arg(long, value_name = "BYTES", default_value_t = 64)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_SIZE)))]
    size: u32,
    /// Print only the summary
    #[arg(long)]
    quiet: bool,
    #[command(flatten)]
    network: Network,
}

pub async fn run(arguments: &Arguments) -> Outcome {
    match (&arguments.listen, &arguments.server) {
        (Some(address), _) => serve(address, arguments).await,
        (None, server) => ping(server.as_deref().unwrap_or_default(), arguments).await,
    }
}

async fn serve(address: &str, arguments: &Arguments) -> Outcome {
    let listener = Listener::bind_with(address, &arguments.network.options()).await?;
    print_status(format_args!("listening on {}", listener.local_addr()));
    let connection = listener.accept().await?;
    drop(listener);
    let count = protocol::serve(&connection).await?;
    arguments.format.print(&Report::Served { count, client: connection.peer_addr() })
}

async fn ping(server: &str, arguments: &Arguments) -> Outcome {
    let &Arguments { format, count, size, quiet, .. } = arguments;
    let connection = Connection::connect_with(server, &arguments.network.options()).await?;
    let client = Client::new(&connection, size)?;
    let (mut min, mut total, mut max) = (Duration::MAX, Duration::ZERO, Duration::ZERO);
    for sequence in 1..=count {
        let time = client.ping(sequence).await?;
        (min, total, max) = (min.min(time), total + time, max.max(time));
        if !quiet {
            format.print(&Report::Ping { sequence, size, time_us: micros(time) })?;
        }
    }
    connection.close().await?;
    format.print(&Report::Summary {
        count,
        server: connection.peer_addr(),
        device: connection.device().name(),
        min_us: micros(min),
        mean_us: micros(total / count),
        max_us: micros(max),
    })
}

fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

#[derive(Serialize)]
#[serde(untagged)]
enum Report<'a> {
    Ping {
        sequence: u32,
        size: u32,
        time_us: f64,
    },
    Summary {
        count: u32,
        server: SocketAddr,
        device: &'a str,
        min_us: f64,
        mean_us: f64,
        max_us: f64,
    },
    Served {
        count: u64,
        client: SocketAddr,
    },
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ping { sequence, size, time_us } => {
                write!(f, "ping {sequence}: {size} bytes came back in {time_us:.1} us")
            }
            Self::Summary { count, server, device, min_us, mean_us, max_us } => write!(
                f,
                "{server} answered {count} on {device}: min {min_us:.1} us, mean {mean_us:.1} us, \
                 max {max_us:.1} us"
            ),
            Self::Served { count, client } => write!(f, "answered {count} from {client}"),
        }
    }
}
