//! The answering side.

use std::fmt;

use super::driver::Handle;
use crate::message::{Class, Message, Method, Reply};
use crate::transport::{Arrival, Socket};
use crate::{Error, Result};

/// Receives one class's requests and answers them. Made by [`Client::listen`](super::Client::listen),
/// it has a descriptor of its own (on ibsim, a slot) and does not need the client afterwards.
///
/// Keep receiving: the kernel queues what is unread, and ibsim stalls for all its clients.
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

    /// The next request. Cancelling loses nothing.
    pub async fn recv(&mut self) -> Result<Message> {
        loop {
            // ibsim hands over whatever no other client takes.
            if let Arrival::Message(request) = self.socket.receive().await?
                && request.class() == self.class.with_oui(0)
                && self.methods.contains(&request.method())
            {
                return Ok(request);
            }
        }
    }

    /// Answers a request that [`recv`](Self::recv) returned, at any time and in any order. It does
    /// not wait, and the reply may be lost like any datagram.
    pub fn reply(&mut self, request: &Message, reply: &Reply) -> Result<()> {
        self.socket.transport.send(self.class, &request.source(), &reply.encode(request)?, None)
    }

    /// Stops receiving, and waits until another agent can take over; dropping does not wait. If
    /// cancelled, it still closes.
    pub async fn close(self) {
        self.socket.close().await;
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Agent").field("class", &self.class).field("methods", &self.methods).finish()
    }
}
