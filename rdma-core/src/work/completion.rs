//! How an operation ends. Either way its buffers come back.

use std::{fmt, io};

use super::{Request, Status, Work};
use crate::{Buffer, Error, ErrorKind};

/// An operation that succeeded.
#[derive(Debug)]
pub struct Completion {
    pub(crate) work: Work,
    /// Of a receive only.
    pub(crate) received_len: u32,
    pub(crate) immediate: Option<u32>,
    pub(crate) remote_write: bool,
}

impl Completion {
    /// How many bytes were sent, written, read or received.
    pub fn byte_len(&self) -> usize {
        if self.work.is_receive() {
            return self.received_len as usize;
        }
        self.work.requests().iter().map(|request| request.buffers.total_len()).sum()
    }

    /// The value that the peer [added](Request::with_immediate) to what this receive took.
    pub fn immediate(&self) -> Option<u32> {
        self.immediate
    }

    /// Whether this receive took a write with immediate data rather than a message. Its buffers
    /// are then empty, and [`byte_len`](Self::byte_len) is the length of the write.
    pub fn is_remote_write(&self) -> bool {
        self.remote_write
    }

    /// The requests that completed.
    pub fn requests(&self) -> &[Request] {
        self.work.requests()
    }

    /// The work, which can be posted again.
    #[inline]
    pub fn into_work(self) -> Work {
        self.work
    }

    /// The first buffer of the first request. Any others are dropped.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.work.into_buffer()
    }
}

/// An [`Error`], with what the failed call was given. `?` turns it into the error alone.
pub struct Failure<T> {
    error: Error,
    status: Option<Status>,
    completed: u16,
    returned: Option<T>,
}

impl<T> Failure<T> {
    /// A call that failed before it did anything with `returned`.
    pub fn new(error: Error, returned: T) -> Self {
        Self { error, status: None, completed: 0, returned: Some(returned) }
    }

    pub(crate) fn empty_handed(error: Error) -> Self {
        Self { error, status: None, completed: 0, returned: None }
    }

    pub(crate) fn with_status(self, status: Status, completed: u16) -> Self {
        Self { status: Some(status), completed, ..self }
    }

    /// Why it failed. An operation that was flushed gives the cause of the flush.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The kind of the error.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// What the device reported, if the operation reached it and came back.
    pub fn status(&self) -> Option<Status> {
        self.status
    }

    /// How many requests at the start of a batch are known to have succeeded.
    pub fn completed(&self) -> usize {
        self.completed.into()
    }

    /// What the call was given.
    ///
    /// `None` if it was given nothing, or if the device may still be using the memory: after the
    /// device or the runtime went away with the operation in flight. The queue pair then frees the
    /// buffers when it is dropped.
    pub fn into_inner(self) -> Option<T> {
        self.returned
    }

    /// Converts what is handed back.
    pub fn and_then<U>(self, convert: impl FnOnce(T) -> Option<U>) -> Failure<U> {
        let Self { error, status, completed, returned } = self;
        Failure { error, status, completed, returned: returned.and_then(convert) }
    }
}

impl<T> fmt::Debug for Failure<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> fmt::Display for Failure<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<T> std::error::Error for Failure<T> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

impl<T> From<Failure<T>> for Error {
    fn from(failure: Failure<T>) -> Self {
        failure.error
    }
}

impl<T> From<Failure<T>> for io::Error {
    fn from(failure: Failure<T>) -> Self {
        failure.error.into()
    }
}
