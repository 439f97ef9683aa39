//! Whether connections that came through one listener make progress on different threads.
//!
//! Each thread has a runtime of its own, and holds both ends of its connections, so that two
//! threads need only two cores. Their server ends share the listener's UDP port. As a control, the
//! same two threads also run with a listener each, which shows what the machine allows.

use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use rdma_async::{Connection, ConnectionOptions, Device, RequestListener, Result};
use rdma_benches::table::{Probe, Unit, compare};
use tokio::runtime::Runtime;

use crate::runtime;

const PERIOD: Duration = Duration::from_millis(100);
const CONNECTIONS_PER_THREAD: usize = 2;

/// A name, the length of each message, and how many each connection has in flight.
type Load = (&'static str, usize, usize);

const LOADS: [Load; 3] = [
    ("64-byte messages, one at a time", 64, 1),
    ("64-byte messages, 32 in flight", 64, 32),
    ("64 KiB messages, 4 in flight", 64 * 1024, 4),
];

pub fn run() {
    for load @ (name, ..) in LOADS {
        let probe = |threads, listeners| -> Probe<'_> {
            Box::new(move || (1e9 / rate(load, threads, listeners).expect("the load runs")).into())
        };
        let baselines = [("One thread", probe(1, 1)), ("A listener for each", probe(2, 2))];
        compare(&format!("Two threads: {name}"), Unit::Rate, probe(2, 1), &baselines);
    }
}

/// Returns the messages a second of all threads together.
fn rate((_, len, depth): Load, threads: usize, listeners: usize) -> Result<f64> {
    let options = ConnectionOptions::new().device(Device::open(Device::SOFT)?);
    let options = options.max_message_size(len).receive_depth(2 * depth);
    let accepting = runtime();
    let bind = |_| RequestListener::bind_with("127.0.0.1:0", &options);
    let listeners = accepting.block_on(try_join_all((0..listeners).map(bind)))?;
    let mut workers = Vec::new();
    for listener in listeners.iter().cycle().take(threads) {
        let (runtime, mut pairs) = (runtime(), Vec::new());
        for _ in 0..CONNECTIONS_PER_THREAD {
            pairs.push(connect(&accepting, listener, &runtime, &options)?);
        }
        workers.push((runtime, pairs));
    }
    let start = Barrier::new(threads);
    std::thread::scope(|scope| {
        let spawn = |(runtime, pairs): (Runtime, Vec<_>)| {
            let start = &start;
            scope.spawn(move || {
                start.wait();
                let each = pairs.into_iter().map(|pair| exchange(pair, len, depth));
                Ok(runtime.block_on(try_join_all(each))?.iter().sum::<f64>())
            })
        };
        let threads: Vec<_> = workers.into_iter().map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().expect("a thread's result")).sum()
    })
}

/// Makes both ends of a connection on `runtime`, through a listener that is on `accepting`.
fn connect(
    accepting: &Runtime,
    listener: &RequestListener,
    runtime: &Runtime,
    options: &ConnectionOptions,
) -> Result<(Connection, Connection)> {
    std::thread::scope(|scope| {
        let (found, request) = tokio::sync::oneshot::channel();
        scope.spawn(|| drop(found.send(accepting.block_on(listener.next()))));
        let client = Connection::connect_with(listener.local_addr(), options);
        let server = async { request.await.expect("a request")?.accept(options).await };
        runtime.block_on(async { tokio::try_join!(client, server) })
    })
}

/// Sends from the client to the server for one period, and returns the messages a second.
async fn exchange(
    (client, server): (Connection, Connection),
    len: usize,
    depth: usize,
) -> Result<f64> {
    tokio::spawn(async move { while let Ok(Some(_)) = server.recv().await {} });
    let (client, start) = (Arc::new(client), Instant::now());
    let sender = |_| {
        let client = client.clone();
        tokio::spawn(async move {
            let (mut message, mut sent) = (client.domain().allocate(len)?, 0_u32);
            while !sent.is_multiple_of(16) || start.elapsed() < PERIOD {
                message = client.send(message).await?;
                sent += 1;
            }
            Ok(sent)
        })
    };
    let sent = try_join_all((0..depth).map(sender)).await.expect("no task panics");
    Ok(f64::from(sent.into_iter().sum::<Result<u32>>()?) / start.elapsed().as_secs_f64())
}
