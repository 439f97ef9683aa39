//! `rdmactl ping`, which works with rping at the other end.

mod protocol;
mod report;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rdma_async::{ConnectionOptions, Device, RecvHalf};

use self::protocol::{Client, MAX_SIZE};
use self::report::{Report, Statistics};
use super::listening::Listening;
use super::network::{self, Network, Program};
use super::server::{Server, Session};
use crate::Outcome;
use crate::interrupt::Interrupt;
use crate::output::Format;
use crate::values::address::Endpoint;
use crate::values::time::Bare;
use crate::values::{size, time};

const RPING_PORT: u16 = 7174;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    format: Format,
    /// The server: `rdmactl ping --listen`, or `rping -s`. The port is rping's 7174 by default
    #[arg(value_name = "ADDR[:PORT]", required_unless_present = "listen")]
    #[arg(value_parser = |text: &str| Endpoint::remote(text, RPING_PORT))]
    server: Option<Endpoint>,
    /// Serve one client here, and exit when it is done. A port alone means every IPv4 address
    #[arg(long, value_name = "ADDR[:PORT]")]
    #[arg(conflicts_with_all = ["server", "count", "size", "interval", "forever"])]
    #[arg(value_parser = |text: &str| Endpoint::local(text, RPING_PORT))]
    listen: Option<Endpoint>,
    /// Serve any number of clients, until Ctrl-C
    #[arg(short, long, requires = "listen", conflicts_with = "server")]
    keep_listening: bool,
    /// How many pings to send
    #[arg(short, long, value_name = "N", default_value_t = 5)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,
    /// Send pings until Ctrl-C
    #[arg(long, conflicts_with = "count")]
    forever: bool,
    /// The time from one ping to the next; a bare number is seconds [default: 0, or 1s with
    /// --forever]
    #[arg(short, long, value_name = "TIME")]
    #[arg(value_parser = |text: &str| time::parse(text, Bare::Seconds, 0.0..=86_400.0))]
    interval: Option<Duration>,
    /// The length of each, such as 64 or 4K; give `rping -s` at least as much with -S
    #[arg(short, long, value_name = "BYTES", default_value_t = 64)]
    #[arg(value_parser = |text: &str| size::parse(text, 1..=MAX_SIZE))]
    size: u32,
    /// Print only the summary
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    network: Network,
}

pub async fn run(arguments: &Arguments) -> Outcome {
    let (options, interrupt) = (arguments.network.options()?, Interrupt::catch()?);
    match (&arguments.listen, &arguments.server) {
        (Some(address), _) => {
            let listener = Listening::new(std::slice::from_ref(address), &options).await?;
            let &Arguments { keep_listening, format, .. } = arguments;
            let admit = |data: &[u8]| Program::Ping.check_client(data).map(|()| Answered(0));
            Server { options, keep_listening, format, interrupt }.run(listener, admit).await
        }
        (None, Some(server)) => ping(server, &options, &interrupt, arguments).await,
        (None, None) => unreachable!("clap requires one of them"),
    }
}

/// How many of a client's pings the server has answered.
struct Answered(u64);

impl Session for Answered {
    type Report = Report;

    fn options(&self, options: ConnectionOptions) -> ConnectionOptions {
        options
    }

    async fn serve(&mut self, receiver: RecvHalf) -> Outcome {
        Ok(protocol::serve(receiver.connection(), &mut self.0).await?)
    }

    fn report(self, client: SocketAddr, _: &Device) -> Report {
        Report::Served { count: self.0, client }
    }
}

async fn ping(
    server: &Endpoint,
    options: &ConnectionOptions,
    interrupt: &Interrupt,
    arguments: &Arguments,
) -> Outcome {
    let &Arguments { format, count, forever, interval, size, quiet, .. } = arguments;
    let interval = interval.unwrap_or(Duration::from_secs(forever.into()));
    let count = if forever { u64::MAX } else { count.into() };

    let server = arguments.network.server(server)?;
    let connecting = interrupt.unless_arrived(network::connect(&server, options));
    let connection = connecting.await.ok_or("interrupted")??;
    let client = Client::new(&connection, size)?;
    let mut statistics = Statistics::default();
    let outcome: Outcome = async {
        for sequence in 1..=count {
            // A ping that has begun is finished even after Ctrl-C, so that the server is not left
            // in the middle of a round.
            let start = Instant::now();
            let time = client.ping(sequence).await?;
            statistics.add(time);
            if !quiet {
                format.print(&Report::ping(sequence, size, time))?;
            }
            if sequence < count && !interval.is_zero() {
                interrupt.unless_arrived(client.idle_until(start + interval)).await.transpose()?;
            }
            if interrupt.has_arrived() {
                break;
            }
        }
        Ok(connection.close().await?)
    }
    .await;
    statistics.summary(&connection).map_or(Ok(()), |summary| format.print(&summary))?;
    outcome
}
