//! How an operation ends. Either way its buffers come back.

use std::time::{Duration, SystemTime};
use std::{fmt, io};

use super::{Report, Request, RequestKind, Status, VlanTag, Work};
use crate::buffer::Buffer;
use crate::error::{Error, ErrorKind};
use crate::work::Timestamp;

/// An operation that succeeded.
#[doc(alias("ibv_wc", "CQE"))]
#[derive(Debug)]
#[repr(C)]
pub struct Completion {
    pub(crate) report: Report,
    pub(crate) work: Work,
}

impl Completion {
    /// How many bytes were sent, written, read or received.
    pub fn byte_len(&self) -> usize {
        if self.work.is_receive() {
            return self.report.len as usize;
        }
        self.work.requests().iter().map(|request| request.buffers.total_len()).sum()
    }

    /// The value that the peer [added](Request::with_immediate) to what this receive took.
    pub fn immediate(&self) -> Option<u32> {
        self.report.immediate()
    }

    /// Whether this receive took a write with immediate data rather than a message. Its buffers
    /// are then empty, and [`byte_len`](Self::byte_len) is the length of the write.
    pub fn is_remote_write(&self) -> bool {
        self.report.is_remote_write()
    }

    /// The [number](crate::QueuePair::number) of the queue pair that this receive took its message
    /// from, which tells the users of a [`SharedReceiveQueue`](crate::SharedReceiveQueue) apart.
    pub fn queue_pair_number(&self) -> Option<u32> {
        self.work.is_receive().then(|| self.report.number())
    }

    /// What the peer's memory held before this atomic operation, or the last one of a batch.
    pub fn fetched(&self) -> Option<u64> {
        let is_atomic = |request: &&Request| RequestKind::is_atomic(request.kind);
        let request = self.requests().iter().rfind(is_atomic)?;
        request.buffers.first()?.first_chunk().copied().map(u64::from_ne_bytes)
    }

    /// The customer VLAN tag that was stripped from this frame, if the completion queue has
    /// [`Fields::CVLAN`](crate::Fields::CVLAN). Adapters report a tag of all zeros as none.
    #[doc(alias("ibv_wc_read_cvlan"))]
    pub fn cvlan(&self) -> Option<VlanTag> {
        self.report.cvlan()
    }

    /// When the operation completed on the device's [`Clock`](crate::Clock), if the completion
    /// queue has [`Fields::TIMESTAMP`](crate::Fields::TIMESTAMP).
    #[doc(alias("ibv_wc_read_completion_ts"))]
    pub fn timestamp(&self) -> Option<Timestamp> {
        self.report.ticks().map(Timestamp::from_ticks)
    }

    /// When the operation completed, if the completion queue has
    /// [`Fields::WALL_CLOCK`](crate::Fields::WALL_CLOCK). An adapter's wall clock is the system's
    /// only while something synchronises the two.
    #[doc(alias("ibv_wc_read_completion_wallclock_ns"))]
    pub fn wall_clock(&self) -> Option<SystemTime> {
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_nanos(self.report.wall_clock()?))
    }

    /// The requests that completed.
    pub fn requests(&self) -> &[Request] {
        self.work.requests()
    }

    /// The requests that completed, to change their buffers in place.
    pub fn requests_mut(&mut self) -> &mut [Request] {
        self.work.requests_mut()
    }

    /// The work, which can be posted again.
    #[inline]
    pub fn into_work(self) -> Work {
        self.work
    }

    /// The first buffer of the first request. Any others are dropped.
    #[inline(always)]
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

    pub(crate) fn returned(&self) -> Option<&T> {
        self.returned.as_ref()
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
