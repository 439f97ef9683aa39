//! The kinds of byte stream that are compared: ours, and tokio's TCP and Unix sockets.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use rdma_async::{ByteStream, StreamListener};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

/// Any free port on loopback.
pub const LOOPBACK: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0));

/// A byte stream, and how one is made.
pub trait Transport: AsyncRead + AsyncWrite + Send + Unpin + Sized + 'static {
    /// What accepts such streams.
    type Listener: Send + Sync + 'static;

    /// Returns the address to connect to, and the listener there.
    fn listen(
        address: SocketAddr,
    ) -> impl Future<Output = io::Result<(SocketAddr, Self::Listener)>>;

    /// Waits for the next stream.
    fn accept(listener: &Self::Listener) -> impl Future<Output = io::Result<Self>> + Send;

    /// Makes a stream to the listener at `address`.
    fn connect(address: SocketAddr) -> impl Future<Output = io::Result<Self>> + Send;
}

impl Transport for ByteStream {
    type Listener = StreamListener;

    async fn listen(address: SocketAddr) -> io::Result<(SocketAddr, StreamListener)> {
        let listener = StreamListener::bind(address).await?;
        Ok((listener.local_addr(), listener))
    }

    async fn accept(listener: &StreamListener) -> io::Result<Self> {
        Ok(listener.accept().await?)
    }

    async fn connect(address: SocketAddr) -> io::Result<Self> {
        Ok(ByteStream::connect(address).await?)
    }
}

impl Transport for TcpStream {
    type Listener = TcpListener;

    async fn listen(address: SocketAddr) -> io::Result<(SocketAddr, TcpListener)> {
        let listener = TcpListener::bind(address).await?;
        Ok((listener.local_addr()?, listener))
    }

    async fn accept(listener: &TcpListener) -> io::Result<Self> {
        without_delay(listener.accept().await?.0)
    }

    async fn connect(address: SocketAddr) -> io::Result<Self> {
        without_delay(TcpStream::connect(address).await?)
    }
}

fn without_delay(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true).map(|()| stream)
}

impl Transport for UnixStream {
    /// The socket is named after a TCP port, which is held so that nobody else has that name.
    type Listener = (UnixListener, TcpListener);

    async fn listen(address: SocketAddr) -> io::Result<(SocketAddr, Self::Listener)> {
        let (address, held) = TcpStream::listen(address).await?;
        Ok((address, (UnixListener::bind(unix_name(address))?, held)))
    }

    async fn accept((listener, _): &Self::Listener) -> io::Result<Self> {
        Ok(listener.accept().await?.0)
    }

    async fn connect(address: SocketAddr) -> io::Result<Self> {
        UnixStream::connect(unix_name(address)).await
    }
}

fn unix_name(address: SocketAddr) -> String {
    format!("\0baseline-{address}")
}
