//! What a provider answers to a post and to a poll.

use super::{Reason, Report, Status, WorkId};

/// A completion as a device reports it. After a failure the report has only its status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RawCompletion {
    pub id: WorkId,
    /// The queue pair that the device says it is from, or zero if the device does not say.
    pub number: u32,
    pub reason: Reason,
    pub report: Report,
}

impl RawCompletion {
    #[inline]
    pub fn new(id: WorkId, report: Report) -> Self {
        Self { id, number: 0, reason: Reason::Unstated, report }
    }

    #[inline]
    pub fn of(id: WorkId, status: Status) -> Self {
        Self::new(id, Report::new(status))
    }
}

/// When accepted requests leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Posted {
    Now,
    /// Together with later ones, when the completion queue is next polled.
    AtNextPoll,
}
