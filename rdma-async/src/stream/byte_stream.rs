//! Both halves of a byte stream, as one value.

use std::fmt::Debug;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::ToSocketAddrs;

use super::conduit::conduit;
use super::driver::Driver;
use super::flow::Flow;
use super::frame::{self, MIN_MESSAGE};
use super::pump::Pump;
use super::shared::Shared;
use super::{ReadHalf, WriteHalf};
use crate::{
    BufferPool, Connection, ConnectionOptions, Counters, Device, Error, ErrorKind, Result,
};

/// Receives kept for the peer's credits, which data must not crowd out.
const CONTROL_RECEIVES: usize = 4;

/// A reliable stream of bytes in each direction, to use in place of a `TcpStream`.
///
/// ```
/// use rdma_async::{ByteStream, StreamListener};
/// use tokio::io::{AsyncReadExt, AsyncWriteExt};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// let listener = StreamListener::bind("127.0.0.1:0").await?;
/// let mut client = ByteStream::connect(listener.local_addr()).await?;
/// let (mut reader, mut writer) = listener.accept().await?.into_split();
/// tokio::spawn(async move { tokio::io::copy(&mut reader, &mut writer).await });
///
/// client.write_all(b"hello").await?;
/// client.shutdown().await?;
/// let mut reply = String::new();
/// client.read_to_string(&mut reply).await?;
/// assert_eq!(reply, "hello");
/// # Ok(())
/// # }
/// ```
///
/// A slow reader slows the writer, and a peer that dies is an error, never the end of the file.
/// [`ReadHalf`] and [`WriteHalf`] have the details.
///
/// A dropped stream goes on delivering what was written, for up to 30 s. A runtime that shuts down,
/// as it does when `main` returns, waits for that, unless the peer takes nothing for 5 s.
/// `std::process::exit` and a kill do not wait: await `shutdown` first to be sure of delivery.
#[derive(Debug)]
pub struct ByteStream {
    reader: ReadHalf,
    writer: WriteHalf,
}

impl ByteStream {
    /// Connects to a [`StreamListener`](crate::StreamListener), such as `"storage:7471"`.
    ///
    /// Cancelling withdraws the request.
    pub async fn connect(address: impl ToSocketAddrs + Debug) -> Result<Self> {
        Self::connect_with(address, &ConnectionOptions::for_streams()).await
    }

    /// [`connect`](Self::connect), with options: start from [`ConnectionOptions::for_streams`].
    /// The ends need not agree on them. Cancelling withdraws the request.
    pub async fn connect_with(
        address: impl ToSocketAddrs + Debug,
        options: &ConnectionOptions,
    ) -> Result<Self> {
        check_message_size(options.max_message_size)?;
        Self::new(Connection::connect_with(address, options).await?)
    }

    /// Turns a connection into a stream, as the peer must too. Its `max_message_size` must be at
    /// least 1 KiB.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn new(connection: Connection) -> Result<Self> {
        let (size, window) = (connection.max_message_size(), connection.window(CONTROL_RECEIVES));
        check_message_size(size)?;
        // One more for the hello.
        let pool = BufferPool::growing(connection.domain(), size, 1, window + 1)?;
        let mut hello = pool.try_take()?;
        hello.copy_from(&frame::hello(size))?;
        let shared = Arc::new(Shared::new(connection));
        let ((written, outgoing), (incoming, unread)) = (conduit(window), conduit(window));
        let flow = Flow::new(window as u16);
        let pump = Pump::new(shared.clone(), flow, hello, outgoing, incoming);
        let writer = WriteHalf::new(Driver::start(shared.clone(), pump), written, pool, window);
        Ok(Self { reader: ReadHalf::new(shared, unread), writer })
    }

    /// The halves, to read and write at once in one task.
    pub fn halves(&mut self) -> (&mut ReadHalf, &mut WriteHalf) {
        (&mut self.reader, &mut self.writer)
    }

    /// The halves, for different tasks. The connection lasts until both are dropped.
    pub fn into_split(self) -> (ReadHalf, WriteHalf) {
        (self.reader, self.writer)
    }

    /// Disconnects without ending the stream, so that the peer reads an error.
    pub fn abort(self) {
        self.reader.shared().abort();
    }

    /// This end's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.connection().local_addr()
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.connection().peer_addr()
    }

    /// The device that the stream is on.
    pub fn device(&self) -> &Device {
        self.connection().device()
    }

    /// What the stream's connection has done so far, credits and the hello included.
    pub fn counters(&self) -> Counters {
        self.connection().counters()
    }

    fn connection(&self) -> &Connection {
        &self.reader.shared().connection
    }
}

pub(super) fn check_message_size(size: usize) -> Result<()> {
    if size >= MIN_MESSAGE {
        return Ok(());
    }
    let message =
        format!("a byte stream needs a `max_message_size` of at least {MIN_MESSAGE}, not {size}");
    Err(Error::new(ErrorKind::InvalidInput, message))
}

impl AsyncRead for ByteStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.reader).poll_read(cx, into)
    }
}

impl AsyncBufRead for ByteStream {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        Pin::new(&mut self.get_mut().reader).poll_fill_buf(cx)
    }

    fn consume(mut self: Pin<&mut Self>, count: usize) {
        Pin::new(&mut self.reader).consume(count);
    }
}

impl AsyncWrite for ByteStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.writer).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.writer).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_shutdown(cx)
    }
}
