//! Many byte streams into one receiving thread, beside tokio's TCP.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use rdma_async::ByteStream;
use rdma_benches::table::{Probe, Sample, Unit, compare};
use rdma_benches::transport::{LOOPBACK, Transport};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;

use crate::runtime;

const STREAMS: usize = 32;
const CHUNK: usize = 64 * 1024;
const WARM_UP: Duration = Duration::from_millis(150);
const PERIOD: Duration = Duration::from_millis(300);

pub fn run() {
    for (name, threads) in [("one thread", 1), ("a thread each", STREAMS)] {
        let ours: Probe<'_> = Box::new(|| measure::<ByteStream>(threads));
        let tcp: Probe<'_> = Box::new(|| measure::<TcpStream>(threads));
        let case = format!("{STREAMS} streams into one receiver, from {name}");
        compare(&case, Unit::Bytes(1), ours, &[("TCP", tcp)]);
    }
}

/// The time for each byte that is received, while `threads` share the sending.
fn measure<T: Transport>(threads: usize) -> Sample {
    let (receiver, received) = (runtime(), Arc::new(AtomicU64::new(0)));
    let (address, listener) = receiver.block_on(T::listen(LOOPBACK)).unwrap();
    std::thread::scope(|scope| {
        // The senders start at this channel's first message, and stop when it closes.
        let (start, started) = watch::channel(());
        for _ in 0..threads {
            let started = started.clone();
            scope.spawn(move || runtime().block_on(send::<T>(address, STREAMS / threads, started)));
        }
        receiver.block_on(async {
            for _ in 0..STREAMS {
                tokio::spawn(drain(T::accept(&listener).await.unwrap(), received.clone()));
            }
            start.send_replace(());
            tokio::time::sleep(WARM_UP).await;
            let (since, before) = (Instant::now(), received.load(Relaxed));
            tokio::time::sleep(PERIOD).await;
            Sample::of((received.load(Relaxed) - before) as f64, since.elapsed(), None)
        })
    })
}

async fn send<T: Transport>(address: SocketAddr, count: usize, mut started: watch::Receiver<()>) {
    let streams = try_join_all((0..count).map(|_| T::connect(address))).await.unwrap();
    let _ = started.changed().await;
    for mut stream in streams {
        tokio::spawn(async move {
            let chunk = vec![7; CHUNK];
            while stream.write_all(&chunk).await.is_ok() {}
        });
    }
    let _ = started.changed().await;
}

async fn drain(mut stream: impl Transport, received: Arc<AtomicU64>) {
    let mut buffer = vec![0; CHUNK];
    while let Ok(len @ 1..) = stream.read(&mut buffer).await {
        received.fetch_add(len as u64, Relaxed);
    }
}
