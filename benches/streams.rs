//! Libraries that flush after every message, `Framed`, hyper and tonic, on a byte stream and on
//! tokio's TCP with `TCP_NODELAY`. Each end has a thread of its own, unless a case says otherwise.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use futures::{SinkExt, StreamExt};
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rdma_async::ByteStream;
use rdma_benches::cpu_time;
use rdma_benches::table::{Probe, Sample, Unit, compare, heading};
use rdma_benches::transport::{LOOPBACK, Transport};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};
use tokio_util::codec::{Framed, LengthDelimitedCodec};
use tonic_prost::ProstCodec;

type Error = Box<dyn std::error::Error + Send + Sync>;

const MESSAGE: &[u8] = &[7; 64];
const WARM_UP: Duration = Duration::from_millis(30);
const MEASURED: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
enum Case {
    /// `Framed::send` in a loop, to a peer that only reads.
    Framed,
    /// HTTP/1.1 requests, one after another.
    Hyper,
    /// Unary calls on one connection, from so many callers at once.
    Tonic(usize),
}

fn main() {
    heading();
    for (name, case, unit, shares_runtime) in [
        ("tonic, one call at a time", Case::Tonic(1), Unit::Time, false),
        ("tonic, 16 calls in flight", Case::Tonic(16), Unit::Rate, false),
        ("The same, on one multi-thread runtime", Case::Tonic(16), Unit::Rate, true),
        ("hyper, one HTTP/1.1 request at a time", Case::Hyper, Unit::Time, false),
        ("`Framed::send` of 64 bytes", Case::Framed, Unit::Rate, false),
    ] {
        let tcp = ("TCP", probe::<TcpStream>(case, shares_runtime));
        compare(name, unit, probe::<ByteStream>(case, shares_runtime), &[tcp]);
    }
}

fn probe<T: Transport>(case: Case, shares_runtime: bool) -> Probe<'static> {
    let current_thread = || Builder::new_current_thread().enable_all().build();
    let measure = move || {
        if shares_runtime {
            let shared = Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
            return run::<T>(case, &shared, &shared);
        }
        run::<T>(case, &current_thread()?, &current_thread()?)
    };
    Box::new(move || measure().expect("the case runs"))
}

fn run<T: Transport>(case: Case, server: &Runtime, client: &Runtime) -> Result<Sample, Error> {
    let (address, listener) = server.block_on(T::listen(LOOPBACK))?;
    let (finished, until_finished) = tokio::sync::oneshot::channel::<()>();
    server.spawn(async move { serve(case, T::accept(&listener).await?).await });
    std::thread::scope(|scope| {
        scope.spawn(|| server.block_on(until_finished));
        let measuring = async move { drive(case, T::connect(address).await?).await };
        let sample = client.block_on(client.spawn(measuring));
        drop(finished);
        sample?
    })
}

async fn serve(case: Case, stream: impl Transport) -> Result<(), Error> {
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

/// Repeats an operation, which is a block of code, and evaluates to its [`Sample`].
macro_rules! measure {
    ($operation:block) => {{
        let mut sample = Sample::from(0.0);
        for period in [WARM_UP, MEASURED] {
            let (start, cpu, mut count) = (Instant::now(), cpu_time(std::process::id()), 0_u32);
            // Reading the clock for every operation would cost as much as a `Framed::send`.
            while count % 16 != 0 || start.elapsed() < period {
                $operation
                count += 1;
            }
            let cpu = cpu_time(std::process::id()) - cpu;
            sample = Sample::of(count.into(), start.elapsed(), Some(cpu));
        }
        sample
    }};
}

async fn drive(case: Case, stream: impl Transport) -> Result<Sample, Error> {
    let message = Bytes::from_static(MESSAGE);
    match case {
        Case::Framed => {
            let mut frames = Framed::new(stream, LengthDelimitedCodec::new());
            Ok(measure!({ frames.send(message.clone()).await? }))
        }
        Case::Hyper => {
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            Ok(measure!({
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
            let each = try_join_all((0..callers).map(|_| call(channel.clone()))).await?;
            let together = 1.0 / each.iter().map(|sample| 1.0 / sample.time).sum::<f64>();
            Ok(if callers == 1 { each[0] } else { together.into() })
        }
    }
}

async fn call(channel: tonic::transport::Channel) -> Result<Sample, Error> {
    let mut grpc = tonic::client::Grpc::new(channel);
    Ok(measure!({
        grpc.ready().await?;
        let (request, codec) = (tonic::Request::new(MESSAGE.to_vec()), ProstCodec::default());
        let path = hyper::http::uri::PathAndQuery::from_static("/bench.Echo/Echo");
        let reply: tonic::Response<Vec<u8>> = grpc.unary(request, path, codec).await?;
        assert_eq!(reply.into_inner(), MESSAGE);
    }))
}
