//! Baselines between two processes. The end that can count what arrived prints the result.

mod ring;
mod stream;
mod udp;

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rdma_async::ByteStream;
use tokio::net::{TcpStream, UnixStream};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Transport {
    Udp,
    Ring,
    Tcp,
    Unix,
    /// Ours, which is here so that it runs the same loop as the other two streams.
    ByteStream,
}

#[derive(clap::Args)]
pub struct Arguments {
    transport: Transport,
    address: SocketAddr,
    #[arg(long)]
    listen: bool,
    /// Round trips, rather than a stream in one direction
    #[arg(long)]
    echo: bool,
    #[arg(long, default_value_t = 64)]
    size: usize,
    /// Messages in one system call
    #[arg(long, default_value_t = 1)]
    batch: usize,
    /// The sender takes this many buffers in turn, as one with so many in flight must
    #[arg(long, default_value_t = 1)]
    depth: usize,
    #[arg(long, default_value_t = 1.0)]
    seconds: f64,
}

pub fn run(arguments: &Arguments) -> io::Result<()> {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    match arguments.transport {
        Transport::Udp => udp::run(arguments),
        Transport::Ring => ring::run(arguments),
        Transport::Tcp => runtime()?.block_on(stream::run::<TcpStream>(arguments)),
        Transport::Unix => runtime()?.block_on(stream::run::<UnixStream>(arguments)),
        Transport::ByteStream => runtime()?.block_on(stream::run::<ByteStream>(arguments)),
    }
}

/// Counts messages after a tenth of the time has gone to warming up.
struct Meter {
    start: Instant,
    end: Instant,
    last: Instant,
    messages: f64,
}

impl Meter {
    fn new(arguments: &Arguments) -> Self {
        let duration = Duration::from_secs_f64(arguments.seconds);
        let start = Instant::now() + duration / 10;
        Self { start, end: start + duration, last: start, messages: 0.0 }
    }

    /// Returns whether to go on.
    fn count(&mut self, messages: f64) -> bool {
        self.last = Instant::now();
        self.messages += if self.last > self.start { messages } else { 0.0 };
        self.last < self.end
    }

    fn print(&self) {
        let each = (self.last - self.start).as_nanos() as f64 / self.messages;
        println!("{}", serde_json::json!({ "ns_per_op": each }));
    }
}
