//! Streams of bytes on tokio: TCP with `TCP_NODELAY`, Unix sockets, and ours.

use std::io;

use rdma_benches::transport::Transport;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Arguments, Meter};

pub async fn run<T: Transport>(arguments: &Arguments) -> io::Result<()> {
    if !arguments.listen {
        return exchange(T::connect(arguments.address).await?, arguments).await;
    }
    let (address, listener) = T::listen(arguments.address).await?;
    eprintln!("listening on {address}");
    exchange(T::accept(&listener).await?, arguments).await
}

async fn exchange(mut stream: impl Transport, arguments: &Arguments) -> io::Result<()> {
    let &Arguments { listen, echo, size, batch, depth, .. } = arguments;
    // Room to spare, so that tokio sees a short read and makes no second, empty one.
    let (mut incoming, mut meter) = (vec![0; size.max(64 * 1024) + 1], Meter::new(arguments));
    if listen {
        while let len @ 1.. = stream.read(&mut incoming).await? {
            match echo {
                true => stream.write_all(&incoming[..len]).await?,
                false => _ = meter.count(len as f64 / size as f64),
            }
        }
    } else {
        for message in vec![0x5a; size * batch * depth].chunks(size * batch).cycle() {
            stream.write_all(message).await?;
            let mut awaited = if echo { message.len() } else { 0 };
            while awaited > 0 {
                awaited -= Some(stream.read(&mut incoming).await?)
                    .filter(|&len| len > 0)
                    .ok_or(io::ErrorKind::UnexpectedEof)?;
            }
            if !meter.count(1.0) {
                break;
            }
        }
        stream.shutdown().await?;
    }
    if listen != echo {
        meter.print();
    }
    Ok(())
}
