//! The settings of connections and listeners.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use rdma_core::{
    DeviceChoice, Error, ErrorKind, ProtectionDomain, QueuePairOptions, Result, SharedMemory, Wait,
};

use crate::queue::CompletionQueue;
use crate::shared_receives::SharedReceives;

/// The default `send_depth` with shared receives, where it is most of what an idle connection costs.
const SHARING_SEND_DEPTH: usize = 16;

/// Options with which to [connect](crate::Connection::connect_with),
/// [listen](crate::Listener::bind_with) or [accept](crate::ConnectRequest::accept). An option that
/// is out of range makes that call fail.
///
/// A connection starts by registering `receive_depth + 2` buffers of `max_message_size`. That is 80
/// KiB by default, and on an adapter it counts towards `ulimit -l`.
///
/// # Examples
///
/// ```
/// use rdma_async::{Connection, ConnectionOptions, Listener};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> rdma_async::Result<()> {
/// let options = ConnectionOptions::new().max_message_size(64 * 1024).receive_depth(32);
/// let listener = Listener::bind_with("127.0.0.1:0", &options).await?;
/// let client = Connection::connect_with(listener.local_addr(), &options).await?;
/// client.send_slice(&[0; 50_000]).await?;
/// # Ok(()) }
/// ```
#[doc(alias = "rdma_conn_param")]
#[derive(Clone, Debug)]
#[must_use]
pub struct ConnectionOptions {
    device: DeviceChoice,
    pub(super) local_address: Option<IpAddr>,
    pub(super) domain: Option<ProtectionDomain>,
    pub(super) queue: Option<CompletionQueue>,
    pub(super) wait: Wait,
    pair: QueuePairOptions,
    has_chosen_send_depth: bool,
    pub(super) shared_receives: Option<Arc<SharedReceives>>,
    pub(super) receive_depth: usize,
    pub(crate) max_message_size: usize,
    pub(super) max_held_buffers: usize,
    pub(crate) private_data: Vec<u8>,
    pub(crate) connect_timeout: Duration,
    pub(super) keep_alive: Option<Duration>,
    pub(super) stall_timeout: Option<Duration>,
    pub(crate) backlog: usize,
    /// Whether `max_message_size` or `receive_depth` has been set.
    pub(crate) has_chosen_sizes: bool,
}

impl Default for ConnectionOptions {
    fn default() -> Self {
        Self {
            device: DeviceChoice::Automatic,
            local_address: None,
            domain: None,
            queue: None,
            wait: Wait::default(),
            pair: QueuePairOptions::new(),
            has_chosen_send_depth: false,
            shared_receives: None,
            receive_depth: 8,
            max_message_size: 8 * 1024,
            max_held_buffers: 256,
            private_data: Vec::new(),
            connect_timeout: Duration::from_secs(10),
            keep_alive: Some(Duration::from_secs(5)),
            stall_timeout: None,
            backlog: 128,
            has_chosen_sizes: false,
        }
    }
}

