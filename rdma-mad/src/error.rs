//! The error type.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::{fmt, io};

/// The result of a fallible management call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The category of an [`Error`], for programs to match on. The error's text gives people the cause
/// and the remedy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is malformed, or past a limit that the text names.
    InvalidInput,
    /// There is no such device, port or simulator.
    NoDevice,
    /// The device was removed, or the simulator exited.
    DeviceLost,
    /// The process may not open the device, or the subnet administrator denied the request.
    PermissionDenied,
    /// The port is on Ethernet: RoCE has no subnet administrator, SMPs or LIDs.
    EthernetPort,
    /// The port knows of no subnet manager.
    NoSubnetManager,
    /// No record matches the query.
    NoRecord,
    /// Several records match a query for one, or a table is more than the responder will send.
    TooManyRecords,
    /// No attempt was answered.
    TimedOut,
    /// The responder was still busy at the last attempt.
    Busy,
    /// The transport cut the reply short.
    Truncated,
    /// The reply is malformed, or does not answer the request.
    Protocol,
    /// The responder or the transport cannot do what was asked.
    Unsupported,
    /// The responder refused the request for another reason; see [`Error::status`].
    Rejected,
    /// Another client already receives the port's reports, or the simulator has no free slot.
    InUse,
    /// A subscription missed some notices. It remains usable.
    Lagged,
    /// The client was closed, or its runtime is gone.
    Shutdown,
    /// Any other failure. See [`Error::os_error`].
    Other,
    /// The switches' forwarding tables do not lead to a LID.
    NoRoute,
}

/// A failed management call. It is cheap to clone, since one cause may fail many requests.
///
/// Its text holds the whole cause, including the operating system's words, and a remedy if there is
/// one. So it has no [`source`](std::error::Error::source), which would repeat them;
/// [`os_error`](Self::os_error) gives that error to programs.
#[derive(Clone, thiserror::Error)]
#[error(transparent)]
pub struct Error(Arc<Details>);

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct Details {
    kind: ErrorKind,
    message: String,
    status: Option<u16>,
    os_error: Option<Arc<io::Error>>,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, message: message.into(), status: None, os_error: None }))
    }

    /// An error for a failed system call. `action` completes the phrase "cannot ...", and `remedy`
    /// may be empty.
    #[cold]
    pub(crate) fn os(
        kind: ErrorKind,
        action: impl fmt::Display,
        cause: io::Error,
        remedy: &str,
    ) -> Self {
        let separator = if remedy.is_empty() { "" } else { "; " };
        let message = format!("cannot {action}: {cause}{separator}{remedy}");
        Self(Arc::new(Details { kind, message, status: None, os_error: Some(Arc::new(cause)) }))
    }

    pub(crate) fn with_status(kind: ErrorKind, message: String, status: u16) -> Self {
        Self(Arc::new(Details { kind, message, status: Some(status), os_error: None }))
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn malformed(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Protocol, message)
    }

    pub(crate) fn ethernet(port: impl fmt::Display) -> Self {
        let message = format!(
            "{port} is on Ethernet, and RoCE has no subnet administrator, SMPs or LIDs; use an \
             InfiniBand port"
        );
        Self::new(ErrorKind::EthernetPort, message)
    }

    /// Prefixes the text with what was being attempted. `action` completes the phrase "cannot ...".
    #[cold]
    pub(crate) fn during(self, action: impl fmt::Display) -> Self {
        let message = format!("cannot {action}: {self}");
        Self(Arc::new(Details { message, os_error: self.0.os_error.clone(), ..*self.0 }))
    }

    pub(crate) fn shutdown() -> Self {
        Self::new(ErrorKind::Shutdown, "the client was closed, or its runtime has shut down")
    }

    /// Whether every later call on the same client fails too.
    pub(crate) fn is_fatal(&self) -> bool {
        matches!(self.kind(), ErrorKind::DeviceLost | ErrorKind::Shutdown)
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The status field of the reply, if the responder reported the failure.
    pub fn status(&self) -> Option<u16> {
        self.0.status
    }

    /// The error of the system call that failed, if one did.
    #[doc(alias = "errno")]
    pub fn os_error(&self) -> Option<&io::Error> {
        self.0.os_error.as_deref()
    }
}

// `unwrap` and a failed `main` print the `Debug` form, so it has to read as well as `Display`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use ErrorKind as Mad;
        let kind = match error.kind() {
            Mad::InvalidInput | Mad::TooManyRecords => io::ErrorKind::InvalidInput,
            Mad::NoDevice | Mad::NoRecord => io::ErrorKind::NotFound,
            Mad::DeviceLost | Mad::NoSubnetManager => io::ErrorKind::NetworkDown,
            Mad::NoRoute => io::ErrorKind::HostUnreachable,
            Mad::PermissionDenied => io::ErrorKind::PermissionDenied,
            Mad::EthernetPort | Mad::Unsupported => io::ErrorKind::Unsupported,
            Mad::TimedOut => io::ErrorKind::TimedOut,
            Mad::Busy | Mad::InUse => io::ErrorKind::ResourceBusy,
            Mad::Truncated | Mad::Protocol => io::ErrorKind::InvalidData,
            Mad::Rejected | Mad::Lagged | Mad::Shutdown | Mad::Other => io::ErrorKind::Other,
        };
        io::Error::new(kind, error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_of_errors_prints_the_cause_once() {
        let cause = io::Error::other("no such luck");
        let error = Error::os(ErrorKind::Other, "open", cause, "").during("query");
        let first: &dyn std::error::Error = &error;
        let chain = std::iter::successors(Some(first), |error| error.source());
        let lines: Vec<_> = chain.map(ToString::to_string).collect();
        assert_eq!(lines, ["cannot query: cannot open: no such luck"]);
    }

    #[test]
    fn the_error_number_outlives_added_context() {
        let error = Error::os(ErrorKind::Other, "open", io::Error::from_raw_os_error(13), "");
        assert_eq!(error.during("query").os_error().and_then(io::Error::raw_os_error), Some(13));
        assert!(Error::shutdown().during("query").os_error().is_none());
    }
}
