//! The connection manager, across providers.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use super::queues::wrong_kind;
use super::{QueuePair, either, mixed_providers, soft, verbs};
use crate::wire::cm::RejectReason;
use crate::{Error, ErrorKind, Result};

pub(crate) struct RequestDetails {
    pub device: String,
    pub port: u8,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub private_data: Vec<u8>,
}

pub(crate) enum LinkChange {
    /// The private data is the acceptance's, and empty on the accepting side.
    Established {
        private_data: Vec<u8>,
    },
    Disconnected,
}

pub(crate) enum Listener {
    Verbs(verbs::Listener),
    Soft(soft::Listener),
}

impl Listener {
    pub fn bind(address: SocketAddr, backlog: usize, on_adapters: bool) -> Result<Self> {
        if on_adapters {
            verbs::Listener::bind(address, backlog).map(Self::Verbs)
        } else {
            soft::Listener::bind(address, backlog).map(Self::Soft)
        }
    }

    pub fn local_addr(&self) -> SocketAddr {
        either!(self, listener => listener.local_addr())
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        either!(self, listener => listener.descriptor())
    }

    pub fn next_request(&self) -> Result<Option<(Incoming, RequestDetails)>> {
        Ok(match self {
            Self::Verbs(listener) => {
                listener.next_request()?.map(|(request, about)| (Incoming::Verbs(request), about))
            }
            Self::Soft(listener) => {
                listener.next_request().map(|(request, about)| (Incoming::Soft(request), about))
            }
        })
    }
}

/// An unanswered request. Dropping it rejects the peer.
pub(crate) enum Incoming {
    Verbs(verbs::Incoming),
    Soft(soft::Incoming),
}

impl Incoming {
    pub fn accept(self, pair: &QueuePair, private_data: &[u8]) -> Result<Link> {
        match (self, pair) {
            (Self::Verbs(request), QueuePair::Verbs(pair)) => {
                request.accept(pair, private_data).map(Link::Verbs)
            }
            (Self::Soft(request), QueuePair::Soft(pair)) => {
                request.accept(pair, private_data).map(Box::new).map(Link::Soft)
            }
            _ => Err(mixed_providers()),
        }
    }

    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        either!(self, request => request.reject(private_data))
    }
}

pub(crate) enum Link {
    Verbs(verbs::Link),
    Soft(Box<soft::Link>),
}

impl Link {
    pub fn connect(
        local: SocketAddr,
        peer: SocketAddr,
        pair: &QueuePair,
        private_data: &[u8],
    ) -> Result<Self> {
        match pair {
            QueuePair::Verbs(pair) => {
                verbs::Link::connect(local, peer, pair, private_data).map(Self::Verbs)
            }
            QueuePair::Soft(pair) => {
                soft::Link::connect(local, peer, pair, private_data).map(Box::new).map(Self::Soft)
            }
            _ => Err(wrong_kind()),
        }
    }

    pub fn local_addr(&self) -> SocketAddr {
        either!(self, link => link.local_addr())
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        either!(self, link => link.descriptor())
    }

    /// Takes the handshake's next steps, which bring `pair` up.
    pub fn next_change(&self, pair: &QueuePair) -> Result<Option<LinkChange>> {
        match (self, pair) {
            (Self::Verbs(link), QueuePair::Verbs(pair)) => link.next_change(pair),
            (Self::Soft(link), QueuePair::Soft(pair)) => link.next_change(pair),
            _ => Err(mixed_providers()),
        }
    }

    /// Asks the peer to disconnect, or confirms its request. Harmless in any state.
    pub fn disconnect(&self) {
        either!(self, link => link.disconnect());
    }
}

/// librdmacm lets a listener give no reason but its application's, so this one goes in the data.
pub(super) const MTU_TOO_LARGE: &[u8] = b"path MTU exceeds the port's\0";

/// Whether the peer might accept the same request with a smaller MTU.
pub(super) fn is_about_mtu(reason: RejectReason, private_data: &[u8]) -> bool {
    reason == RejectReason::INVALID_MTU || private_data.starts_with(MTU_TOO_LARGE)
}

/// Both providers word a failed handshake alike.
pub(super) fn rejection(peer: SocketAddr, reason: RejectReason, private_data: &[u8]) -> Error {
    let explanation = match reason {
        RejectReason::NO_SUCH_SERVICE => return nobody_listens(peer),
        RejectReason::CONSUMER => {
            "its application declined, or is out of memory or backlog; see the peer's log"
                .to_owned()
        }
        RejectReason::TIMEOUT => "it gave up waiting for this end".to_owned(),
        RejectReason::INVALID_MTU => {
            "it cannot use the path's MTU; give both ends the same".to_owned()
        }
        RejectReason(code) => format!("connection manager reason {code}"),
    };
    Error::rejected(format!("{peer} rejected the connection: {explanation}"), private_data)
}

pub(super) fn nobody_listens(peer: SocketAddr) -> Error {
    let message =
        format!("nobody listens on {peer}; start the server, or check its address and port");
    Error::new(ErrorKind::Refused, message)
}

pub(super) fn unreachable_host(peer: SocketAddr, cause: std::io::Error) -> Error {
    let message =
        format!("cannot reach {peer}: {cause}; check the address, and that the host is up");
    Error::with_source(ErrorKind::Unreachable, message, cause)
}

pub(super) fn no_answer(peer: SocketAddr) -> Error {
    let message = format!("{peer} did not answer; check that it is up, and that UDP reaches it");
    Error::new(ErrorKind::TimedOut, message)
}
