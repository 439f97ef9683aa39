//! A cache of values in pages. Writers scatter a value into the server's memory and notify it by
//! immediate data; readers gather the pages with READs. The server never touches the bytes.
//!
//! Every client holds the key to all pages, so this design is for clients that trust each other.

mod client;
mod protocol;
#[path = "../roles.rs"]
mod roles;
mod server;

use client::Client;
use futures::future::try_join_all;
use rdma_async::Listener;
use roles::Error;

const VALUES: usize = 8;

#[tokio::main]
async fn main() -> Result<(), Error> {
    let listen = async |address| {
        let listener = Listener::bind_with(address, &protocol::options()).await?;
        Ok((listener.local_addr(), server::serve(listener)))
    };
    roles::run(listen, async |address| {
        let bytes = try_join_all((0..VALUES).map(|number| put_and_get(&address, number))).await?;
        println!("{VALUES} values, {} bytes, written and read intact", bytes.iter().sum::<usize>());
        Ok(())
    })
    .await
}

/// Stores a value through one connection, and fetches it through another.
async fn put_and_get(address: &str, number: usize) -> Result<usize, Error> {
    let key = format!("{}.{number}", std::process::id());
    let value: Vec<_> = (0..1 + number * 20_000).map(|at| (at % 251 + number) as u8).collect();
    let (mut writer, mut reader) =
        (Client::connect(address).await?, Client::connect(address).await?);
    let value = writer.put(&key, value).await?;
    if reader.get(&key).await?.as_ref() != Some(&value) || reader.get("").await?.is_some() {
        return Err("the cache returned the wrong value".into());
    }
    Ok(value.len())
}
