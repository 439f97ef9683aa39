//! A server's answer to a call that it did not carry out.

use std::fmt::{self, Write};

/// Why a call failed, for programs. The named codes have gRPC's numbers and meanings, and an
/// application may use any others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Code(u32);

macro_rules! codes {
    ($($(#[$doc:meta])* $name:ident = $number:literal,)*) => {
        impl Code {
            $($(#[$doc])* pub const $name: Self = Self($number);)*

            fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$name => Some(stringify!($name)),)*
                    _ => None,
                }
            }
        }
    };
}

codes! {
    /// The handler was dropped before it had finished.
    CANCELLED = 1,
    /// The service failed with an error that is not a [`Status`].
    UNKNOWN = 2,
    /// The request is malformed.
    INVALID_ARGUMENT = 3,
    /// The deadline passed.
    DEADLINE_EXCEEDED = 4,
    /// What the request names does not exist.
    NOT_FOUND = 5,
    /// What the request would create exists already.
    ALREADY_EXISTS = 6,
    /// The caller may not do this.
    PERMISSION_DENIED = 7,
    /// A body is past a limit, or the server lacks the memory for it.
    RESOURCE_EXHAUSTED = 8,
    /// The service is not in a state in which it can do this.
    FAILED_PRECONDITION = 9,
    /// The call lost to another, as in a conflict between transactions.
    ABORTED = 10,
    /// The request names something past the valid range.
    OUT_OF_RANGE = 11,
    /// The service has no such method.
    UNIMPLEMENTED = 12,
    /// The service is broken. A handler's panic gives this.
    INTERNAL = 13,
    /// The service cannot answer now, but may later.
    UNAVAILABLE = 14,
    /// Data has been lost or corrupted.
    DATA_LOSS = 15,
    /// The caller has not proved who it is.
    UNAUTHENTICATED = 16,
}

impl Code {
    /// The code with this number.
    pub const fn new(number: u32) -> Self {
        Self(number)
    }

    /// The code's number.
    pub const fn get(self) -> u32 {
        self.0
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => f.write_str(name),
            None => write!(f, "code {}", self.0),
        }
    }
}

impl fmt::Debug for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A code and a message, with which a handler fails a call. The caller finds it in
/// [`Error::status`](crate::Error::status).
///
/// # Examples
///
/// ```
/// use rdma_rpc::{Code, Status};
///
/// let status = Status::new(Code::NOT_FOUND, "no such key");
/// assert_eq!(status.to_string(), "NOT_FOUND: no such key");
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Status {
    code: Code,
    message: String,
}

impl Status {
    /// A status. When it is sent, a message that does not fit in one of the connection's messages
    /// is cut short.
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    /// The code.
    pub fn code(&self) -> Code {
        self.code
    }

    /// The message as the server wrote it. Unlike `Display`, this does not escape control
    /// characters.
    pub fn message(&self) -> &str {
        &self.message
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.code)?;
        self.message.chars().try_for_each(|it| match it.is_control() {
            true => write!(f, "{}", it.escape_default()),
            false => f.write_char(it),
        })
    }
}

impl std::error::Error for Status {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peers_text_cannot_control_a_terminal() {
        let status = Status::new(Code::new(77), "é\x1b[2J\n");
        assert_eq!(status.to_string(), r"code 77: é\u{1b}[2J\n");
    }
}
