//! Servers, clients and hand-driven peers.

use std::fmt::Debug;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rdma_async::{Connection, ProtectionDomain, RemoteRegion};
use rdma_rpc::{
    Body, CallLimits, Client, ClientOptions, Error, ErrorKind, Metrics, Request, RequestBody,
    Serve, serve,
};
use rdma_tests::*;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tower::{BoxError, Service, service_fn};

/// A server in this process. Dropping it makes it drain.
pub struct Server {
    pub address: SocketAddr,
    pub metrics: Metrics,
    pub task: JoinHandle<rdma_rpc::Result<()>>,
    stop: oneshot::Sender<()>,
}

impl Server {
    /// A server of `calls::handle`.
    pub async fn new() -> Self {
        Self::of(service_fn(calls::handle)).await
    }

    pub async fn with_limits(limits: CallLimits) -> Self {
        Self::with(service_fn(calls::handle), |server| server.limits(limits)).await
    }

    pub async fn of<S: TestService<B>, B: RequestBody>(service: S) -> Self {
        Self::with(service, |server| server).await
    }

    pub async fn with<S: TestService<B>, B: RequestBody>(
        service: S,
        configure: impl FnOnce(Serve<S, B>) -> Serve<S, B>,
    ) -> Self {
        let listener = listener(&options()).await;
        Self::start(listener.local_addr(), configure(serve(listener, service)))
    }

    pub fn start<S: TestService<B>, B: RequestBody>(
        address: SocketAddr,
        server: Serve<S, B>,
    ) -> Self {
        let ((stop, stopped), metrics) = (oneshot::channel(), server.metrics());
        let task = tokio::spawn(server.with_graceful_shutdown(stopped).into_future());
        Self { address, metrics, task, stop }
    }

    pub fn client(&self) -> Client {
        client_with(self.address, CallLimits::new())
    }

    pub async fn drain(self) {
        drop(self.stop);
        self.task.await.unwrap().unwrap();
    }
}

/// What `serve` asks of a service.
pub trait TestService<B>:
    Service<Request<B>, Response: Into<Body>, Error: Into<BoxError>, Future: Send>
    + Clone
    + Send
    + 'static
{
}

impl<S, B> TestService<B> for S where
    S: Service<Request<B>, Response: Into<Body>, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + 'static
{
}

/// A `call-peer` process, which is killed when this is dropped.
pub struct Process {
    pub address: SocketAddr,
    pub child: Child,
}

impl Process {
    pub async fn start(address: SocketAddr) -> Self {
        let start = move || {
            let mut command = Command::new(env!("CARGO_BIN_EXE_call-peer"));
            command.arg(address.to_string()).stdin(Stdio::piped()).stdout(Stdio::piped());
            let mut process = Self { address, child: command.spawn().unwrap() };
            let output = BufReader::new(process.child.stdout.take().unwrap());
            process.address = output.lines().next().unwrap().unwrap().parse().unwrap();
            process
        };
        tokio::task::spawn_blocking(start).await.unwrap()
    }

    /// Has it drain, and waits until it has exited with nothing left held.
    pub async fn drain(mut self) {
        let exited = tokio::task::spawn_blocking(move || self.child.wait().unwrap());
        assert!(exited.await.unwrap().success());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn client_options() -> ClientOptions {
    ClientOptions::new().connection(options())
}

pub fn client_with(address: SocketAddr, limits: CallLimits) -> Client {
    Client::with_options(address, client_options().limits(limits)).unwrap()
}

/// The domain of every connection here.
pub fn domain() -> ProtectionDomain {
    ProtectionDomain::shared(&device()).unwrap()
}

pub async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// Waits until no call is in flight and no byte is held.
pub async fn until_idle(metrics: &Metrics) {
    until(|| metrics.in_flight() == 0 && metrics.bytes_held() == 0).await;
}

/// Gives something that must not happen the time to.
pub async fn pause() {
    tokio::time::sleep(Duration::from_millis(100)).await;
}

/// Asserts that `result` is an error of `kind` whose text has `words`, and returns it.
#[track_caller]
pub fn failure<T: Debug>(result: Result<T, Error>, kind: ErrorKind, words: &str) -> Error {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    error
}

/// The wire format, written from the manual and with none of the library's code.
pub mod wire {
    use super::*;

    pub const CALL: u8 = 1;
    pub const REPLY: u8 = 2;
    pub const STATUS: u8 = 3;
    pub const CANCEL: u8 = 4;
    pub const RELEASE: u8 = 5;

    pub fn hello(is_server: bool) -> Vec<u8> {
        let limits = [8192_u32, 256, 64 << 20, 0, 256 << 20].map(u32::to_be_bytes);
        [b"rdma-rpc", &[is_server.into(), 1, 1, 0][..], limits.as_flattened()].concat()
    }

    pub fn frame(kind: u8, flags: u8, id: u16, rest: &[u8]) -> Vec<u8> {
        [&[kind, flags][..], &id.to_be_bytes(), &(rest.len() as u32).to_be_bytes(), rest].concat()
    }

    pub fn call(id: u16, method: u32, body: &[u8]) -> Vec<u8> {
        frame(CALL, 0, id, &[&method.to_be_bytes()[..], &[0; 8], body].concat())
    }

    pub fn remote_call(id: u16, method: u32, body: RemoteRegion) -> Vec<u8> {
        frame(CALL, 1, id, &[&method.to_be_bytes()[..], &[0; 8], &body.to_bytes()].concat())
    }

    /// The kind, the id and the rest of each frame in the peer's next message.
    pub async fn frames(connection: &Connection) -> Vec<(u8, u16, Vec<u8>)> {
        let (message, mut frames) = (message(connection).await, Vec::new());
        let mut rest = &*message;
        while let Some((&[kind, _, high, low, ref len @ ..], after)) = rest.split_first_chunk::<8>()
        {
            let (fields, after) = after.split_at(u32::from_be_bytes(*len) as usize);
            frames.push((kind, u16::from_be_bytes([high, low]), fields.to_vec()));
            rest = after;
        }
        frames
    }

    /// A client that has exchanged hellos.
    pub async fn connect(address: SocketAddr) -> Connection {
        let connection = Connection::connect_with(address, &options()).await.unwrap();
        connection.send_slice(&hello(false)).await.unwrap();
        assert_eq!(message(&connection).await[..12], hello(true)[..12]);
        connection
    }

    /// A server's end that has exchanged hellos.
    pub async fn accept(listener: &rdma_async::Listener) -> Connection {
        let connection = listener.accept().await.unwrap();
        assert_eq!(*message(&connection).await, *hello(false));
        connection.send_slice(&hello(true)).await.unwrap();
        connection
    }

    pub async fn until_closed(connection: &Connection) {
        while let Ok(Some(_)) = connection.recv().await {}
    }
}
