//! Loads on connections, with a task for each end.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use futures::{SinkExt, StreamExt};
use rdma_async::{ByteStream, Connection, ConnectionOptions, Device, Listener};
use rdma_rpc::{Bytes, Client, Request};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::{Arguments, Result};

const LOOPBACK: &str = "127.0.0.1:0";

async fn connect(device: &Device, options: ConnectionOptions) -> Result<[Connection; 2]> {
    let options = options.device(device.clone());
    let listener = Listener::bind_with(LOOPBACK, &options).await?;
    Ok([Connection::connect_with(listener.local_addr(), &options).await?, listener.accept().await?])
}

/// Runs a task for each of the two, and returns how long the first took.
async fn time(
    timed: impl Future<Output = Result<()>> + Send + 'static,
    other: impl Future<Output = Result<()>> + Send + 'static,
) -> Result<Duration> {
    let (start, _other) = (Instant::now(), tokio::spawn(other));
    tokio::spawn(timed).await?.map(|()| start.elapsed())
}

pub async fn messages(device: &Device, arguments: &Arguments) -> Result<Duration> {
    let &Arguments { count, size, depth, .. } = arguments;
    let options = ConnectionOptions::new().send_depth(depth).receive_depth(depth);
    let [near, far] = connect(device, options.max_held_buffers(2 * depth)).await?;
    let (mut sender, mut receiver) = (near.into_split().0, far.into_split().1);
    let receive = async move {
        for _ in 0..count {
            assert_eq!(receiver.next().await.ok_or("the sender left")??.len(), size);
        }
        Ok(())
    };
    let send = async move {
        let message = vec![7; size];
        for _ in 0..count {
            sender.feed_slice(&message).await?;
        }
        Ok(sender.close().await?)
    };
    time(receive, send).await
}

pub async fn stream(device: &Device, arguments: &Arguments) -> Result<Duration> {
    let &Arguments { count, size, depth, .. } = arguments;
    let options = ConnectionOptions::for_streams().receive_depth(depth + 4);
    let [near, far] = connect(device, options).await?;
    let (mut writer, mut reader) = (ByteStream::new(near)?, ByteStream::new(far)?);
    let read = async move {
        let mut message = vec![0; size];
        for _ in 0..count {
            reader.read_exact(&mut message).await?;
        }
        Ok(())
    };
    let write = async move {
        let message = vec![7; size];
        for _ in 0..count {
            writer.write_all(&message).await?;
            writer.flush().await?;
        }
        Ok(writer.shutdown().await?)
    };
    time(read, write).await
}

pub async fn calls(device: &Device, arguments: &Arguments) -> Result<Duration> {
    let &Arguments { count, size, depth, .. } = arguments;
    let options = ConnectionOptions::new().device(device.clone());
    let listener = Listener::bind_with(LOOPBACK, &options).await?;
    let client = Client::new(listener.local_addr().to_string());
    let echo = tower::service_fn(async |call: Request| Ok::<_, Infallible>(call.into_body()));
    let caller = move |(client, body): (Client, Bytes)| async move {
        for _ in 0..count / depth {
            assert_eq!(client.call(0, body.clone()).await?.len(), size);
        }
        Ok(())
    };
    let callers = std::iter::repeat_n((client, vec![7; size].into()), depth).map(caller);
    let call = async { JoinSet::from_iter(callers).join_all().await.into_iter().collect() };
    time(call, async move { Ok(rdma_rpc::serve(listener, echo).await?) }).await
}

pub async fn round_trips(device: &Device, arguments: &Arguments) -> Result<Duration> {
    let &Arguments { count, size, .. } = arguments;
    let [near, far] = connect(device, ConnectionOptions::new()).await?;
    let ask = async move {
        let message = vec![7; size];
        for _ in 0..count {
            near.send_slice(&message).await?;
            assert_eq!(near.recv().await?.ok_or("the server left")?.len(), size);
        }
        Ok(())
    };
    let echo = async move {
        while let Some(message) = far.recv().await? {
            far.send(message).await?;
        }
        Ok(())
    };
    time(ask, echo).await
}

pub async fn tcp_round_trips(&Arguments { count, size, .. }: &Arguments) -> Result<Duration> {
    let listener = TcpListener::bind(LOOPBACK).await?;
    let mut near = TcpStream::connect(listener.local_addr()?).await?;
    let mut far = listener.accept().await?.0;
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    // Both buffers have room to spare, so that tokio sees a short read and makes no second one.
    let ask = async move {
        let mut message = vec![7; size + 1];
        for _ in 0..count {
            near.write_all(&message[..size]).await?;
            assert_eq!(near.read(&mut message).await?, size);
        }
        Ok(())
    };
    let echo = async move {
        let mut message = vec![0; size + 1];
        while let len @ 1.. = far.read(&mut message).await? {
            far.write_all(&message[..len]).await?;
        }
        Ok(())
    };
    time(ask, echo).await
}
