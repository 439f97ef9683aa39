//! The error of a call.

use std::fmt;
use std::sync::Arc;

use crate::status::{Code, Status};

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs. The [`Error`]'s text gives people the cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The server answered with a [`Status`].
    Status,
    /// The call's deadline passed.
    TimedOut,
    /// No connection could be made, or the server could not accept any more.
    Connect,
    /// The connection ended before the reply had arrived.
    ConnectionLost,
    /// A body is past the agreed `max_body_size`, or does not fit the memory that was given for it.
    TooLarge,
    /// Memory could not be registered, is in use, or is in another protection domain.
    Memory,
    /// An option is out of range.
    InvalidInput,
}

/// Why a call failed, and whether it [may have run](Self::may_have_run) all the same.
///
/// # Examples
///
/// ```
/// use rdma_rpc::{Bytes, Client, Code, Result};
///
/// async fn get(client: &Client, key: &'static str) -> Result<Option<Bytes>> {
///     match client.call(1, key).await {
///         Ok(value) => Ok(Some(value)),
///         Err(error) if error.code() == Some(Code::NOT_FOUND) => Ok(None),
///         Err(error) => Err(error),
///     }
/// }
/// ```
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    may_have_run: bool,
    cause: Arc<Cause>,
}

enum Cause {
    Status(Status),
    Transport(&'static str, rdma_async::Error),
    Text(String),
}

impl Error {
    fn with_cause(kind: ErrorKind, cause: Cause) -> Self {
        Self { kind, may_have_run: true, cause: Arc::new(cause) }
    }

    pub(crate) fn new(kind: ErrorKind, text: impl Into<String>) -> Self {
        Self::with_cause(kind, Cause::Text(text.into()))
    }

    pub(crate) fn invalid(text: String) -> Self {
        Self::new(ErrorKind::InvalidInput, text).never_sent()
    }

    pub(crate) fn timed_out() -> Self {
        Self::new(ErrorKind::TimedOut, "the call's deadline passed")
    }

    pub(crate) fn connect(action: &'static str, cause: rdma_async::Error) -> Self {
        Self::with_cause(ErrorKind::Connect, Cause::Transport(action, cause)).never_sent()
    }

    pub(crate) fn connection_lost(cause: rdma_async::Error) -> Self {
        Self::with_cause(ErrorKind::ConnectionLost, Cause::Transport("the connection ended", cause))
    }

    pub(crate) fn memory(cause: rdma_async::Error) -> Self {
        Self::with_cause(ErrorKind::Memory, Cause::Transport("cannot move the body", cause))
    }

    pub(crate) fn never_sent(self) -> Self {
        Self { may_have_run: false, ..self }
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the call may have reached the server. If not, it was never sent, and repeating it is
    /// safe whatever its method does.
    pub fn may_have_run(&self) -> bool {
        self.may_have_run
    }

    /// The server's answer, if the kind is [`Status`](ErrorKind::Status).
    pub fn status(&self) -> Option<&Status> {
        match &*self.cause {
            Cause::Status(status) => Some(status),
            _ => None,
        }
    }

    /// The code of the [`status`](Self::status).
    pub fn code(&self) -> Option<Code> {
        self.status().map(Status::code)
    }

    /// The failure of the connection or the memory, if that was the cause. The text of this error
    /// includes it, so it is not also the [`source`](std::error::Error::source).
    pub fn transport(&self) -> Option<&rdma_async::Error> {
        match &*self.cause {
            Cause::Transport(_, cause) => Some(cause),
            _ => None,
        }
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        Self::with_cause(ErrorKind::Status, Cause::Status(status))
    }
}

/// Lets a handler pass on the failure of a call that it made, or of reading its body.
impl From<Error> for Status {
    fn from(error: Error) -> Self {
        if let Some(status) = error.status() {
            return status.clone();
        }
        let code = match error.kind {
            ErrorKind::TimedOut => Code::DEADLINE_EXCEEDED,
            ErrorKind::Connect | ErrorKind::ConnectionLost => Code::UNAVAILABLE,
            ErrorKind::TooLarge | ErrorKind::Memory => Code::RESOURCE_EXHAUSTED,
            ErrorKind::Status | ErrorKind::InvalidInput => Code::INTERNAL,
        };
        Self::new(code, error.to_string())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.cause {
            Cause::Status(status) => status.fmt(f),
            Cause::Transport(action, cause) => write!(f, "{action}: {cause}"),
            Cause::Text(text) => f.write_str(text),
        }
    }
}

// `unwrap` and a failed `main` print the `Debug` form, so it has to read as well as `Display` does.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl std::error::Error for Error {}
