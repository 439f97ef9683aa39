//! One managed connection, from its handshake to its end.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{MAX_CONNECT_DATA, Route, check_private_data, claim};
use crate::error::{Error, ErrorKind, Result};
use crate::log;
use crate::provider::{self, CmEvent};
use crate::queue::QueuePair;

/// A change in a [`Link`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkEvent {
    /// The queue pair can send.
    Established,
    /// The peer has disconnected, or has confirmed that this end did. Its last answers can still be
    /// on their way through the device, so give requests in flight a moment, and then
    /// [`disconnect`](Link::disconnect).
    Disconnected,
}

/// The connection manager's side of a connected queue pair. Dropping it disconnects.
#[doc(alias("rdma_cm_id"))]
pub struct Link {
    provider: provider::CmId,
    pair: QueuePair,
    peer: SocketAddr,
    private_data: OnceLock<Vec<u8>>,
    peer_has_left: AtomicBool,
}

impl Link {
    /// Starts to connect `pair` along `route`. Post receives first: the peer may send at once.
    ///
    /// A silent peer is tried for about a minute. To give up sooner, drop the link.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if the private data is too long, or `pair` is on another device or has been
    /// connected before. The peer's answer comes from [`next_event`](Self::next_event).
    #[doc(alias("rdma_connect"))]
    pub fn connect(route: &Route, pair: &QueuePair, private_data: &[u8]) -> Result<Self> {
        check_private_data(private_data, MAX_CONNECT_DATA, "a request to connect")?;
        claim(pair, route.device())?;
        log::debug!(peer = %route.peer, device = route.device().name(), "connecting");
        let link =
            provider::CmId::connect(route.local, route.peer, pair.raw().connected(), private_data);
        Self::new(link, pair, route.peer, Vec::new())
    }

    pub(super) fn new(
        link: Result<provider::CmId>,
        pair: &QueuePair,
        peer: SocketAddr,
        private_data: Vec<u8>,
    ) -> Result<Self> {
        let provider = link.inspect_err(|error| pair.fail(error.clone()))?;
        let private_data =
            if private_data.is_empty() { OnceLock::new() } else { private_data.into() };
        Ok(Self { provider, pair: pair.clone(), peer, private_data, peer_has_left: false.into() })
    }

    /// This end's address. On the connecting side its port is known once established.
    pub fn local_addr(&self) -> SocketAddr {
        self.provider.local_addr()
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// What the peer sent with its request or its acceptance, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        self.private_data.get().map_or(&[], Vec::as_slice)
    }

    /// Advances the connection without blocking.
    ///
    /// # Errors
    ///
    /// `Refused`, `Rejected`, `Unreachable` or `TimedOut` if the handshake fails, and `DeviceLost`
    /// at any time. An error ends the connection, and fails the queue pair.
    #[doc(alias("rdma_get_cm_event"))]
    pub fn next_event(&self) -> Result<Option<LinkEvent>> {
        let peer = self.peer;
        match self.provider.next_event(self.pair.raw().connected()) {
            Ok(None) => Ok(None),
            Ok(Some(CmEvent::Established { private_data })) => {
                let _ = self.private_data.set(private_data);
                self.pair.mark_connected();
                log::debug!(%peer, number = self.pair.number(), "established");
                Ok(Some(LinkEvent::Established))
            }
            Ok(Some(CmEvent::Disconnected)) => {
                log::debug!(%peer, "disconnected");
                self.peer_has_left.store(true, Ordering::Relaxed);
                self.provider.disconnect();
                Ok(Some(LinkEvent::Disconnected))
            }
            Err(error) => {
                log::debug!(%peer, %error, "connection failed");
                if error.kind() == ErrorKind::DeviceLost {
                    self.pair.abandon(&error);
                } else {
                    self.pair.fail(error.clone());
                }
                Err(error)
            }
        }
    }

    /// Stops the queue pair and tells the peer, without waiting for either. What is in flight
    /// fails: [flush](QueuePair::flush) first to avoid that.
    #[doc(alias("rdma_disconnect"))]
    pub fn disconnect(&self) {
        self.pair.fail(match self.peer_has_left.load(Ordering::Relaxed) {
            true => Error::peer_disconnected(),
            false => Error::new(ErrorKind::Disconnected, "the connection was closed at this end"),
        });
        self.provider.disconnect();
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.disconnect();
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.provider.descriptor()
    }
}

crate::source::impl_source!(Link);

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link").field("peer", &self.peer).field("pair", &self.pair).finish()
    }
}
