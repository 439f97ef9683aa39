//! Echo calls between two processes on loopback, each on a current-thread runtime.
//!
//! The systems take turns in every round. A figure is the median over the rounds, and a ratio is
//! taken within each round.

mod rdma;
#[allow(dead_code, reason = "the other benchmarks use the rest")]
#[path = "../lib.rs"]
mod support;
#[cfg(feature = "baselines")]
mod tcp;

use std::io::{BufRead, BufReader};
use std::pin::Pin;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use bytes::Bytes;
use support::table::{Sample, Unit, heading, print_rows};
use tokio::task::JoinSet;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
type LocalFuture<T> = Pin<Box<dyn Future<Output = Result<T>>>>;

const WARM_UP: Duration = Duration::from_millis(30);
const MEASURED: Duration = Duration::from_millis(200);

/// Something that echoes a body.
trait Echo: Clone + Send + 'static {
    fn echo(&mut self, body: &Bytes) -> impl Future<Output = Result<()>> + Send;
}

/// A system's name, and what makes echoes of a body, with so many in flight, for a time. That gives
/// their number.
struct System(&'static str, Box<dyn Fn(Bytes, usize, Duration) -> LocalFuture<u32>>);

impl System {
    fn new(name: &'static str, client: impl Echo) -> Self {
        let run = move |body, depth, period| -> LocalFuture<u32> {
            Box::pin(repeat(client.clone(), body, depth, period))
        };
        Self(name, Box::new(run))
    }

    async fn measure(&self, body: &Bytes, depth: usize, server: u32) -> Result<Sample> {
        let cpu_time = || support::cpu_time(std::process::id()) + support::cpu_time(server);
        self.1(body.clone(), depth, WARM_UP).await?;
        let (start, cpu) = (Instant::now(), cpu_time());
        let count = self.1(body.clone(), depth, MEASURED).await?;
        Ok(Sample::of(count.into(), start.elapsed(), Some(cpu_time() - cpu)))
    }
}

async fn repeat(client: impl Echo, body: Bytes, depth: usize, period: Duration) -> Result<u32> {
    let start = Instant::now();
    let mut callers = JoinSet::new();
    for (mut client, body) in std::iter::repeat_n((client, body), depth) {
        callers.spawn(async move {
            let mut count = 0;
            while start.elapsed() < period {
                client.echo(&body).await?;
                count += 1;
            }
            Ok(count)
        });
    }
    callers.join_all().await.into_iter().sum()
}

/// Starts every server, prints their addresses on one line, and serves until the input ends.
async fn serve() -> Result<()> {
    let addresses = [
        rdma::serve_calls().await?,
        rdma::serve_messages().await?,
        #[cfg(feature = "baselines")]
        tcp::serve_tarpc().await?,
        #[cfg(feature = "baselines")]
        tcp::serve_tonic()?,
    ];
    println!("{}", addresses.map(|address| address.to_string()).join(" "));
    tokio::task::spawn_blocking(|| std::io::stdin().lines().count()).await?;
    Ok(())
}

async fn compare(addresses: Vec<String>, server: u32, rounds: usize) -> Result<()> {
    let client = rdma_rpc::Client::new(&addresses[0]);
    // tarpc always has a deadline, of 10 s by default. A bare message and a transfer have none.
    let timed = System::new("rdma-rpc", rdma::Calls(client.clone(), Some(Duration::from_secs(10))));
    let untimed = System::new("rdma-rpc", rdma::Calls(client, None));
    let (messages, transfers) = rdma::connect(&addresses[1]).await?;
    let messages = [System::new("Bare messages", messages)];
    let transfers = [System::new("Two `Transfer`s", transfers)];
    let over_tcp: Vec<System> = vec![
        #[cfg(feature = "baselines")]
        System::new("tarpc", tcp::connect_tarpc(&addresses[2]).await?),
        #[cfg(feature = "baselines")]
        System::new("tonic", tcp::connect_tonic(&addresses[3]).await?),
    ];
    let cases = [
        ("64 bytes, one at a time", 64, 1, &timed, &over_tcp[..]),
        ("The same with no deadline", 64, 1, &untimed, &messages),
        ("64 bytes, 64 in flight", 64, 64, &timed, &over_tcp),
        ("1 MiB, one at a time", 1 << 20, 1, &timed, &over_tcp),
        ("16 MiB, one at a time", rdma::TRANSFER_LEN, 1, &untimed, &transfers),
    ];
    heading();
    for (case, len, depth, ours, baselines) in cases {
        let systems = Vec::from_iter([ours].into_iter().chain(baselines));
        let (body, mut samples) = (Bytes::from(vec![7; len]), vec![Vec::new(); systems.len()]);
        for round in 0..rounds {
            // Each round starts with another system, so that none always follows the same one.
            for index in (0..systems.len()).map(|turn| (turn + round) % systems.len()) {
                samples[index].push(systems[index].measure(&body, depth, server).await?);
            }
        }
        let named = baselines.iter().zip(&samples[1..]).map(|(it, samples)| (it.0, &samples[..]));
        print_rows(case, if depth == 1 { Unit::Time } else { Unit::Rate }, &samples[0], named);
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let rounds = match std::env::args().nth(1).as_deref() {
        Some("--serve") => return serve().await,
        Some(rounds) => rounds.parse::<std::num::NonZero<usize>>()?.get(),
        None => support::rounds(9),
    };
    let mut command = Command::new(std::env::current_exe()?);
    let mut server = command.arg("--serve").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut line = String::new();
    BufReader::new(server.stdout.take().ok_or("no pipe")?).read_line(&mut line)?;
    let addresses = line.split_whitespace().map(String::from).collect();
    let compared = compare(addresses, server.id(), rounds).await;
    server.wait()?;
    compared
}
