//! Completion statuses, and what they mean for the user.

use crate::error::{Error, ErrorKind};

/// A work completion's status, numbered as in verbs. Devices may report values not named here.
#[doc(alias("ibv_wc_status"))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Status(u8);

/// What a request or a batch does, as far as counting it and explaining its failure need to know.
// It is a whole word, so that copying a struct that contains it needs no partial loads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub(crate) enum WorkKind {
    /// Work of which some goes into one of the peer's receives.
    Message,
    OneSided,
    Receive,
    /// A write that carries nothing, so nobody needs to wait for it or hear that it was lost.
    Probe,
}

/// What a provider knows about a failure beyond its status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    Unstated,
    PeerDisconnected,
    /// The peer's host says that nothing has its port open.
    PortClosed,
    /// The process that has the peer's port does not know the queue pair.
    PeerReset,
    /// The socket beside the shared memory has closed.
    PeerEnded,
    /// The shared memory holds something that no correct peer writes.
    PeerCorrupt,
    /// The path does not carry packets of the agreed MTU.
    PacketTooLarge,
    /// The peer asked for an access that was refused.
    AccessRefused,
    InterfaceDown,
}

impl Status {
    /// The operation succeeded.
    pub const SUCCESS: Self = Self(0);
    /// A message did not fit the receive.
    pub const LOCAL_LENGTH_ERROR: Self = Self(1);
    /// The device found the request itself at fault.
    pub const LOCAL_OPERATION_ERROR: Self = Self(2);
    /// The device refused a local buffer.
    pub const LOCAL_PROTECTION_ERROR: Self = Self(4);
    /// The queue pair had failed before the operation's turn came.
    pub const FLUSHED: Self = Self(5);
    /// The peer's response made no sense.
    pub const BAD_RESPONSE: Self = Self(7);
    /// A peer's write with immediate data was refused.
    pub const LOCAL_ACCESS_ERROR: Self = Self(8);
    /// The peer refused the request: usually a message larger than its receive.
    pub const REMOTE_INVALID_REQUEST: Self = Self(9);
    /// The peer refused the key, the range or the kind of access.
    pub const REMOTE_ACCESS_ERROR: Self = Self(10);
    /// The peer could not carry the request out.
    pub const REMOTE_OPERATION_ERROR: Self = Self(11);
    /// The peer did not acknowledge.
    pub const RETRY_EXCEEDED: Self = Self(12);
    /// The peer had no receive for the message, however often it was sent.
    pub const RNR_RETRY_EXCEEDED: Self = Self(13);

    #[inline]
    pub(crate) const fn new(code: u8) -> Self {
        Self(code)
    }

    /// The value in verbs' `enum ibv_wc_status`.
    #[inline]
    pub const fn code(self) -> u8 {
        self.0
    }

    /// Turns a failure into an error, or into `None` if it is a flush that says nothing of its
    /// cause.
    #[cold]
    pub(crate) fn explain(self, reason: Reason, work: WorkKind) -> Option<Error> {
        let (kind, message) = match (reason, self) {
            (Reason::PeerDisconnected, _) => return Some(Error::peer_disconnected()),
            (Reason::PortClosed, _) => {
                (ErrorKind::PeerLost, "the peer's port is closed: its process has ended")
            }
            (Reason::PeerReset, _) => (
                ErrorKind::PeerLost,
                "the peer no longer knows this connection: its process has ended and been restarted, \
                 or has dropped it",
            ),
            (Reason::PeerEnded, _) => (ErrorKind::PeerLost, "the peer's process has ended"),
            (Reason::PeerCorrupt, _) => (
                ErrorKind::QueuePairFailed,
                "the peer has corrupted the memory that it shares with this process, which ends \
                 its connections",
            ),
            (Reason::InterfaceDown, _) => (
                ErrorKind::DeviceLost,
                "the network interface was set down or removed; make a new queue once it is up",
            ),
            (Reason::PacketTooLarge, _) => (
                ErrorKind::Unreachable,
                "the path to the peer drops packets of the agreed MTU; give the route the path's \
                 real MTU and reconnect",
            ),
            (Reason::AccessRefused, _) | (_, Self::LOCAL_ACCESS_ERROR) => (
                ErrorKind::QueuePairFailed,
                "the peer used a wrong or revoked key, or went outside the exposed memory, which \
                 ends the connection",
            ),
            (_, Self::FLUSHED) => return None,
            // Soft-RoCE reports a message that is too large with the less usual status at each end.
            (_, Self::LOCAL_LENGTH_ERROR | Self::LOCAL_OPERATION_ERROR)
                if work == WorkKind::Receive =>
            {
                (
                    ErrorKind::MessageTooLarge,
                    "the peer sent a message larger than the receive buffer, which ends the \
                 connection; raise `max_message_size` here, or post larger receives",
                )
            }
            (_, Self::REMOTE_INVALID_REQUEST | Self::REMOTE_OPERATION_ERROR)
                if work == WorkKind::Message =>
            {
                (
                    ErrorKind::MessageTooLarge,
                    "the peer refused the request, which ends the connection: most likely the message \
                 is larger than it receives; raise the peer's `max_message_size`, or send less",
                )
            }
            (_, Self::REMOTE_ACCESS_ERROR) => (
                ErrorKind::RemoteAccess,
                "the peer refused access, which ends the connection: the key is wrong or revoked, \
                 the range is out of bounds, or that access was not granted; get a current region \
                 from the peer",
            ),
            (_, Self::RETRY_EXCEEDED) => (
                ErrorKind::PeerLost,
                "the peer stopped acknowledging: it is gone or unreachable, or its queue pair has \
                 failed; reconnect, or raise `peer_timeout` if it is only slow",
            ),
            (_, Self::RNR_RETRY_EXCEEDED) => (
                ErrorKind::QueuePairFailed,
                "the peer had no receive for the message, which ends the connection; post receives \
                 sooner there, or raise `rnr_retry_count` here or `rnr_timer` there",
            ),
            (_, Self::REMOTE_INVALID_REQUEST | Self::REMOTE_OPERATION_ERROR) => {
                (ErrorKind::QueuePairFailed, "the peer's device could not carry the request out")
            }
            (_, Self::BAD_RESPONSE) => {
                (ErrorKind::QueuePairFailed, "the peer's response does not match the request")
            }
            (_, Self(code)) => {
                let message = format!("the device failed the operation with verbs status {code}");
                return Some(Error::new(ErrorKind::QueuePairFailed, message));
            }
        };
        Some(Error::new(kind, message))
    }
}
