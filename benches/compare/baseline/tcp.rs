//! tokio's TCP, with `TCP_NODELAY`.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::{Arguments, Meter};

pub async fn run(arguments: &Arguments) -> io::Result<()> {
    let &Arguments { address, listen, echo, size, batch, depth, .. } = arguments;
    let mut stream = if listen {
        let listener = TcpListener::bind(address).await?;
        eprintln!("listening on {}", listener.local_addr()?);
        listener.accept().await?.0
    } else {
        TcpStream::connect(address).await?
    };
    stream.set_nodelay(true)?;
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
    }
    if listen != echo {
        meter.print();
    }
    Ok(())
}
