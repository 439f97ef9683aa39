//! Streams of bytes on tokio: TCP with `TCP_NODELAY`, Unix sockets, and ours.

use std::io;

use rdma_async::{ByteStream, StreamListener};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

use super::{Arguments, Meter, Transport};

pub async fn run(arguments: &Arguments) -> io::Result<()> {
    let &Arguments { transport, address, listen, .. } = arguments;
    let announce = |address| eprintln!("listening on {address}");
    let unix_name = |address| format!("\0baseline-{address}");
    let without_delay = |stream: TcpStream| stream.set_nodelay(true).map(|()| stream);
    match (transport, listen) {
        (Transport::ByteStream, true) => {
            let listener = StreamListener::bind(address).await?;
            announce(listener.local_addr());
            exchange(listener.accept().await?, arguments).await
        }
        (Transport::ByteStream, false) => {
            exchange(ByteStream::connect(address).await?, arguments).await
        }
        (Transport::Unix, true) => {
            // A port that is held meanwhile gives the socket a name that nobody else has.
            let held = TcpListener::bind(address).await?;
            let listener = UnixListener::bind(unix_name(held.local_addr()?))?;
            announce(held.local_addr()?);
            exchange(listener.accept().await?.0, arguments).await
        }
        (Transport::Unix, false) => {
            exchange(UnixStream::connect(unix_name(address)).await?, arguments).await
        }
        (_, true) => {
            let listener = TcpListener::bind(address).await?;
            announce(listener.local_addr()?);
            exchange(without_delay(listener.accept().await?.0)?, arguments).await
        }
        (_, false) => exchange(without_delay(TcpStream::connect(address).await?)?, arguments).await,
    }
}

async fn exchange(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    arguments: &Arguments,
) -> io::Result<()> {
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
