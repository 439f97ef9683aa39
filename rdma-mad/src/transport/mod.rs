//! The two ways to a fabric: the kernel's umad devices, and ibsim's sockets.

mod local_port;
pub(crate) mod simulator;
mod socket;
pub(crate) mod umad;

use std::os::fd::AsFd;
use std::time::Duration;

pub use local_port::LocalPort;
pub(crate) use socket::Socket;

use crate::message::{Address, Class, Message, Method};
use crate::{Error, Result};

/// Carries datagrams. Only `close` blocks.
pub(crate) trait Transport: AsFd + Send + Sync {
    /// Sends a request whose reply is awaited for `timeout`, or with `None` a reply. A datagram
    /// for which there is no room is lost, as it could be on the fabric.
    fn send(
        &mut self,
        class: Class,
        to: &Address,
        datagram: &[u8],
        timeout: Option<Duration>,
    ) -> Result<()>;

    /// `None` once nothing is waiting. An error is the end of the transport.
    fn receive(&mut self) -> Result<Option<Arrival>>;

    /// Lets go of the port, and waits until others can have what this held.
    fn close(self: Box<Self>) {}
}

pub(crate) enum Arrival {
    Message(Message),
    /// The request with this id will get no reply.
    Lost(u32),
    /// Something too short to be either.
    Noise,
}

impl Arrival {
    fn new(message: Option<Message>, came_back: bool) -> Self {
        match message {
            Some(request) if came_back => Self::Lost(request.id()),
            Some(message) => Self::Message(message),
            None => Self::Noise,
        }
    }
}

/// The port behind a transport. Its methods block.
pub(crate) trait Port: Send + Sync {
    fn describe(&self) -> Result<LocalPort>;

    /// Opens a second transport, on which requests with these methods arrive.
    fn listen(&self, class: Class, methods: &[Method]) -> Result<Box<dyn Transport>>;
}

/// Runs a call that blocks. If the future is dropped the call still ends, and its result is dropped.
pub(crate) async fn unblock<T: Send + 'static>(
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let runtime = tokio::runtime::Handle::try_current().map_err(|_| Error::shutdown())?;
    runtime.spawn_blocking(call).await.unwrap_or_else(|_| Err(Error::shutdown()))
}
