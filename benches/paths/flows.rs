//! Bulk flows over the relay, and the rate at which each arrives.

use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::sync::Barrier;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures::future::join_all;
use rdma_async::{ByteStream, ConnectionOptions, Device, StreamListener};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use crate::hosts::{self, SERVER};
use crate::relay::Link;

const CHUNK: usize = 32 * 1024;
const FIRST_PORT: u16 = 7000;

#[derive(Clone, Copy)]
pub enum Flow {
    Ours,
    /// With this congestion control.
    Tcp(&'static str),
}

pub struct Outcome {
    /// In MB/s, for each flow.
    pub rates: Vec<f64>,
    /// The share of our packets that were sent again, from the start on.
    pub retransmitted: f64,
}

/// A byte stream with the window that the manual asks for.
fn options(link: Link) -> ConnectionOptions {
    let window = (4 * link.bandwidth_delay()).div_ceil(CHUNK).max(16);
    let options = ConnectionOptions::for_streams().device(soft());
    options.receive_depth(window + 4).send_depth(window + 4).max_held_buffers(window)
}

fn soft() -> Device {
    Device::open(Device::SOFT).unwrap()
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

/// Runs the flows together, and measures for `time` once they have had 20 round trips, and at least
/// a second, to start.
pub fn measure(link: Link, flows: &[Flow], time: Duration) -> Outcome {
    let time = if rdma_benches::is_quick() { time / 30 } else { time };
    let received = Vec::from_iter(flows.iter().map(|_| AtomicU64::new(0)));
    let (ready, finished) = (Barrier::new(2), [Notify::new(), Notify::new()]);
    let read = || Vec::from_iter(received.iter().map(|bytes| bytes.load(Relaxed) as f64));
    let retransmissions = || soft().counters().retransmissions().unwrap_or(0) as f64;
    let near = || {
        ready.wait();
        block_on(async {
            let senders = (0..).zip(flows).map(|(at, &flow)| send(link, at, flow, &finished[0]));
            let timing = async {
                let earlier = retransmissions();
                sleep((20 * link.round_trip).max(Duration::from_secs(1))).await;
                let (start, before) = (Instant::now(), read());
                sleep(time).await;
                let (seconds, after) = (start.elapsed().as_secs_f64(), read());
                let retransmitted =
                    (retransmissions() - earlier) * 1024.0 / after.iter().sum::<f64>();
                finished.iter().for_each(Notify::notify_waiters);
                let rates = after.iter().zip(before).map(|(to, from)| (to - from) / seconds / 1e6);
                Outcome { rates: rates.collect(), retransmitted }
            };
            tokio::join!(join_all(senders), timing).1
        })
    };
    let far = || {
        block_on(async {
            let receivers = (0..).zip(flows).zip(&received);
            let receivers = receivers.map(|((at, &flow), count)| (at, flow, count));
            let listener =
                StreamListener::bind_with((SERVER, FIRST_PORT), &options(link)).await.unwrap();
            let receivers = join_all(receivers.map(|(at, flow, count)| {
                let (listener, received) = (&listener, &received);
                async move {
                    if let Flow::Tcp(_) = flow {
                        let listener = TcpListener::bind(tcp_address(at)).await.unwrap();
                        return drain(listener.accept().await.unwrap().0, count).await;
                    }
                    // Ours share one listener, and are told apart by their address.
                    let stream = listener.accept().await.unwrap();
                    let is_sender = |&at: &u8| stream.peer_addr().ip() == hosts::client(at);
                    let at = (0..hosts::CLIENTS).find(is_sender).unwrap();
                    drain(stream, &received[usize::from(at)]).await;
                }
            }));
            let started = async {
                let finished = finished[1].notified();
                ready.wait();
                finished.await;
            };
            tokio::select! {
                biased;
                _ = async { (receivers.await, std::future::pending::<()>().await) } => {}
                () = started => {}
            }
        })
    };
    hosts::run(link, near, far)
}

fn tcp_address(index: u8) -> SocketAddr {
    (SERVER, FIRST_PORT + 1 + u16::from(index)).into()
}

async fn send(link: Link, index: u8, flow: Flow, finished: &Notify) {
    let finished = finished.notified();
    match flow {
        Flow::Ours => {
            let options = options(link).local_address(hosts::client(index));
            let mut stream =
                ByteStream::connect_with((SERVER, FIRST_PORT), &options).await.unwrap();
            fill(&mut stream, finished).await;
            stream.abort();
        }
        Flow::Tcp(algorithm) => {
            let socket = TcpSocket::new_v4().unwrap();
            rustix::net::sockopt::set_tcp_congestion(&socket, algorithm).unwrap();
            fill(&mut socket.connect(tcp_address(index)).await.unwrap(), finished).await;
        }
    }
}

async fn fill(stream: &mut (impl AsyncWrite + Unpin), finished: impl Future<Output = ()>) {
    let chunk = vec![7; CHUNK];
    let writing = async {
        loop {
            stream.write_all(&chunk).await.unwrap();
        }
    };
    tokio::select! {
        biased;
        () = finished => {}
        () = writing => {}
    }
}

async fn drain(mut stream: impl AsyncRead + Unpin, count: &AtomicU64) {
    let mut buffer = vec![0; 2 * CHUNK];
    while let Ok(len @ 1..) = stream.read(&mut buffer).await {
        count.fetch_add(len as u64, Relaxed);
    }
}

/// The MB/s of `rdmactl copy`, with no flags, for a file of `len` bytes.
pub fn copy(link: Link, len: u64) -> f64 {
    let folder = std::env::temp_dir().join(format!("rdma-paths-{}", std::process::id()));
    std::fs::create_dir(&folder).unwrap();
    std::fs::File::create(folder.join("from")).and_then(|file| file.set_len(len)).unwrap();
    let rdmactl = |arguments: &[&str]| {
        let mut command = Command::new("rdmactl");
        command.args(["copy", "--json"]).args(arguments).env("RDMA_DEVICE", "soft");
        command.current_dir(&folder).stderr(Stdio::null()).output().expect("rdmactl is on the PATH")
    };
    let address = format!("{SERVER}:{FIRST_PORT}");
    let near = || {
        std::thread::sleep(Duration::from_millis(300));
        rdmactl(&["from", &address])
    };
    let output =
        hosts::run(link, near, || drop(rdmactl(&["--listen", &address, "--output", "to"])));
    std::fs::remove_dir_all(&folder).unwrap();
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    len as f64 / report["seconds"].as_f64().unwrap() / 1e6
}
