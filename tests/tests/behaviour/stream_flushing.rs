//! Flushed bytes reach the peer with no more help from the writer's task, thread or runtime.

use std::net::SocketAddr;
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::Duration;

use rdma_async::{ByteStream, ConnectionOptions, StreamListener};
use rdma_tests::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::{Builder, Runtime};

/// Few bytes, and more than the peer's window of 512 KiB, which need its credits.
const LENGTHS: [usize; 2] = [100, 700_000];
/// Turns a hang into a failure.
const HANG: Duration = Duration::from_secs(60);

fn stream_options() -> ConnectionOptions {
    ConnectionOptions::for_streams().device(device())
}

/// With one worker, a task that blocks stops the whole of a multi-thread runtime too.
fn both_runtimes(workers: usize) -> [Runtime; 2] {
    [runtime(), Builder::new_multi_thread().worker_threads(workers).enable_all().build().unwrap()]
}

/// Serves one stream on a thread and a runtime of its own.
fn peer<T: Send + 'static>(
    serve: impl AsyncFnOnce(ByteStream) -> T + Send + 'static,
) -> (SocketAddr, JoinHandle<T>) {
    let (bound, address) = mpsc::channel();
    let thread = std::thread::spawn(move || {
        run(async {
            let listener = StreamListener::bind_with((host(), 0), &stream_options()).await.unwrap();
            bound.send(listener.local_addr()).unwrap();
            serve(listener.accept().await.unwrap()).await
        })
    });
    (address.recv().unwrap(), thread)
}

async fn connect(address: SocketAddr) -> ByteStream {
    ByteStream::connect_with(address, &stream_options()).await.unwrap()
}

async fn write_and_flush(stream: &mut ByteStream, len: usize) {
    stream.write_all(&pattern(len, len)).await.unwrap();
    stream.flush().await.unwrap();
}

#[test]
fn flushed_bytes_arrive_while_the_writer_blocks_its_runtime() {
    for runtime in both_runtimes(1) {
        let (arrived, arrivals) = mpsc::channel();
        let lengths = || LENGTHS.into_iter().chain([1, 2, 3]);
        let (address, peer) = peer(async move |mut stream| {
            for len in lengths() {
                let mut received = vec![0; len];
                stream.read_exact(&mut received).await.unwrap();
                arrived.send(received).unwrap();
            }
            assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
            arrived.send(vec![]).unwrap();
        });
        let writer = runtime.spawn(async move {
            let mut stream = connect(address).await;
            for len in lengths() {
                write_and_flush(&mut stream, len).await;
                assert!(arrivals.recv_timeout(HANG).unwrap() == pattern(len, len));
            }
            drop(stream);
            arrivals.recv_timeout(HANG).expect("the end of the stream did not arrive");
        });
        runtime.block_on(writer).unwrap();
        peer.join().unwrap();
    }
}

/// This is what a return from `#[tokio::main]` does: the stream is dropped, and then the runtime.
#[test]
fn a_program_that_ends_delivers_what_it_wrote_to_a_slow_reader() {
    for len in LENGTHS {
        for runtime in both_runtimes(3) {
            let (address, peer) = peer(async |mut stream| {
                tokio::time::sleep(Duration::from_millis(100)).await;
                let mut received = Vec::new();
                stream.read_to_end(&mut received).await.map(|_| received)
            });
            runtime.block_on(async { write_and_flush(&mut connect(address).await, len).await });
            drop(runtime);
            assert!(peer.join().unwrap().unwrap() == pattern(len, len));
        }
    }
}

#[test]
fn a_stream_that_outlives_its_runtime_delivers_what_was_flushed_and_then_an_error() {
    let len = LENGTHS[1];
    for runtime in both_runtimes(3) {
        let (address, peer) = peer(async |mut stream| {
            tokio::time::sleep(Duration::from_millis(100)).await;
            let mut received = Vec::new();
            stream.read_to_end(&mut received).await.unwrap_err();
            received
        });
        let mut stream = runtime.block_on(connect(address));
        runtime.block_on(write_and_flush(&mut stream, len));
        drop(runtime);
        assert!(peer.join().unwrap() == pattern(len, len));
    }
}

#[test]
fn a_peer_that_never_reads_does_not_keep_a_program_from_ending() {
    let (ended, until_ended) = tokio::sync::oneshot::channel::<()>();
    let (address, peer) = peer(async |mut stream| {
        let _ = until_ended.await;
        stream.read_to_end(&mut Vec::new()).await.unwrap_err()
    });
    run(async { write_and_flush(&mut connect(address).await, LENGTHS[1]).await });
    drop(ended);
    assert_eq!(peer.join().unwrap().kind(), std::io::ErrorKind::ConnectionReset);
}
