//! The connection manager's objects, and the errors of a handshake, which both providers share.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use crate::error::{Error, ErrorKind, Result};
use crate::wire::cm::RejectReason;

pub(crate) trait Listener {
    type Request;

    fn local_addr(&self) -> SocketAddr;

    /// This is readable while there may be a request.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Returns the next request without blocking. Fails only if the listener itself has.
    fn next_request(&self) -> Result<Option<(Self::Request, RequestDetails)>>;
}

pub(crate) struct RequestDetails {
    pub device: String,
    pub port: u8,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub private_data: Vec<u8>,
}

/// A request that has not been answered. Dropping it rejects the peer.
pub(crate) trait ConnectRequest {
    type Id: CmId;

    fn accept(self, pair: &<Self::Id as CmId>::Pair, private_data: &[u8]) -> Result<Self::Id>;

    fn reject(self, private_data: &[u8]) -> Result<()>;
}

/// The connection manager's state of one connection, like librdmacm's `rdma_cm_id`.
pub(crate) trait CmId {
    type Pair;

    fn local_addr(&self) -> SocketAddr;

    /// This is readable while there may be an event.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Takes the handshake's next steps, which bring `pair` up, without blocking.
    fn next_event(&self, pair: &Self::Pair) -> Result<Option<CmEvent>>;

    /// Asks the peer to disconnect, or confirms its request. It is harmless in any state.
    fn disconnect(&self);
}

pub(crate) enum CmEvent {
    /// The private data is the acceptance's, and is empty on the accepting side.
    Established {
        private_data: Vec<u8>,
    },
    Disconnected,
}

/// The private data of a rejection for the MTU. With librdmacm a listener can give no reason code
/// of its own, so the reason has to travel this way.
pub(crate) const MTU_TOO_LARGE: &[u8] = b"path MTU exceeds the port's\0";

/// Whether the peer might accept the same request with a smaller MTU.
pub(crate) fn is_about_mtu(reason: RejectReason, private_data: &[u8]) -> bool {
    reason == RejectReason::INVALID_MTU || private_data.starts_with(MTU_TOO_LARGE)
}

pub(crate) fn rejection(peer: SocketAddr, reason: RejectReason, private_data: &[u8]) -> Error {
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

pub(crate) fn nobody_listens(peer: SocketAddr) -> Error {
    let message =
        format!("nobody listens on {peer}; start the server, or check its address and port");
    Error::new(ErrorKind::Refused, message)
}

pub(crate) fn unreachable_host(peer: SocketAddr, cause: std::io::Error) -> Error {
    let message =
        format!("cannot reach {peer}: {cause}; check the address, and that the host is up");
    Error::with_os_error(ErrorKind::Unreachable, message, cause)
}

pub(crate) fn no_answer(peer: SocketAddr) -> Error {
    let message = format!("{peer} did not answer; check that it is up, and that UDP reaches it");
    Error::new(ErrorKind::TimedOut, message)
}
