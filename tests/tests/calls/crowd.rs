//! Many clients at once, with random sizes and cancellations.
//!
//! With `RDMA_TEST_SERVER=ADDRESS:PORT` they use the `call-peer` there, as the system suites do over
//! a link that loses packets.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures::future::{join_all, try_join_all};
use rdma_async::LocalMemory;
use rdma_rpc::{Body, CallLimits, Client, ErrorKind};
use rdma_tests::calls::*;
use rdma_tests::*;

use crate::fixture::*;

const CLIENTS: u64 = 200;

/// A request's memory, which is overwritten the moment that the library lets go of it. A server
/// that read it afterwards would count it as corrupt.
struct Reused(LocalMemory<Vec<u8>>);

impl Deref for Reused {
    type Target = LocalMemory<Vec<u8>>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Drop for Reused {
    fn drop(&mut self) {
        // This is refused only while a cancelled grant is being bound, whose key nobody has.
        let _ = self.0.with_bytes_mut(12.., |bytes| bytes.fill(0));
    }
}

/// Mostly small, often around the size of a message, and sometimes several READs long.
fn size(random: &mut Rng) -> usize {
    match random.u8(..100) {
        0 => random.usize(..600_000),
        1..30 => random.usize(..20_000),
        _ => random.usize(..200),
    }
}

async fn one_call(client: &Client, mut random: Rng) {
    let (seed, reply_len) = (random.u32(..u32::MAX), size(&mut random));
    let request = checked_request(seed, size(&mut random), reply_len, random.u32(..3) * 1000);
    let body = match random.bool() {
        true => request.into(),
        false => Body::registered(Reused(domain().register(request).unwrap()), ..).unwrap(),
    };
    // The times are spread over many magnitudes, so that some fall within each stage of a call,
    // however fast the machine is.
    let limit = Duration::from_micros(1 << random.u32(6..23));
    let (ending, is_lazy) = (random.u8(..4), random.bool());
    let call = client.call(CHECK, body);
    let call = if ending == 0 { call.timeout(limit) } else { call };
    let reply = async {
        if !is_lazy {
            return call.await.map(Vec::from);
        }
        let memory = domain().register(vec![0; reply_len + 1]).unwrap();
        let len = call.incoming().await?.read_into(&memory, ..).await?;
        Ok(memory.with_bytes(..len, <[u8]>::to_vec).unwrap())
    };
    let limit = if ending == 1 { limit } else { Duration::MAX };
    match tokio::time::timeout(limit, reply).await {
        Ok(Ok(reply)) => assert!(reply == pattern(seed as usize + 1, reply_len)),
        Ok(Err(error)) => assert!(ending == 0 && error.kind() == ErrorKind::TimedOut, "{error:?}"),
        Err(_) => {}
    }
}

#[test]
fn two_hundred_clients_with_random_sizes_and_cancellations() {
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().unwrap();
    let crowd = runtime.spawn(async {
        let (address, server) = match std::env::var("RDMA_TEST_SERVER") {
            Ok(address) => (address.parse().unwrap(), None),
            Err(_) => {
                let server = Process::start((host(), 0).into()).await;
                (server.address, Some(server))
            }
        };
        // An emulated machine takes long to serve so many.
        let patience = Duration::from_secs(120);
        let connection = options().connect_timeout(patience).peer_timeout(patience / 2);
        let limits = CallLimits::new().stall_timeout(patience);
        let options = client_options().connection(connection).limits(limits);
        let connecting = Arc::new(tokio::sync::Semaphore::new(16));
        let all_connected = Arc::new(tokio::sync::Barrier::new(CLIENTS as usize));
        let clients = try_join_all((0..CLIENTS).map(|seed| {
            let client = Client::with_options(address, options.clone()).unwrap();
            let (connecting, all_connected) = (connecting.clone(), all_connected.clone());
            tokio::spawn(async move {
                let turn = connecting.acquire().await;
                client.call(ECHO, ()).await.unwrap();
                drop(turn);
                all_connected.wait().await;
                let mut random = Rng::with_seed(seed);
                for _ in 0..scaled(6) {
                    join_all([(); 4].map(|()| one_call(&client, random.fork()))).await;
                }
                until_idle(&client.metrics()).await;
                assert_eq!(client.call(CORRUPTED, ()).await.unwrap(), "0");
                client.metrics()
            })
        }));
        let metrics = clients.await.unwrap();
        let total = |count: fn(&rdma_rpc::Metrics) -> u64| metrics.iter().map(count).sum::<u64>();
        assert_eq!(total(|it| it.connections()), CLIENTS, "a connection was lost");
        let ends =
            [total(|it| it.succeeded()), total(|it| it.cancelled()), total(|it| it.timed_out())];
        println!("succeeded, cancelled and timed out: {ends:?}");
        assert!(ends.iter().all(|&count| count > 0));
        if let Some(server) = server {
            server.drain().await;
        }
    });
    run(crowd).unwrap();
}
