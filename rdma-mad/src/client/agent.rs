//! Receiving requests from the fabric, and answering them.

use std::fmt;

use super::driver::Handle;
use crate::error::{Error, Result};
use crate::message::{Class, Message, Method, Reply};
use crate::transport::{Incoming, Socket};

/// Receives the requests of one management class, and answers them.
///
/// [`Client::listen`](super::Client::listen) makes one. It has a descriptor of its own (on ibsim, a
/// slot), so it keeps working after the client is dropped.
///
/// Keep calling [`recv`](Self::recv). The kernel queues unread requests, and on ibsim they stall
/// the simulator for all of its clients.
///
/// # Examples
///
/// ```no_run
/// use rdma_mad::{Class, Client, Method, Reply};
///
/// # async fn run(client: Client) -> rdma_mad::Result<()> {
/// let class = Class::new(0x32, 1).with_oui(0x00_1405);
/// let mut agent = client.listen(class, &[Method::GET]).await?;
/// loop {
///     let request = agent.recv().await?;
///     agent.reply(&request, &Reply::new(*b"here"))?;
/// }
/// # }
/// ```
pub struct Agent {
    socket: Socket,
    class: Class,
    methods: Vec<Method>,
}

impl Agent {
    pub(super) async fn open(driver: &Handle, class: Class, methods: &[Method]) -> Result<Self> {
        if class.is_smp() {
            return Err(Error::invalid("SMPs are answered by the port itself, not by an agent"));
        }
        if methods.is_empty() || methods.iter().any(|method| method.is_response()) {
            return Err(Error::invalid("an agent needs at least one method, and none a response"));
        }
        let wanted = methods.to_vec();
        let transport = driver.with_port(move |port| port.listen(class, &wanted)).await?;
        Ok(Self { socket: Socket::new(transport)?, class, methods: methods.to_vec() })
    }

    /// Waits for the next request.
    ///
    /// # Errors
    ///
    /// Fails with [`DeviceLost`](crate::ErrorKind::DeviceLost) if the device or the simulator has
    /// gone, or [`Shutdown`](crate::ErrorKind::Shutdown) if the runtime has.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses no request.
    #[doc(alias = "umad_recv")]
    pub async fn recv(&mut self) -> Result<Message> {
        loop {
            // ibsim does not filter by class or method: it delivers every request that no other
            // client takes.
            if let Incoming::Message(request) = self.socket.receive().await?
                && request.class() == self.class.with_oui(0)
                && self.methods.contains(&request.method())
            {
                return Ok(request);
            }
        }
    }

    /// Answers a request that [`recv`](Self::recv) returned. Requests may be answered at any time
    /// and in any order. This does not wait, and the reply may be lost like any datagram.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if `reply` does not fit the
    /// class's datagram, or [`DeviceLost`](crate::ErrorKind::DeviceLost) if the device or the
    /// simulator has gone.
    pub fn reply(&mut self, request: &Message, reply: &Reply) -> Result<()> {
        self.socket.transport.send(self.class, &request.source(), &reply.encode(request)?, None)
    }

    /// Stops receiving, and waits until another agent could register for the same requests.
    /// Dropping the agent also stops it, but does not wait.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, the agent still closes.
    pub async fn close(self) {
        self.socket.close().await;
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Agent").field("class", &self.class).field("methods", &self.methods).finish()
    }
}
