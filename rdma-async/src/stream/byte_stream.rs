//! [`ByteStream`], which joins a [`ReadHalf`] and a [`WriteHalf`].

use std::fmt::Debug;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use rdma_core::{BufferPool, Counters, DataPath, Device, Error, ErrorKind, Result};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::ToSocketAddrs;

use super::chunk_queue::chunk_queue;
use super::driver::Driver;
use super::flow_control::FlowControl;
use super::frame::{self, MIN_MESSAGE};
use super::io_loop::IoLoop;
use super::shared::Shared;
use super::{ReadHalf, WriteHalf};
use crate::connection::{Connection, ConnectionOptions};
use crate::log;

/// How many receives are kept out of the window, so that the peer's control messages can always
/// arrive.
const CONTROL_RECEIVES: usize = 4;

/// A reliable stream of bytes in each direction, to use in place of a `TcpStream`.
///
/// A slow reader slows the writer. If the peer dies, reading gives an error and never the end of
/// the file. [`ReadHalf`] and [`WriteHalf`] describe the errors and the cancel safety of each
/// direction.
///
/// A dropped stream goes on delivering what was written, for up to 30 s. A runtime that shuts down,
/// as it does when `main` returns, waits for that, unless the peer takes nothing for 5 s.
/// `std::process::exit` and a kill do not wait: await `shutdown` first to be sure of delivery.
///
/// # Examples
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
#[doc(alias("rsocket", "TcpStream"))]
#[derive(Debug)]
pub struct ByteStream {
    reader: ReadHalf,
    writer: WriteHalf,
}

impl ByteStream {
    /// Connects to a [`StreamListener`](crate::StreamListener), such as `"storage:7471"`.
    ///
    /// This has the errors, panics and cancel safety of [`Connection::connect`].
    pub async fn connect(address: impl ToSocketAddrs + Debug) -> Result<Self> {
        Self::connect_with(address, &ConnectionOptions::for_streams()).await
    }

    /// Like [`connect`](Self::connect), but with options. Start from
    /// [`ConnectionOptions::for_streams`]. The two ends need not use the same ones.
    ///
    /// [`ConnectionOptions::new`] gives a sixteenth of the usual [`window`](Self::window), so this
    /// logs a warning if neither `max_message_size` nor `receive_depth` has been set.
    ///
    /// # Errors
    ///
    /// Fails as [`Connection::connect_with`] and [`new`](Self::new) do.
    pub async fn connect_with(
        address: impl ToSocketAddrs + Debug,
        options: &ConnectionOptions,
    ) -> Result<Self> {
        check_options(options)?;
        Self::new(Connection::connect_with(address, options).await?)
    }

    /// Turns a connection into a stream. The peer must do the same with its end. The
    /// connection's options decide the [`window`](Self::window), so make it with
    /// [`ConnectionOptions::for_streams`].
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](ErrorKind::InvalidInput) if the connection's `max_message_size`
    /// is below 1 KiB, or with [`ResourcesExhausted`](ErrorKind::ResourcesExhausted) if a buffer
    /// cannot be registered.
    ///
    /// # Panics
    ///
    /// Panics outside a tokio runtime.
    pub fn new(connection: Connection) -> Result<Self> {
        let (size, window) = (connection.max_message_size(), connection.window(CONTROL_RECEIVES));
        check_message_size(size)?;
        // The pool has a buffer for each chunk of the window, and one for the hello.
        let pool = BufferPool::growing(connection.domain(), size, 1, window + 1)?;
        let mut hello = pool.try_take()?;
        hello.copy_from(&frame::hello(size))?;
        let shared = Arc::new(Shared::new(connection));
        let ((written, outgoing), (incoming, unread)) = (chunk_queue(window), chunk_queue(window));
        let flow = FlowControl::new(window as u16);
        let io_loop = IoLoop::new(shared.clone(), flow, hello, outgoing, incoming);
        let writer = WriteHalf::new(Driver::start(shared.clone(), io_loop), written, pool, window);
        Ok(Self { reader: ReadHalf::new(shared, unread), writer })
    }

    /// Borrows the two halves, so that one task can read and write at once.
    #[doc(alias = "split")]
    pub fn halves(&mut self) -> (&mut ReadHalf, &mut WriteHalf) {
        (&mut self.reader, &mut self.writer)
    }

    /// Splits the stream into halves that can move to different tasks. The connection lasts until
    /// both are dropped.
    pub fn into_split(self) -> (ReadHalf, WriteHalf) {
        (self.reader, self.writer)
    }

    /// Disconnects without ending the stream, so that the peer reads an error.
    pub fn abort(self) {
        self.reader.shared().abort();
    }

    /// How many bytes the peer can send ahead of this end's reader: `receive_depth - 4` messages of
    /// `max_message_size`. At most one window arrives in each round trip.
    pub fn window(&self) -> usize {
        self.connection().window(CONTROL_RECEIVES) * self.connection().max_message_size()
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

    /// What carries the stream: an adapter, UDP, or memory that is shared with a peer on this host.
    pub fn data_path(&self) -> DataPath {
        self.connection().data_path()
    }

    /// A snapshot of the underlying connection's counters. They include the stream's control
    /// messages.
    pub fn counters(&self) -> Counters {
        self.connection().counters()
    }

    fn connection(&self) -> &Connection {
        &self.reader.shared().connection
    }
}

pub(super) fn check_options(options: &ConnectionOptions) -> Result<()> {
    if !options.has_chosen_sizes {
        log::warn!(
            "a byte stream with the sizes of `ConnectionOptions::new` has a window of only 32 KiB; \
             start from `ConnectionOptions::for_streams` for 512 KiB, or set `receive_depth`"
        );
    }
    check_message_size(options.max_message_size)
}

fn check_message_size(size: usize) -> Result<()> {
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
