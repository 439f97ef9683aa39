//! The handle through which a user reaches a peer.

use std::fmt::{self, Debug};
use std::ops::RangeBounds;
use std::sync::Arc;

use futures::future::try_join_all;
use futures::{FutureExt, Stream};
use rdma_core::{
    Access, Error, ErrorKind, Failure, LocalMemory, Progress, ProtectionDomain, RemoteMemory,
    RemoteRegion, Result, Storage, Transfer,
};
use tokio::net::ToSocketAddrs;
use tokio::sync::broadcast::error::RecvError;

use super::connection::RailConnection;
use super::dial::Dialler;
use super::listener::Membership;
use super::monitor::Monitor;
use super::receive_window::WINDOW;
use super::state::Shared;
use super::transfer::{self, keys_on, least_loaded};
use super::wire::{MAX_MESSAGE, Message};
use super::{PeerGrant, PeerOptions, RailEvent, RailStatus};
use crate::connection::resolve;

/// Another process, reached over several connections at once, which are called rails. Any number of
/// tasks may use it, through an `Arc`.
///
/// Transfers are spread over the rails by their speed. When one fails or goes silent, its work goes
/// to the others, and the client reconnects it. Rails can be on different adapters, and on the
/// embedded provider.
///
/// # Examples
///
/// ```
/// use rdma_async::{Access, Peer, PeerListener, RemoteMemory, Transfer};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> rdma_async::Result<()> {
/// let listener = PeerListener::bind(["127.0.0.1:0", "127.0.0.2:0"]).await?;
/// let client = Peer::connect(listener.local_addrs()).await?;
/// let server = listener.accept().await?;
///
/// let arena = server.domain().register(vec![0; 1 << 20])?;
/// let grant = server.grant(&arena, .., Access::WRITE).await?;
/// server.send(&grant.remote().to_bytes()).await?;
///
/// let remote = RemoteMemory::from_bytes(&client.recv().await?.unwrap())?;
/// let data = client.domain().register(vec![7; 1 << 20])?;
/// client.transfer(Transfer::write_to(&data, &remote).with_notice(b"done")).await?;
///
/// assert_eq!(server.notice().await?, b"done");
/// grant.revoke().await?;
/// assert_eq!(arena.release().await?, [7; 1 << 20]);
/// # Ok(()) }
/// ```
pub struct Peer {
    pub(super) shared: Arc<Shared>,
    pub(super) membership: Option<Membership>,
    sender: tokio::sync::Mutex<Sender>,
}

#[derive(Default)]
struct Sender {
    next_sequence: u64,
    /// A message that the peer may not have, because its `send` was cancelled.
    unacknowledged: Option<Vec<u8>>,
}

impl Peer {
    /// Connects a rail to each of 1 to 16 addresses of one [`PeerListener`](super::PeerListener).
    /// This returns once one of them is up. The others go on trying, and [`rails`](Self::rails) says
    /// how they fare.
    ///
    /// # Errors
    ///
    /// Fails if a name does not resolve, or if every rail fails as
    /// [`Connection::connect`](crate::Connection::connect) does. The text has each cause.
    ///
    /// # Panics
    ///
    /// Panics outside a tokio runtime that has I/O and time enabled.
    ///
    /// # Cancel safety
    ///
    /// Cancelling ends the rails that have connected.
    pub async fn connect<A: ToSocketAddrs + Debug>(
        addresses: impl IntoIterator<Item = A>,
    ) -> Result<Self> {
        Self::connect_with(addresses, &PeerOptions::new()).await
    }

    /// Like [`connect`](Self::connect), with the same panics and cancel safety, but with options.
    ///
    /// # Errors
    ///
    /// Fails as `connect` does, and with `InvalidInput` if an option is out of range.
    pub async fn connect_with<A: ToSocketAddrs + Debug>(
        addresses: impl IntoIterator<Item = A>,
        options: &PeerOptions,
    ) -> Result<Self> {
        let addresses = Vec::from_iter(addresses);
        options.check(addresses.len())?;
        let rails = try_join_all(addresses.into_iter().map(resolve)).await?;
        let peer = Self::new(Shared::new(options), None);
        Dialler::connect(&peer.shared, rails).await?;
        Ok(peer)
    }

    pub(super) fn new(shared: Arc<Shared>, membership: Option<Membership>) -> Self {
        tokio::spawn(Monitor(shared.clone()).run());
        Self { shared, membership, sender: Default::default() }
    }

    /// The domain of the rail that connected first. Register memory there: transfers and grants add
    /// the other rails' domains as they need them.
    pub fn domain(&self) -> &ProtectionDomain {
        self.shared.home.get().expect("a user gets a peer only once a rail has been up")
    }

