//! The error type.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::{fmt, io};

/// The result of a fallible RDMA call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs. The [`Error`]'s text gives people the cause and the remedy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is malformed, or past a limit that the text names.
    InvalidInput,
    /// No device has the name or serves the address.
    NoDevice,
    /// The device failed or was removed.
    DeviceLost,
    /// The device cannot do what was asked.
    Unsupported,
    /// The process lacks a permission.
    PermissionDenied,
    /// Locked memory, descriptors or a device's tables ran out.
    ResourcesExhausted,
    /// A queue or pool is full, and the call was one that does not wait.
    WouldBlock,
    /// Something already listens on the address.
    AddressInUse,
    /// The address is not one of this host's.
    AddressUnavailable,
    /// Nobody listens on the peer's port.
    Refused,
    /// The peer declined the connection; see [`Error::rejection_data`].
    Rejected,
    /// The peer's name does not resolve, or no route leads to it.
    Unreachable,
    /// The peer did not answer in time.
    TimedOut,
    /// The queue pair has not been connected yet.
    NotConnected,
    /// Either end closed the connection.
    Disconnected,
    /// The peer stopped acknowledging.
    PeerLost,
    /// The peer refused a key, a range or a kind of access.
    RemoteAccess,
    /// A message is larger than its receiver takes.
    MessageTooLarge,
    /// The peer sent something that the protocol in use does not allow.
    Protocol,
    /// The queue pair failed for a reason that has no kind of its own.
    QueuePairFailed,
    /// The runtime or loop that drove the operation is gone.
    Shutdown,
    /// Any other failure; see [`Error::os_error`].
    Other,
}

/// A failure, with its cause and remedy in the text. It is cheap to clone, since one cause may
/// answer many waiters.
///
/// The text includes the operating system's words. So the error has no
/// [`source`](std::error::Error::source), which a report of the whole chain would print again;
/// [`os_error`](Self::os_error) gives that error to programs.
#[derive(Clone, thiserror::Error)]
#[error(transparent)]
pub struct Error(Arc<Details>);

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct Details {
    kind: ErrorKind,
    message: String,
    os_error: Option<io::Error>,
    rejection_data: Option<Vec<u8>>,
}

impl Error {
    /// An error of `kind` that reads `message`.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Arc::new(Details { kind, message, os_error: None, rejection_data: None }))
    }

    /// A failed system call. `action` completes "cannot ...", and the remedy is added where the
    /// error number implies one.
    #[cold]
    pub fn os(action: impl fmt::Display, source: impl Into<io::Error>) -> Self {
        let source = source.into();
        let (kind, remedy) = match source.raw_os_error().unwrap_or(0) {
            libc::EMFILE => (ErrorKind::ResourcesExhausted, "; raise `ulimit -n`"),
            libc::ENOMEM | libc::ENFILE | libc::ENOSPC => (ErrorKind::ResourcesExhausted, ""),
            libc::EACCES | libc::EPERM => (ErrorKind::PermissionDenied, ""),
            libc::EADDRINUSE => (ErrorKind::AddressInUse, "; choose another port"),
            libc::EADDRNOTAVAIL => {
                (ErrorKind::AddressUnavailable, "; use an address that `ip address` lists")
            }
            libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ENETDOWN | libc::EHOSTDOWN => {
                (ErrorKind::Unreachable, "; check the address and `ip route`")
            }
            libc::ENODEV => (ErrorKind::NoDevice, ""),
            libc::EOPNOTSUPP | libc::EAFNOSUPPORT => (ErrorKind::Unsupported, ""),
            libc::ETIMEDOUT => (ErrorKind::TimedOut, ""),
            libc::EINVAL => (ErrorKind::InvalidInput, ""),
            _ => (ErrorKind::Other, ""),
        };
        let message = format!("cannot {action}: {source}{remedy}");
        Self::with_os_error(kind, message, source)
    }

    pub(crate) fn with_os_error(kind: ErrorKind, message: String, source: io::Error) -> Self {
        Self(Arc::new(Details { kind, message, os_error: Some(source), rejection_data: None }))
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn peer_disconnected() -> Self {
        Self::new(ErrorKind::Disconnected, "the peer closed the connection")
    }

    pub(crate) fn rejected(message: String, data: &[u8]) -> Self {
        let (kind, rejection_data) = (ErrorKind::Rejected, Some(data.to_vec()));
        Self(Arc::new(Details { kind, message, os_error: None, rejection_data }))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The error of the system call or the verb that failed, if one did.
    #[doc(alias = "errno")]
    pub fn os_error(&self) -> Option<&io::Error> {
        self.0.os_error.as_ref()
    }

    /// The private data that a peer sent with its rejection, padded with zeros.
    pub fn rejection_data(&self) -> Option<&[u8]> {
        self.0.rejection_data.as_deref()
    }
}

// `unwrap` and a failed `main` print the `Debug` form, so it has to read as well as `Display` does.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind as Io;
        let kind = match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::MessageTooLarge => Io::InvalidInput,
            ErrorKind::NoDevice => Io::NotFound,
            ErrorKind::DeviceLost => Io::NetworkDown,
            ErrorKind::Unsupported => Io::Unsupported,
            ErrorKind::PermissionDenied | ErrorKind::RemoteAccess => Io::PermissionDenied,
            ErrorKind::ResourcesExhausted => Io::QuotaExceeded,
            ErrorKind::WouldBlock => Io::WouldBlock,
            ErrorKind::AddressInUse => Io::AddrInUse,
            ErrorKind::AddressUnavailable => Io::AddrNotAvailable,
            ErrorKind::Refused | ErrorKind::Rejected => Io::ConnectionRefused,
            ErrorKind::Unreachable => Io::HostUnreachable,
            ErrorKind::TimedOut => Io::TimedOut,
            ErrorKind::NotConnected => Io::NotConnected,
            ErrorKind::Disconnected => Io::BrokenPipe,
            ErrorKind::PeerLost => Io::ConnectionReset,
            ErrorKind::Protocol => Io::InvalidData,
            ErrorKind::QueuePairFailed => Io::ConnectionAborted,
            ErrorKind::Shutdown | ErrorKind::Other => Io::Other,
        };
        io::Error::new(kind, error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_of_errors_prints_the_cause_once() {
        let error = Error::os("listen", io::Error::from_raw_os_error(libc::EADDRINUSE));
        assert_eq!(error.os_error().unwrap().raw_os_error(), Some(libc::EADDRINUSE));
        let first: &dyn std::error::Error = &io::Error::from(error);
        let chain = std::iter::successors(Some(first), |error| error.source());
        let report: String = chain.map(ToString::to_string).collect();
        assert_eq!(report.matches("os error").count(), 1, "{report}");
    }
}
