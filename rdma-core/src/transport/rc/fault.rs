//! Why a queue pair enters the error state.

use crate::work::{Reason, Status};

/// The statuses that the oldest send and the oldest receive complete with. All later ones are
/// flushed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fault {
    pub send: Status,
    pub receive: Status,
    pub reason: Reason,
}

impl Fault {
    /// A failure that no single request caused.
    pub const fn flush(reason: Reason) -> Self {
        Self { send: Status::FLUSHED, receive: Status::FLUSHED, reason }
    }

    pub const fn peer_lost(reason: Reason) -> Self {
        Self { send: Status::RETRY_EXCEEDED, ..Self::flush(reason) }
    }

    pub const fn of_send(send: Status) -> Self {
        Self { send, ..Self::flush(Reason::Unstated) }
    }

    pub const fn of_receive(receive: Status) -> Self {
        Self { receive, ..Self::flush(Reason::Unstated) }
    }
}