    /// The domains of the rails that are up, each once. Exposed memory is reached only through those
    /// in which it has been [registered](rdma_core::ExposedMemory::register_in).
    pub fn domains(&self) -> Vec<ProtectionDomain> {
        let mut domains = Vec::new();
        for rail in self.shared.connections_up() {
            if !domains.contains(rail.connection.domain()) {
                domains.push(rail.connection.domain().clone());
            }
        }
        domains
    }

    /// Runs a transfer over all rails that have a key for its remote memories. Once this succeeds,
    /// or the peer has its notice, all of the data is in place and nothing of it can land again.
    ///
    /// A plain `RemoteRegion` is taken to be exposed in the peer's own [`domain`](Self::domain).
    ///
    /// # Errors
    ///
    /// Fails before any byte moves as [`Transfer::over`] does, and if the transfer has an immediate
    /// value. `RemoteAccess` if no rail that is up has a key, or the peer refuses one. `PeerLost`
    /// when no rail is left, with the cause of each: wait until the peer is
    /// [`connected`](Self::connected) again, and run the failure's `resume`.
    ///
    /// # Cancel safety
    ///
    /// Nothing more is posted. What has been keeps the transfer's pages in use until the memory has
    /// [settled](LocalMemory::settled).
    pub async fn transfer(&self, transfer: Transfer<'_>) -> Result<(), Failure<Progress>> {
        transfer::run(&self.shared, transfer).await
    }

    /// Waits for the next [notice](Transfer::with_notice) of the peer's transfers.
    ///
    /// # Errors
    ///
    /// Fails once no notice is left and the peer has ended.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses no notice.
    pub async fn notice(&self) -> Result<Vec<u8>> {
        self.shared.notices.notice().await
    }

    /// Lets this peer access `range` on all of its rails, as [`LocalMemory::grant`] does for one
    /// connection. While no rail is up, this waits.
    ///
    /// # Errors
    ///
    /// Fails as that does, if the memory cannot be registered, and once the peer has ended.
    ///
    /// # Cancel safety
    ///
    /// Nobody has been told a key, and the range is free again once the memory has settled.
    pub async fn grant<T: Storage>(
        &self,
        memory: &LocalMemory<T>,
        range: impl RangeBounds<usize>,
        access: Access,
    ) -> Result<PeerGrant> {
        PeerGrant::new(&self.shared, memory, range, access).await
    }

    /// Sends a message of up to 8,000 bytes, and waits until the peer has it. Messages arrive once
    /// and in order, whichever rails fail. They go one at a time, so use them to arrange transfers,
    /// not to carry data. This waits while no rail is up, or the peer has 64 messages unread.
    ///
    /// # Errors
    ///
    /// `MessageTooLarge`, or why the peer has ended.
    ///
    /// # Cancel safety
    ///
    /// The message is either never sent, or arrives whole before the next one.
    pub async fn send(&self, message: &[u8]) -> Result<()> {
        if message.len() > MAX_MESSAGE {
            let len = message.len();
            let text = format!(
                "a message of {len} bytes is past a peer's limit of {MAX_MESSAGE}; use a transfer"
            );
            return Err(Error::new(ErrorKind::MessageTooLarge, text));
        }
        let (shared, mut sender) = (&*self.shared, self.sender.lock().await);
        self.flush(&mut sender).await?;
        let sequence = sender.next_sequence;
        let room = shared.until(&shared.messages_changed, |state| match &state.end {
            Some(cause) => Some(Err(cause.clone())),
            None => (sequence < state.taken_by_peer.saturating_add(WINDOW)).then_some(Ok(())),
        });
        room.await?;
        sender.unacknowledged =
            Some(Message::Data { sequence, bytes: message.to_vec() }.to_bytes());
        sender.next_sequence += 1;
        self.flush(&mut sender).await
    }

    async fn flush(&self, sender: &mut Sender) -> Result<()> {
        while let Some(bytes) = &sender.unacknowledged {
            self.shared.connected().await?;
            if self.try_send(bytes).await.transpose()?.is_some() {
                sender.unacknowledged = None;
            }
        }
        Ok(())
    }

    /// Returns `None` if the rail failed.
    async fn try_send(&self, bytes: &[u8]) -> Option<Result<()>> {
        let (shared, rail) = (&*self.shared, least_loaded(&self.shared).ok()?);
        let sent = shared.watch(&rail, rail.connection.send_slice(bytes)).await;
        shared.unless_rail_failed(&rail, sent)
    }

