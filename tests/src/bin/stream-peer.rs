//! One end of many short exchanges over byte streams. It fails if any call at this end does.
//!
//! `stream-peer serve ADDRESS COUNT` reads each stream to its end, sends it all back and shuts down.
//! `stream-peer ask ADDRESS COUNT` writes, shuts down and reads the answer.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures::{StreamExt, stream};
use rdma_async::{ByteStream, ConnectionOptions, StreamListener};
use rdma_tests::{device, pattern};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// Exchanges overlap, so that their retransmission timeouts do too.
const AT_ONCE: usize = 32;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, role, address, count] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: stream-peer serve|ask ADDRESS COUNT".into());
    };
    let (address, count): (SocketAddr, usize) = (address.parse()?, count.parse()?);
    let options = ConnectionOptions::for_streams().device(device());
    let options = options.connect_timeout(Duration::from_secs(60));
    let listener = match role.as_str() {
        "serve" => Some(StreamListener::bind_with(address, &options).await?),
        _ => None,
    };
    let exchange = async |number| match &listener {
        Some(listener) => answer(listener.accept().await?).await,
        None => ask(ByteStream::connect_with(address, &options).await?, number).await,
    };
    let results = stream::iter(0..count).map(exchange).buffer_unordered(AT_ONCE);
    let errors: Vec<_> = results.filter_map(async |result| result.err()).collect().await;
    if let Some(first) = errors.first() {
        return Err(
            format!("{role}: {} of {count} failed, first with: {first}", errors.len()).into()
        );
    }
    println!("ok: {role}: {count} exchanges");
    Ok(())
}

async fn answer(mut stream: ByteStream) -> io::Result<()> {
    let mut request = Vec::new();
    stream.read_to_end(&mut request).await?;
    stream.write_all(&request).await?;
    stream.shutdown().await
}

async fn ask(mut stream: ByteStream, number: usize) -> io::Result<()> {
    let request = pattern(number, 1 + number * 997 % 10_000);
    stream.write_all(&request).await?;
    stream.shutdown().await?;
    let mut reply = Vec::new();
    // Some clients know how long the reply is, and leave without waiting for the end of the stream.
    let limit = if number.is_multiple_of(2) { u64::MAX } else { request.len() as u64 };
    stream.take(limit).read_to_end(&mut reply).await?;
    assert!(reply == request, "the reply of exchange {number} differs");
    Ok(())
}
