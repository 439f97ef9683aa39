//! The two ways to a fabric: the kernel's umad devices, and ibsim's sockets.

mod local_port;
mod paired;
pub(crate) mod simulator;
mod socket;
pub(crate) mod umad;

use std::os::fd::AsFd;
use std::time::Duration;

pub use local_port::LocalPort;
pub(crate) use socket::Socket;

use crate::error::{Error, Result};
use crate::message::{Address, Class, Message, Method};

/// Sends and receives datagrams. No method blocks, except `close`.
pub(crate) trait Transport: AsFd + Send + Sync {
    /// Sends a request whose reply will be awaited for `timeout`, or a reply if that is `None`. If
    /// the send buffer is full the datagram is dropped without an error, as it could be on the
    /// fabric.
    fn send(
        &mut self,
        class: Class,
        to: &Address,
        datagram: &[u8],
        timeout: Option<Duration>,
    ) -> Result<()>;

    /// Returns `None` if nothing is queued. After an error the transport is unusable.
    fn receive(&mut self) -> Result<Option<Incoming>>;

    /// Releases the port, and waits until other programs can register what this had registered.
    fn close(self: Box<Self>) {}
}

pub(crate) enum Incoming {
    Message(Message),
    /// The request with this id will get no reply.
    Lost(u32),
    /// A datagram that is too short to have a header.
    Malformed,
}

impl Incoming {
    /// Both transports report a request that failed or timed out by returning it to its sender.
    fn new(message: Option<Message>, is_returned_request: bool) -> Self {
        match message {
            Some(request) if is_returned_request => Self::Lost(request.id()),
            Some(message) => Self::Message(message),
            None => Self::Malformed,
        }
    }
}

/// The port behind a transport. Its methods block.
pub(crate) trait Port: Send + Sync {
    fn describe(&self) -> Result<LocalPort>;

    /// Opens a second transport, on which requests with these methods arrive.
    fn listen(&self, class: Class, methods: &[Method]) -> Result<Box<dyn Transport>>;
}

/// Runs `call` on tokio's blocking pool. If the future is dropped, the call still finishes, and its
/// result is dropped.
pub(crate) async fn run_blocking<T: Send + 'static>(
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let runtime = tokio::runtime::Handle::try_current().map_err(|_| Error::shutdown())?;
    runtime.spawn_blocking(call).await.unwrap_or_else(|_| Err(Error::shutdown()))
}