/// Defines setters that pass their value to the `QueuePairOptions` setter of the same name.
macro_rules! forward_to_queue_pair {
    ($($(#[$doc:meta])* $name:ident: $type:ty,)*) => {$(
        $(#[$doc])*
        pub fn $name(self, $name: $type) -> Self {
            Self { pair: self.pair.$name($name), ..self }
        }
    )*};
}

impl ConnectionOptions {
    /// The default options of a [`Connection`](crate::Connection). For a byte stream, start from
    /// [`for_streams`](Self::for_streams) instead.
    pub fn new() -> Self {
        Self::default()
    }

    /// The default options of a [`ByteStream`](crate::ByteStream): a `max_message_size` of 32 KiB
    /// and a `receive_depth` of 20, which make a window of 512 KiB.
    pub fn for_streams() -> Self {
        Self::new().max_message_size(32 * 1024).receive_depth(20)
    }

    /// The device to use. This takes a `Device`, or [`DeviceChoice::Adapter`] to forbid falling
    /// back to the embedded provider.
    pub fn device(self, device: impl Into<DeviceChoice>) -> Self {
        Self { device: device.into(), ..self }
    }

    /// The local address to connect from, which also selects the adapter. By default it is the
    /// source address of the kernel's route to the peer. For a listener it must be the address that
    /// is bound.
    pub fn local_address(self, address: impl Into<IpAddr>) -> Self {
        Self { local_address: Some(address.into().to_canonical()), ..self }
    }

    /// The protection domain, which also selects the device. By default it is the device's
    /// [shared](ProtectionDomain::shared) domain, in which a remote key works on every connection.
    pub fn domain(self, domain: &ProtectionDomain) -> Self {
        Self { domain: Some(domain.clone()), ..self }
    }

    /// The completion queue, which also selects the device and how to wait. By default the
    /// connections of a runtime share one.
    pub fn completion_queue(self, queue: &CompletionQueue) -> Self {
        Self { queue: Some(queue.clone()), ..self }
    }

    /// How to wait for completions, unless a [`completion_queue`](Self::completion_queue) is given.
    pub fn wait(self, wait: Wait) -> Self {
        Self { wait, ..self }
    }

    /// The longest message that can be sent or received; 8 KiB by default. Use the same value at
    /// both ends, because a message that is too long for its receiver ends the connection.
    pub fn max_message_size(self, max_message_size: usize) -> Self {
        Self { max_message_size, has_chosen_sizes: true, ..self }
    }

    /// How many messages can arrive before `recv` takes one; the peer then waits. 8 by default.
    pub fn receive_depth(self, receive_depth: usize) -> Self {
        Self { receive_depth, has_chosen_sizes: true, ..self }
    }

    /// How many received messages you can hold before `recv` waits for one to be dropped. The same
    /// limit applies separately to [`buffer`](crate::Connection::buffer). 256 by default.
    pub fn max_held_buffers(self, max_held_buffers: usize) -> Self {
        Self { max_held_buffers, ..self }
    }

    /// Makes connections share `depth` posted receives and their buffers, so that memory follows
    /// the traffic and not the number of connections. It applies to all that are made with these
    /// options or clones of them, such as a listener's. Peers need not know. 64 suits most servers.
    ///
    /// Each connection can have `receive_depth + max_held_buffers` messages unread, and hold as
    /// many, so one that does not receive starves no other. Past that limit the embedded provider
    /// makes its peer wait. An adapter cannot make one peer wait. All of them wait there, for up to
    /// 0.1 s, and the connection then fails with
    /// [`ResourcesExhausted`](ErrorKind::ResourcesExhausted) unless it has caught up by half. So
    /// keep clients from sending further ahead than the limit, as byte streams do.
    ///
    /// The `send_depth` becomes 16 unless you set it. Unless you give a
    /// [`completion_queue`](Self::completion_queue), a further `depth` receives are posted after
    /// about 250 connections, after 1,000 more, and then for every few thousand. A task always
    /// waits for them, so [`Wait::Spin`] never rests.
    ///
    /// # Examples
    ///
    /// ```
    /// use rdma_async::{Connection, ConnectionOptions, Listener};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> rdma_async::Result<()> {
    /// let options = ConnectionOptions::new().shared_receives(64);
    /// let listener = Listener::bind_with("127.0.0.1:0", &options).await?;
    /// let client = Connection::connect(listener.local_addr()).await?;
    /// client.send_slice(b"hello").await?;
    /// assert_eq!(*listener.accept().await?.recv().await?.unwrap(), *b"hello");
    /// # Ok(()) }
    /// ```
    #[doc(alias("SRQ", "ibv_create_srq"))]
    pub fn shared_receives(self, depth: usize) -> Self {
        Self { shared_receives: Some(Arc::new(SharedReceives::new(depth))), ..self }
    }

    /// See [`QueuePairOptions::send_depth`].
    pub fn send_depth(self, send_depth: usize) -> Self {
        Self { pair: self.pair.send_depth(send_depth), has_chosen_send_depth: true, ..self }
    }

    forward_to_queue_pair! {
        /// See [`QueuePairOptions::max_segments`].
        max_segments: usize,
        /// See [`QueuePairOptions::max_inline`].
        max_inline: usize,
        /// See [`QueuePairOptions::peer_timeout`].
        peer_timeout: Duration,
        /// See [`QueuePairOptions::traffic_class`]. A listener gives it to every connection.
        traffic_class: u8,
        /// See [`QueuePairOptions::retry_count`].
        retry_count: u8,
        /// See [`QueuePairOptions::rnr_retry_count`]. Below 7, a peer that is slow to `recv` ends the
        /// connection.
        rnr_retry_count: u8,
        /// See [`QueuePairOptions::rnr_timer`].
        rnr_timer: Duration,
        /// See [`QueuePairOptions::read_depth`].
        read_depth: u8,
        /// See [`QueuePairOptions::shared_memory`].
        shared_memory: SharedMemory,
    }

    /// Bytes for the peer's [`private_data`](crate::Connection::private_data): at most 56 when
    /// connecting, and 196 when accepting.
    pub fn private_data(self, private_data: impl Into<Vec<u8>>) -> Self {
        Self { private_data: private_data.into(), ..self }
    }

    /// How long a handshake may take, the lookup of a host name included. 10 s by default.
    pub fn connect_timeout(self, connect_timeout: Duration) -> Self {
        Self { connect_timeout, ..self }
    }

    /// How often to check that the peer still answers, with a [probe](crate::Request::probe). Every
    /// 5 s by default. With `None`, an idle connection may never notice a dead peer. Unless
    /// it has a [`stall_timeout`](Self::stall_timeout), it then runs no timer, and so notices no
    /// stall either.
    pub fn keep_alive(self, keep_alive: Option<Duration>) -> Self {
        Self { keep_alive, ..self }
    }

    /// How long the connection may wait without progress before it fails with
    /// [`TimedOut`](ErrorKind::TimedOut). By default there is no limit, and a stall is only logged
    /// and [counted](crate::Counters::stalls).
    ///
    /// A connection stalls while its peer acknowledges none of the operations in flight, while all
    /// `max_held_buffers` are held, or while a byte stream's peer does not start or read the
    /// stream. Waiting for a message is not a stall. Progress means a whole operation, so allow for
    /// the longest one. Messages that a byte stream, a half or a pipeline posts as one chain, up to
    /// 32, count as one. The failure can come late by half the timeout, and by 2 s at most.
    pub fn stall_timeout(self, stall_timeout: Option<Duration>) -> Self {
        Self { stall_timeout, ..self }
    }

    /// How many connections a listener establishes before `accept` takes one. As many requests
    /// again can wait behind those. 128 by default, and at most 65,536.
    pub fn backlog(self, backlog: usize) -> Self {
        Self { backlog, ..self }
    }

    pub(super) fn queue_pair(&self) -> QueuePairOptions {
        match self.shared_receives.is_some() && !self.has_chosen_send_depth {
            true => self.pair.clone().send_depth(SHARING_SEND_DEPTH),
            false => self.pair.clone(),
        }
    }

    /// How many received messages a connection can hold.
    pub(super) fn buffer_limit(&self) -> usize {
        self.receive_depth + self.max_held_buffers
    }

    /// The device to use. A domain or a completion queue belongs to one device, so either implies
    /// it.
    pub(super) fn choice(&self) -> DeviceChoice {
        let implied = (self.domain.as_ref().map(ProtectionDomain::device))
            .or(self.queue.as_ref().map(CompletionQueue::device));
        match (&self.device, implied) {
            (DeviceChoice::Automatic, Some(device)) => DeviceChoice::Device(device.clone()),
            (choice, _) => choice.clone(),
        }
    }

    /// Refuses to listen or accept at `address` if the options name another.
    pub(super) fn check_local_address(&self, address: IpAddr) -> Result<()> {
        match self.local_address {
            Some(wanted) if !wanted.is_unspecified() && wanted != address.to_canonical() => {
                let message = format!(
                    "`local_address` is {wanted}, but the server is at {address}; bind the \
                     listener to it, or leave the option out"
                );
                Err(Error::new(ErrorKind::InvalidInput, message))
            }
            _ => Ok(()),
        }
    }

    /// Validates the options. A listener calls this when it binds, because otherwise every
    /// handshake would fail, and it would only log that.
    pub(crate) fn check(&self, max_private_data: usize) -> Result<()> {
        let millis =
            |time: Option<Duration>| time.map_or(1, |it| it.as_millis().min(1 << 30) as usize);
        let shared_depth = self.shared_receives.as_ref().map_or(1, |shared| shared.depth);
        let limits = [
            ("shared_receives", shared_depth, 1..=32_767),
            ("max_message_size", self.max_message_size, 1..=1 << 31),
            ("receive_depth", self.receive_depth, 1..=32_767),
            ("max_held_buffers", self.max_held_buffers, 1..=1 << 19),
            ("private_data's length", self.private_data.len(), 0..=max_private_data),
            ("keep_alive in milliseconds", millis(self.keep_alive), 1..=1 << 30),
            ("stall_timeout in milliseconds", millis(self.stall_timeout), 1..=1 << 30),
        ];
        self.pair.check()?;
        match limits.into_iter().find(|(_, value, range)| !range.contains(value)) {
            None => Ok(()),
            Some((name, value, range)) => Err(Error::new(
                ErrorKind::InvalidInput,
                format!("{name} must be from {} to {}, not {value}", range.start(), range.end()),
            )),
        }
    }
}
