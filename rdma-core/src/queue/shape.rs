//! The kinds of queue that share the completion path, and the rules in which they differ.

use crate::{Capabilities, Error, ErrorKind, Mtu, ProtectionDomain, Request, RequestKind};
use crate::{Result, Status};

const ETHERNET_HEADER_LEN: usize = 14;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    Connected,
    Datagrams(Mtu),
    Frames,
    SharedReceives,
}

impl Shape {
    /// Whether a request that failed with `status` means that the whole queue has.
    pub(super) fn ends_with(self, status: Status) -> bool {
        match self {
            Self::Connected => true,
            // Any stranger can send something too long.
            Self::Datagrams(_) | Self::Frames => status == Status::FLUSHED,
            Self::SharedReceives => false,
        }
    }

    /// The failures that read differently where there is no connection to end.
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

    /// The rules for all but a connection's sends, writes and reads.
    pub(super) fn check(self, request: &Request, domain: &ProtectionDomain) -> Result<()> {
        let len = request.buffers.total_len();
        let problem = match (self, request.kind, &request.destination) {
            (Self::Datagrams(mtu), RequestKind::Send, Some(_)) if len > mtu.bytes() => {
                let message = format!("a datagram holds {mtu} bytes on this port, not {len}");
                return Err(Error::new(ErrorKind::MessageTooLarge, message));
            }
            (Self::Datagrams(_), RequestKind::Send, Some(handle)) if handle.domain() == domain => {
                return Ok(());
            }
            (Self::Datagrams(_), RequestKind::Send, Some(_)) => {
                "the address handle is from another protection domain"
            }
            (Self::Datagrams(_), RequestKind::Send, None) => {
                "a datagram needs a destination; add one with `Request::to`"
            }
            (_, _, Some(_)) => "only a datagram's send takes an address handle",
            (Self::Frames, RequestKind::Send, _) if request.immediate.is_some() => {
                "a frame cannot carry immediate data"
            }
            (Self::Frames, RequestKind::Send, _) if len < ETHERNET_HEADER_LEN => {
                "a frame starts with its Ethernet header, of 14 bytes"
            }
            (Self::Frames, RequestKind::Send, _) => return Ok(()),
            (Self::Connected, ..) => return check_atomic(request, domain),
            _ => "without a connection there are only sends",
        };
        Err(Error::invalid(problem))
    }
}

fn check_atomic(request: &Request, domain: &ProtectionDomain) -> Result<()> {
    domain.device().require(Capabilities::ATOMICS)?;
    let (len, address) = (request.buffers.total_len(), request.remote_address);
    if len != 8 {
        return Err(Error::invalid(format!("an atomic operation's result is 8 bytes, not {len}")));
    }
    if address % 8 != 0 {
        let message =
            format!("an atomic operation needs an address aligned to 8, not {address:#x}");
        return Err(Error::invalid(message));
    }
    Ok(())
}
