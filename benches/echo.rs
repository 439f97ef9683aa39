//! Echo on loopback, over the embedded provider and over tokio's TCP: the round trip of 64 bytes,
//! and the throughput of 64 KiB messages. Client and server share a thread, or have one each.
//! Ours is measured with messages and with calls. `RDMA_SHARED_MEMORY` chooses its link.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, Throughput};
use futures::stream::{self, StreamExt};
use rdma_async::{Connection, ConnectionOptions, Listener};
use rdma_rpc::{Bytes, Client, Request};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;

const SMALL: usize = 64;
const LARGE: usize = 64 * 1024;
const IN_FLIGHT: usize = 8;
const LOOPBACK: &str = "127.0.0.1:0";

/// What is compared. Both transports keep their default settings, but for the message size and
/// `TCP_NODELAY`.
trait Transport: Sized {
    /// An address, and the future that echoes for one client there.
    async fn listen() -> (SocketAddr, impl Future<Output = ()> + Send + 'static);
    async fn connect(address: SocketAddr) -> Self;
    async fn round_trips(&mut self, count: u64);
    async fn stream(&mut self, count: u64);
}

fn options() -> ConnectionOptions {
    ConnectionOptions::new().max_message_size(LARGE)
}

impl Transport for Connection {
    async fn listen() -> (SocketAddr, impl Future<Output = ()> + Send + 'static) {
        let listener = Listener::bind_with(LOOPBACK, &options()).await.unwrap();
        (listener.local_addr(), async move {
            let connection = listener.accept().await.unwrap();
            while let Ok(Some(message)) = connection.recv().await
                && connection.send(message).await.is_ok()
            {}
        })
    }

    async fn connect(address: SocketAddr) -> Self {
        Connection::connect_with(address, &options()).await.unwrap()
    }

    async fn round_trips(&mut self, count: u64) {
        for _ in 0..count {
            self.send_slice(&[7; SMALL]).await.unwrap();
            assert_eq!(self.recv().await.unwrap().unwrap().len(), SMALL);
        }
    }

    async fn stream(&mut self, count: u64) {
        let sending = stream::iter(0..count).for_each_concurrent(IN_FLIGHT, |_| async {
            let mut message = self.buffer().await.unwrap();
            message.set_len(LARGE).unwrap();
            self.send(message).await.unwrap();
        });
        let receiving = stream::iter(0..count).for_each(|_| async {
            assert_eq!(self.recv().await.unwrap().unwrap().len(), LARGE);
        });
        tokio::join!(sending, receiving);
    }
}

impl Transport for Client {
    async fn listen() -> (SocketAddr, impl Future<Output = ()> + Send + 'static) {
        let listener = Listener::bind(LOOPBACK).await.unwrap();
        (listener.local_addr(), async move {
            let echo = async |call: Request| Ok::<_, Infallible>(call.into_body());
            let connection = listener.accept().await.unwrap();
            rdma_rpc::serve_connection(connection, tower::service_fn(echo)).await.unwrap();
        })
    }

    async fn connect(address: SocketAddr) -> Self {
        Client::new(address.to_string())
    }

    async fn round_trips(&mut self, count: u64) {
        for _ in 0..count {
            assert_eq!(self.call(0, Bytes::from_static(&[7; SMALL])).await.unwrap().len(), SMALL);
        }
    }

    async fn stream(&mut self, count: u64) {
        let body = Bytes::from(vec![7; LARGE]);
        let call = async |_| assert_eq!(self.call(0, body.clone()).await.unwrap().len(), LARGE);
        stream::iter(0..count).for_each_concurrent(IN_FLIGHT, call).await;
    }
}

impl Transport for TcpStream {
    async fn listen() -> (SocketAddr, impl Future<Output = ()> + Send + 'static) {
        let listener = TcpListener::bind(LOOPBACK).await.unwrap();
        (listener.local_addr().unwrap(), async move {
            let (mut stream, _) = listener.accept().await.unwrap();
            stream.set_nodelay(true).unwrap();
            let mut buffer = vec![0; LARGE];
            while let Ok(len @ 1..) = stream.read(&mut buffer).await
                && stream.write_all(&buffer[..len]).await.is_ok()
            {}
        })
    }

    async fn connect(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        stream
    }

    async fn round_trips(&mut self, count: u64) {
        // Room to spare, so that tokio sees a short read and makes no second, empty one.
        let mut reply = [0; 2 * SMALL];
        for _ in 0..count {
            self.write_all(&[7; SMALL]).await.unwrap();
            assert_eq!(self.read(&mut reply).await.unwrap(), SMALL);
        }
    }

    async fn stream(&mut self, count: u64) {
        let (mut reader, mut writer) = self.split();
        let (message, mut reply) = (vec![7; LARGE], vec![0; LARGE]);
        let sending = async {
            for _ in 0..count {
                writer.write_all(&message).await.unwrap();
            }
        };
        let receiving = async {
            for _ in 0..count {
                reader.read_exact(&mut reply).await.unwrap();
            }
        };
        tokio::join!(sending, receiving);
    }
}

fn runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

fn measure<T: Transport>(threads: usize, size: usize, count: u64) -> Duration {
    let (near, far) = (runtime(), (threads == 2).then(runtime));
    let (address, server) = far.as_ref().unwrap_or(&near).block_on(T::listen());
    let far_thread = match far {
        Some(far) => Some(std::thread::spawn(move || far.block_on(server))),
        None => {
            near.spawn(server);
            None
        }
    };
    let elapsed = near.block_on(async {
        let mut client = T::connect(address).await;
        client.round_trips(1).await;
        let start = Instant::now();
        if size == SMALL {
            client.round_trips(count).await
        } else {
            client.stream(count).await
        }
        start.elapsed()
    });
    // A client of calls has its connection in a task, and the server waits for that to close.
    drop(near);
    far_thread.into_iter().for_each(|thread| thread.join().unwrap());
    elapsed
}

fn main() {
    let mut criterion = Criterion::default().sample_size(20).configure_from_args();
    let link = rdma_benches::local_link();
    let contenders: [(_, fn(_, _, _) -> _); _] = [
        ("tcp".to_owned(), measure::<TcpStream>),
        (format!("messages over {link}"), measure::<Connection>),
        (format!("calls over {link}"), measure::<Client>),
    ];
    for (name, size) in [("round trip, 64 B", SMALL), ("throughput, 64 KiB", LARGE)] {
        let mut group = criterion.benchmark_group(name);
        group.throughput(Throughput::BytesDecimal(size as u64));
        for (threads, layout) in [(1, "one thread"), (2, "two threads")] {
            for (contender, measure) in &contenders {
                group.bench_function(BenchmarkId::new(contender, layout), |bencher| {
                    bencher.iter_custom(|count| measure(threads, size, count));
                });
            }
        }
        group.finish();
    }
    criterion.final_summary();
}
