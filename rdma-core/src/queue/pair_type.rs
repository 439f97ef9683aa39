//! The types of queue that share the completion path, and how their failures differ.

use crate::address::Mtu;
use crate::error::{Error, ErrorKind};
use crate::work::Status;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum QueuePairType {
    Connected,
    Datagrams(Mtu),
    Frames,
    SharedReceives,
}

impl QueuePairType {
    /// Whether a request that failed with `status` means that the whole queue has.
    pub(super) fn fails_with(self, status: Status) -> bool {
        match self {
            Self::Connected => true,
            // Any stranger can send something that is too long, and that must not stop the queue.
            Self::Datagrams(_) | Self::Frames => status == Status::FLUSHED,
            Self::SharedReceives => false,
        }
    }

    /// Explains the failures that mean something else where there is no connection to end.
    pub(super) fn explain(self, status: Status, is_receive: bool) -> Option<Error> {
        let (kind, message) = match (self, status) {
            (Self::Frames, Status::LOCAL_LENGTH_ERROR) if !is_receive => (
                ErrorKind::MessageTooLarge,
                "the frame is larger than the interface's MTU allows, and was not sent",
            ),
            (Self::Frames, Status::LOCAL_OPERATION_ERROR) if !is_receive => (
                ErrorKind::WouldBlock,
                "the interface did not take the frame, most likely because its queue is full",
            ),
            (Self::Datagrams(_) | Self::Frames, Status::LOCAL_LENGTH_ERROR) => (
                ErrorKind::MessageTooLarge,
                "what arrived is larger than the receive, and was dropped; post larger receives",
            ),
            (Self::SharedReceives, Status::FLUSHED) => (
                ErrorKind::QueuePairFailed,
                "the queue pair that had taken this shared receive failed; post it again",
            ),
            _ => return None,
        };
        Some(Error::new(kind, message))
    }
}
