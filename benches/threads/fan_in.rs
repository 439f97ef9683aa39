//! Many byte streams into one receiving thread, beside tokio's TCP.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rdma_async::{ByteStream, StreamListener};
use rdma_benches::table::{Probe, Sample, Unit, compare};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::runtime;

const STREAMS: usize = 32;
const CHUNK: usize = 64 * 1024;
const WARM_UP: Duration = Duration::from_millis(150);
const PERIOD: Duration = Duration::from_millis(300);
const LOOPBACK: &str = "127.0.0.1:0";

pub fn run() {
    for (name, threads) in [("one thread", 1), ("a thread each", STREAMS)] {
        let ours: Probe<'_> = Box::new(|| measure::<ByteStream>(threads));
        let tcp: Probe<'_> = Box::new(|| measure::<TcpStream>(threads));
        let case = format!("{STREAMS} streams into one receiver, from {name}");
        compare(&case, Unit::Bytes(1), ours, &[("TCP", tcp)]);
    }
}

trait Transport: AsyncRead + AsyncWrite + Send + Unpin + Sized + 'static {
    /// An address, and the function that accepts a stream there.
    async fn listen() -> (SocketAddr, impl AsyncFn() -> Self);
    async fn connect(address: SocketAddr) -> Self;
}

impl Transport for ByteStream {
    async fn listen() -> (SocketAddr, impl AsyncFn() -> Self) {
        let listener = StreamListener::bind(LOOPBACK).await.unwrap();
        (listener.local_addr(), async move || listener.accept().await.unwrap())
    }

    async fn connect(address: SocketAddr) -> Self {
        ByteStream::connect(address).await.unwrap()
    }
}

impl Transport for TcpStream {
    async fn listen() -> (SocketAddr, impl AsyncFn() -> Self) {
        let listener = TcpListener::bind(LOOPBACK).await.unwrap();
        (listener.local_addr().unwrap(), async move || listener.accept().await.unwrap().0)
    }

    async fn connect(address: SocketAddr) -> Self {
        TcpStream::connect(address).await.unwrap()
    }
}

/// The time for each byte that is received, while `threads` share the sending.
fn measure<T: Transport>(threads: usize) -> Sample {
    let (receiver, received) = (runtime(), Arc::new(AtomicU64::new(0)));
    let (address, accept) = receiver.block_on(T::listen());
    std::thread::scope(|scope| {
        // The senders start at this channel's first message, and stop when it closes.
        let (start, started) = watch::channel(());
        for _ in 0..threads {
            let started = started.clone();
            scope.spawn(move || runtime().block_on(send::<T>(address, STREAMS / threads, started)));
        }
        receiver.block_on(async {
            for _ in 0..STREAMS {
                tokio::spawn(drain(accept().await, received.clone()));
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
    let streams = futures::future::join_all((0..count).map(|_| T::connect(address))).await;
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
