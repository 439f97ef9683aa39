//! A key-value service on rdma-rpc, with prost for its encoding.
//!
//! `key_value serve ADDRESS:PORT` serves until Ctrl-C, and then lets its calls finish.
//! `key_value check ADDRESS:PORT` stores values of 10 bytes to 16 MiB there, and reads them back.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use prost::Message;
use rdma_rpc::{Bytes, Client, Code, Listener, Request, Status, serve};

type Error = Box<dyn std::error::Error>;
type Store = Arc<Mutex<HashMap<Bytes, Bytes>>>;

const GET: u32 = 1;
const PUT: u32 = 2;
const TIMEOUT: Duration = Duration::from_secs(60);

/// The body of a `PUT`. Decoding it copies nothing: its fields are slices of the body.
#[derive(Message)]
struct Entry {
    #[prost(bytes = "bytes", tag = 1)]
    key: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    value: Bytes,
}

async fn handle(store: Store, request: Request) -> Result<Bytes, Status> {
    match request.method() {
        GET => {
            let value = store.lock().unwrap().get(request.body()).cloned();
            value.ok_or_else(|| Status::new(Code::NOT_FOUND, "no such key"))
        }
        PUT => {
            let Entry { key, value } = Entry::decode(request.into_body())
                .map_err(|error| Status::new(Code::INVALID_ARGUMENT, error.to_string()))?;
            // The map keeps its first key, which as a slice would keep the first value alive.
            store.lock().unwrap().insert(Bytes::copy_from_slice(&key), value);
            Ok(Bytes::new())
        }
        _ => Err(Status::new(Code::UNIMPLEMENTED, "no such method")),
    }
}

async fn run_server(address: &str) -> Result<(), Error> {
    let (listener, store) = (Listener::bind(address).await?, Store::default());
    println!("listening on {}", listener.local_addr());
    let service = tower::service_fn(move |request| handle(store.clone(), request));
    Ok(serve(listener, service).with_graceful_shutdown(tokio::signal::ctrl_c()).await?)
}

async fn check(address: &str) -> Result<(), Error> {
    let client = Client::new(address);
    for len in [10, 1 << 10, 100 << 10, 16 << 20] {
        let key = Bytes::from(format!("value of {len}"));
        let value = Bytes::from(key.repeat(len / key.len() + 1)).slice(..len);
        let entry = Entry { key: key.clone(), value: value.clone() };
        client.call(PUT, entry.encode_to_vec()).timeout(TIMEOUT).await?;
        let stored = client.call(GET, key).timeout(TIMEOUT).await?;
        println!("{len} bytes: {}", if stored == value { "intact" } else { "CORRUPT" });
    }
    match client.call(GET, "absent").timeout(TIMEOUT).await {
        Err(error) if error.code() == Some(Code::NOT_FOUND) => println!("absent: {error}"),
        other => println!("absent: {} bytes", other?.len()),
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    match &Vec::from_iter(std::env::args())[..] {
        [_, role, address] if role == "serve" => run_server(address).await,
        [_, role, address] if role == "check" => check(address).await,
        _ => Err("usage: key_value serve|check ADDRESS:PORT".into()),
    }
}