    /// Waits for the next message. Returns `None` once either end has closed, after every message
    /// that had arrived.
    ///
    /// # Errors
    ///
    /// After the messages that had arrived, this returns why the peer has ended, such as `PeerLost`
    /// when no rail came back within the `rejoin_timeout`.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses no message.
    pub async fn recv(&self) -> Result<Option<Vec<u8>>> {
        let shared = &*self.shared;
        let next =
            shared.until(&shared.messages_changed, |state| match state.receive_window.take() {
                Some(message) => Some(Ok((message, state.receive_window.taken()))),
                None => state.drained_end().cloned().map(Err),
            });
        match next.await {
            Ok((message, taken)) => {
                if taken.is_multiple_of(WINDOW / 2) {
                    shared.broadcast(&Message::Taken(taken));
                }
                Ok(Some(message))
            }
            Err(cause) if cause.kind() == ErrorKind::Disconnected => Ok(None),
            Err(cause) => Err(cause),
        }
    }

    /// Atomically adds to the 64-bit word at the start of `remote`, and returns its previous value.
    ///
    /// Atomic operations always use rail 0, because they are atomic only within one adapter. They
    /// are never repeated.
    ///
    /// # Errors
    ///
    /// `NotConnected` if rail 0 is down, and `RemoteAccess` if it has no key: the operation has not
    /// run. If the rail fails meanwhile, it may have.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, the operation takes effect at most once.
    pub async fn fetch_add(&self, remote: &RemoteMemory, addend: u64) -> Result<u64> {
        let (rail, word) = self.on_first_rail(remote).await?;
        self.shared.watch(&rail, rail.pair().fetch_add(word, addend)).await
    }

    /// Atomically replaces that word with `new` if it equals `expected`, and returns its previous
    /// value. The rail and the cancel safety are those of [`fetch_add`](Self::fetch_add).
    ///
    /// # Errors
    ///
    /// As for `fetch_add`.
    pub async fn compare_swap(
        &self,
        remote: &RemoteMemory,
        expected: u64,
        new: u64,
    ) -> Result<u64> {
        let (rail, word) = self.on_first_rail(remote).await?;
        self.shared.watch(&rail, rail.pair().compare_swap(word, expected, new)).await
    }

    async fn on_first_rail(
        &self,
        remote: &RemoteMemory,
    ) -> Result<(Arc<RailConnection>, RemoteRegion)> {
        self.shared.fenced().await?;
        loop {
            let changed = self.shared.changed.notified();
            let rail = self.shared.connections_up().into_iter().find(|it| it.rail == 0);
            let rail = rail.ok_or_else(|| {
                Error::new(
                    ErrorKind::NotConnected,
                    "rail 0, which carries atomic operations, is down",
                )
            })?;
            if let Some(keys) = keys_on(&rail, std::slice::from_ref(remote))? {
                return Ok((rail, remote.with_key(keys[0])));
            }
            changed.await;
        }
    }

    /// Waits until a rail is up.
    ///
    /// # Errors
    ///
    /// Fails once the peer has ended, with the cause.
    ///
    /// # Cancel safety
    ///
    /// Cancelling changes nothing.
    pub async fn connected(&self) -> Result<()> {
        self.shared.connected().await
    }

    /// A snapshot of each rail, in the order of the client's addresses.
    pub fn rails(&self) -> Vec<RailStatus> {
        self.shared.state().rails.iter().map(|rail| rail.status.clone()).collect()
    }

    /// The rails' changes from now on, until the peer ends. A stream that falls 64 events behind
    /// misses the oldest.
    pub fn events(&self) -> impl Stream<Item = RailEvent> + Send + Unpin + use<> {
        let first = (self.shared.clone(), self.shared.events.subscribe());
        Box::pin(futures::stream::unfold(first, async |(shared, mut events)| {
            loop {
                match shared.unless_ended(events.recv()).await {
                    Ok(Ok(event)) => return Some((event, (shared, events))),
                    Ok(Err(RecvError::Lagged(_))) => {}
                    _ => return events.try_recv().ok().map(|event| (event, (shared, events))),
                }
            }
        }))
    }

    /// Tells the other end that this one has finished, and ends all rails. Transfers that are still
    /// running fail. Dropping the peer does the same, but does not wait to be heard, so the other end
    /// may only notice after its `rejoin_timeout`.
    ///
    /// # Errors
    ///
    /// Fails if a message whose `send` was cancelled could not be delivered.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, the peer may stay open until it is dropped or closed again.
    pub async fn close(&self) -> Result<()> {
        let flushed = self.flush(&mut *self.sender.lock().await).await;
        let goodbye = Message::Goodbye.to_bytes();
        while self.shared.state().check_up().is_ok() && self.try_send(&goodbye).await.is_none() {}
        self.shared.end(closed());
        flushed
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Disconnected, "the peer was closed at this end")
}

impl Drop for Peer {
    fn drop(&mut self) {
        for rail in self.shared.connections_up() {
            let goodbye = Message::Goodbye.to_bytes();
            tokio::task::coop::unconstrained(rail.connection.send_slice(&goodbye)).now_or_never();
        }
        self.shared.end(closed());
    }
}

impl Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Peer").field("rails", &self.rails()).finish()
    }
}
