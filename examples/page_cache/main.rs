//! A cache of pages, as a KV-cache layer has one, in safe code.
//!
//! Each node registers one arena. It grants a client one page of that for each request, so clients
//! need not trust each other. A node forwards what it receives to the next straight from its arena,
//! evicts what was used longest ago, and serves a model's weights from memory that it only shares.
//!
//! The server here is a node that forwards to a second one in the same process.

mod arena;
mod client;
mod node;
mod protocol;
#[path = "../roles.rs"]
mod roles;

use std::sync::Arc;

use client::Client;
use futures::future::{try_join, try_join_all};
use futures::{FutureExt, TryFutureExt};
use rdma_async::Listener;
use roles::Error;

const CLIENTS: usize = 8;
/// Together the clients store more values than the first node has pages.
const VALUES_EACH: usize = 6;

#[tokio::main]
async fn main() -> Result<(), Error> {
    let listen = async |address| {
        let front = Listener::bind(address).await?;
        let back = Listener::bind((front.local_addr().ip(), 0)).await?;
        let weights: Arc<[u8]> = bytes_of(0, protocol::LAYERS * protocol::LAYER).into();
        let (address, next) = (front.local_addr(), back.local_addr());
        let nodes = try_join(
            node::serve(front, 32, Some(next), weights.clone()),
            node::serve(back, 256, None, weights),
        );
        Ok((address, nodes.map_ok(drop).boxed()))
    };
    roles::run(listen, async |address| {
        let bytes = try_join_all((0..CLIENTS).map(|number| use_cache(&address, number))).await?;
        let (values, bytes) = (CLIENTS * VALUES_EACH, bytes.iter().sum::<usize>());
        println!("{values} values, {bytes} bytes, written and read intact");
        Ok(())
    })
    .await
}

/// Loads the weights, stores some values, and fetches them again. Returns their total length.
async fn use_cache(address: &str, number: usize) -> Result<usize, Error> {
    let mut client = Client::connect(address).await?;
    let weights = bytes_of(0, protocol::LAYERS * protocol::LAYER);
    let is_right =
        |layer: usize, bytes: &[u8]| weights.chunks(protocol::LAYER).nth(layer) == Some(bytes);
    let mut is_intact = true;
    client.load_weights(|layer, bytes| is_intact &= is_right(layer, bytes)).await?;

    let values = (number * VALUES_EACH..).take(VALUES_EACH);
    let values =
        values.map(|at| (format!("{}.{at}", std::process::id()), bytes_of(at, 1 + at * 1000)));
    let values = Vec::from_iter(values);
    for (key, value) in &values {
        client.put(key, value).await?;
    }
    for (key, value) in &values {
        is_intact &= client.get(key).await?.as_ref() == Some(value);
    }
    if !is_intact || client.get("").await?.is_some() {
        return Err("the cache returned wrong bytes".into());
    }
    Ok(values.iter().map(|(_, value)| value.len()).sum())
}

fn bytes_of(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251 + seed) as u8).collect()
}
