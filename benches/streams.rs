//! The rates of libraries that flush a byte stream after every message: `Framed`, hyper and tonic.
//!
//! It prints one line for each case and runtime: the name, a tab, and operations a second.
//! `benches/streams-against` builds this same file on an earlier revision and compares the two.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use futures::{SinkExt, StreamExt};
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rdma_async::{ByteStream, StreamListener};
use tokio::runtime::{Builder, Runtime};
use tokio_util::codec::{Framed, LengthDelimitedCodec};
use tonic_prost::ProstCodec;

type Error = Box<dyn std::error::Error + Send + Sync>;

const MESSAGE: &[u8] = &[7; 64];
const WARM_UP: Duration = Duration::from_millis(30);
const MEASURED: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug)]
enum Case {
    /// `Framed::send` in a loop, to a peer that only reads.
    Framed,
    /// HTTP/1.1 requests, one after another.
    Hyper,
    /// Unary calls on one connection, from so many callers at once.
    Tonic(usize),
}

fn main() -> Result<(), Error> {
    for case in [Case::Framed, Case::Hyper, Case::Tonic(1), Case::Tonic(16)] {
        let separate = [current_thread()?, current_thread()?];
        println!("{case:?}, a thread for each end\t{:.0}", run(case, &separate[0], &separate[1])?);
        let shared = Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        println!("{case:?}, one multi-thread runtime\t{:.0}", run(case, &shared, &shared)?);
    }
    Ok(())
}

fn current_thread() -> std::io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

fn run(case: Case, server: &Runtime, client: &Runtime) -> Result<f64, Error> {
    let listener = server.block_on(StreamListener::bind("127.0.0.1:0"))?;
    let address = listener.local_addr();
    let (finished, until_finished) = tokio::sync::oneshot::channel::<()>();
    server.spawn(async move { serve(case, listener.accept().await?).await });
    std::thread::scope(|scope| {
        scope.spawn(|| server.block_on(until_finished));
        let measuring = async move { drive(case, ByteStream::connect(address).await?).await };
        let rate = client.block_on(client.spawn(measuring));
        drop(finished);
        rate?
    })
}

async fn serve(case: Case, stream: ByteStream) -> Result<(), Error> {
    match case {
        Case::Framed => {
            let mut frames = Framed::new(stream, LengthDelimitedCodec::new());
            while frames.next().await.transpose()?.is_some() {}
        }
        Case::Hyper => {
            let echo = service_fn(async |request: hyper::Request<Incoming>| {
                Ok::<_, Infallible>(hyper::Response::new(request.into_body()))
            });
            http1::Builder::new().serve_connection(TokioIo::new(stream), echo).await?;
        }
        Case::Tonic(_) => {
            let echo = service_fn(async |request: hyper::Request<Incoming>| {
                let method = tower::service_fn(async |call: tonic::Request<Vec<u8>>| {
                    Ok(tonic::Response::new(call.into_inner()))
                });
                let mut grpc = tonic::server::Grpc::new(ProstCodec::<Vec<u8>, Vec<u8>>::default());
                Ok::<_, Infallible>(grpc.unary(method, request).await)
            });
            let http = http2::Builder::new(TokioExecutor::new());
            http.serve_connection(TokioIo::new(stream), echo).await?;
        }
    }
    Ok(())
}

/// Repeats an operation, which is a block of code, and evaluates to its rate.
macro_rules! rate {
    ($operation:block) => {{
        let mut rate = 0.0;
        for period in [WARM_UP, MEASURED] {
            let (start, mut count) = (Instant::now(), 0_u32);
            // Reading the clock for every operation would cost as much as a `Framed::send`.
            while count % 16 != 0 || start.elapsed() < period {
                $operation
                count += 1;
            }
            rate = f64::from(count) / start.elapsed().as_secs_f64();
        }
        rate
    }};
}

async fn drive(case: Case, stream: ByteStream) -> Result<f64, Error> {
    let message = Bytes::from_static(MESSAGE);
    match case {
        Case::Framed => {
            let mut frames = Framed::new(stream, LengthDelimitedCodec::new());
            Ok(rate!({ frames.send(message.clone()).await? }))
        }
        Case::Hyper => {
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            Ok(rate!({
                let request = hyper::Request::post("/").body(Full::new(message.clone()))?;
                sender.ready().await?;
                let reply = sender.send_request(request).await?.collect().await?;
                assert_eq!(reply.to_bytes(), MESSAGE);
            }))
        }
        Case::Tonic(callers) => {
            let mut stream = Some(TokioIo::new(stream));
            let connector = tower::service_fn(move |_| {
                std::future::ready(stream.take().ok_or("the connection was lost"))
            });
            let endpoint = tonic::transport::Endpoint::from_static("http://localhost");
            let channel = endpoint.connect_with_connector(connector).await?;
            let rates = try_join_all((0..callers).map(|_| call(channel.clone()))).await?;
            Ok(rates.iter().sum())
        }
    }
}

async fn call(channel: tonic::transport::Channel) -> Result<f64, Error> {
    let mut grpc = tonic::client::Grpc::new(channel);
    Ok(rate!({
        grpc.ready().await?;
        let (request, codec) = (tonic::Request::new(MESSAGE.to_vec()), ProstCodec::default());
        let path = hyper::http::uri::PathAndQuery::from_static("/bench.Echo/Echo");
        let reply: tonic::Response<Vec<u8>> = grpc.unary(request, path, codec).await?;
        assert_eq!(reply.into_inner(), MESSAGE);
    }))
}
