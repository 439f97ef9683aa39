//! An echo server and its client in one run, on the preferred device. Checks every byte, and prints
//! round-trip times and throughput.

use std::error::Error;
use std::time::{Duration, Instant};

use futures::TryStreamExt;
use futures::stream::{self, StreamExt};
use hdrhistogram::Histogram;
use rdma_async::{Connection, ConnectionOptions, Device, Listener};

const SMALL: usize = 64;
const LARGE: usize = 64 * 1024;
const IN_FLIGHT: usize = 8;
const PHASE: Duration = Duration::from_secs(1);

type Outcome = Result<(), Box<dyn Error>>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome {
    let device = Device::preferred()?;
    // `RDMA_DEVICE` can name a device that cannot connect here, and this says why.
    device.check_connections()?;
    // Loopback on the embedded provider. An adapter serves only its own addresses.
    let address = *device.addresses()?.first().ok_or("the device has no IP address")?;
    let options = ConnectionOptions::new().device(device.clone()).max_message_size(LARGE);

    let listener = Listener::bind_with((address, 0), &options).await?;
    println!("device {} ({}), on {}", device.name(), device.provider(), listener.local_addr());
    let client = Connection::connect_with(listener.local_addr(), &options).await?;
    let server = tokio::spawn(echo(listener.accept().await?));
    println!("connected by {}", client.data_path());

    round_trips(&client).await?;
    throughput(&client).await?;
    client.close().await?;
    server.await??;
    println!("every byte came back intact");
    Ok(())
}

async fn echo(connection: Connection) -> rdma_async::Result<()> {
    while let Some(message) = connection.recv().await? {
        connection.send(message).await?;
    }
    Ok(())
}

/// Bytes from which each message takes a different window.
struct Pattern(Vec<u8>);

impl Pattern {
    const PERIOD: usize = 251;

    fn new() -> Self {
        Self((0..Self::PERIOD as u8).cycle().take(LARGE + Self::PERIOD).collect())
    }

    fn message(&self, number: usize, len: usize) -> &[u8] {
        &self.0[number % Self::PERIOD..][..len]
    }
}

async fn expect(client: &Connection, expected: &[u8]) -> Outcome {
    match client.recv().await? {
        Some(reply) if *reply == *expected => Ok(()),
        Some(_) => Err("a reply differs from its message".into()),
        None => Err("the server disconnected".into()),
    }
}

async fn round_trips(client: &Connection) -> Outcome {
    let (pattern, start) = (Pattern::new(), Instant::now());
    let mut nanoseconds = Histogram::<u64>::new(3)?;
    for number in (0..).take_while(|_| start.elapsed() < PHASE) {
        let (message, sent) = (pattern.message(number, SMALL), Instant::now());
        client.send_slice(message).await?;
        expect(client, message).await?;
        nanoseconds.record(sent.elapsed().as_nanos() as u64)?;
    }
    let at = |percentile| nanoseconds.value_at_percentile(percentile) as f64 / 1e3;
    println!(
        "round trip, {SMALL} B: p50 {:.1} µs, p99 {:.1} µs, p99.9 {:.1} µs ({} messages)",
        at(50.0),
        at(99.0),
        at(99.9),
        nanoseconds.len()
    );
    Ok(())
}

async fn throughput(client: &Connection) -> Outcome {
    const ROUND: usize = 4 * IN_FLIGHT;
    let (pattern, start, mut count) = (Pattern::new(), Instant::now(), 0);
    while start.elapsed() < PHASE {
        let messages = (count..count + ROUND).map(|number| pattern.message(number, LARGE));
        let sends = stream::iter(messages.clone()).map(|message| client.send_slice(message));
        let sending = sends.buffered(IN_FLIGHT).err_into().try_collect::<()>();
        let checking = stream::iter(messages).map(Ok).try_for_each(|sent| expect(client, sent));
        tokio::try_join!(sending, checking)?;
        count += ROUND;
    }
    let rate = (count * LARGE) as f64 / start.elapsed().as_secs_f64() / 1e6;
    println!("throughput, {} KiB: {rate:.1} MB/s each way ({count} messages)", LARGE / 1024);
    Ok(())
}
