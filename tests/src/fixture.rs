//! Devices, connections and data for tests.

use std::fmt::Debug;
use std::net::IpAddr;
use std::time::Duration;

use rdma_async::{
    Buffer, CompletionQueue, CompletionQueueOptions, Connection, ConnectionOptions, Device, Error,
    ErrorKind, Listener, ProtectionDomain, Provider, QueuePair, QueuePairOptions, RemoteRegion,
    Wait,
};
use tokio::runtime::{Builder, Runtime};

/// Turns a hang into a failure. No test relies on it for anything else.
const HANG: Duration = Duration::from_secs(240);

/// The device under test.
pub fn device() -> Device {
    match std::env::var_os("RDMA_DEVICE") {
        Some(_) => Device::preferred().unwrap(),
        None => Device::open(Device::SOFT).unwrap(),
    }
}

/// An address at which the device can listen.
pub fn host() -> IpAddr {
    device().addresses().unwrap()[0]
}

/// `count`, or a fiftieth of it on the kernel's Soft-RoCE, which runs on an emulated CPU.
pub fn scaled(count: usize) -> usize {
    if device().provider() == Provider::Soft { count } else { count.div_ceil(50) }
}

/// The defaults, on the device under test.
pub fn options() -> ConnectionOptions {
    ConnectionOptions::new().device(device())
}

/// A current-thread runtime.
pub fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// Runs `test` on a current-thread runtime.
pub fn run<T>(test: impl Future<Output = T>) -> T {
    watched(|| runtime().block_on(test))
}

/// Runs `test` on a current-thread runtime, and again on a multi-thread one.
pub fn on_both_runtimes(test: impl AsyncFn()) {
    run(test());
    let runtime = Builder::new_multi_thread().worker_threads(3).enable_all().build().unwrap();
    watched(|| runtime.block_on(test()));
}

/// The watchdog is a thread, since a timer in the runtime could hide a lost wake-up.
fn watched<T>(test: impl FnOnce() -> T) -> T {
    let (_running, finished) = std::sync::mpsc::channel::<()>();
    let name = std::thread::current().name().unwrap_or("a test").to_owned();
    std::thread::spawn(move || {
        if finished.recv_timeout(HANG) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
            // Past the harness's capture, which would be lost with the process.
            let _ = std::io::Write::write_all(
                &mut std::io::stderr(),
                format!("{name} hangs\n").as_bytes(),
            );
            std::process::exit(1);
        }
    });
    test()
}

/// A listener on a free port.
pub async fn listener(options: &ConnectionOptions) -> Listener {
    Listener::bind_with((host(), 0), options).await.unwrap()
}

/// A client and its server.
pub async fn connections(options: &ConnectionOptions) -> (Connection, Connection) {
    let listener = listener(options).await;
    let client = Connection::connect_with(listener.local_addr(), options).await.unwrap();
    (client, listener.accept().await.unwrap())
}

/// Two queue pairs of one new domain and one new completion queue, connected by hand.
pub fn queue_pairs(options: &QueuePairOptions, wait: Wait) -> (QueuePair, QueuePair) {
    let sizes = CompletionQueueOptions::new().capacity(2 * options.room()).wait(wait);
    queue_pairs_on(&CompletionQueue::new(&device(), &sizes).unwrap(), options)
}

/// Two queue pairs of one new domain, connected by hand.
pub fn queue_pairs_on(
    queue: &CompletionQueue,
    options: &QueuePairOptions,
) -> (QueuePair, QueuePair) {
    let domain = ProtectionDomain::new(queue.device()).unwrap();
    let make = || QueuePair::with_queue(&domain, queue, options).unwrap();
    let (left, right) = (make(), make());
    left.connect(&right.endpoint().unwrap()).unwrap();
    right.connect(&left.endpoint().unwrap()).unwrap();
    (left, right)
}

/// Sends every message back, until the peer disconnects.
pub async fn echo(connection: Connection) {
    while let Some(message) = connection.recv().await.unwrap() {
        connection.send(message).await.unwrap();
    }
}

/// `len` bytes that depend on `seed`.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

/// A new buffer that holds `bytes`.
pub fn filled(domain: &ProtectionDomain, bytes: &[u8]) -> Buffer {
    let mut buffer = domain.allocate(bytes.len()).unwrap();
    buffer.copy_from_slice(bytes);
    buffer
}

/// The next message, which must come.
pub async fn message(connection: &Connection) -> Buffer {
    connection.recv().await.unwrap().expect("the peer disconnected")
}

/// Sends `region` to a peer that needs nothing more from this end. If the acknowledgement is lost,
/// the peer may disconnect before the message has been repeated, and the send then fails although it
/// has arrived.
pub async fn send_region(connection: &Connection, region: RemoteRegion) {
    if let Err(error) = connection.send_slice(&region.to_bytes()).await {
        assert_eq!(error.kind(), ErrorKind::Disconnected, "{error}");
    }
}

/// The region that the peer's next message describes.
pub async fn region(connection: &Connection) -> RemoteRegion {
    RemoteRegion::from_bytes(&message(connection).await).unwrap()
}

/// Asserts that `result` is an error of `kind` whose text has each of `words`.
#[track_caller]
pub fn assert_fails<T: Debug>(
    result: Result<T, impl Into<Error>>,
    kind: ErrorKind,
    words: &[&str],
) {
    let error = result.map_err(Into::into).unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "{word:?} is not in: {error}");
    }
}

/// Waits until `count` of the peer's rails are up.
pub async fn rails_up(peer: &rdma_async::Peer, count: usize) {
    let mut events = peer.events();
    while peer.rails().iter().filter(|rail| rail.is_up()).count() < count {
        futures::StreamExt::next(&mut events).await.expect("the peer has ended");
    }
}
