//! The seam between the portable layer and the two providers. Each object is an enum, so calls
//! are dispatched statically, and objects of different providers never meet: the layer above has
//! checked that they are on one device.

mod bell;
mod cm;
mod events;
mod queues;
mod resources;
mod soft;
mod verbs;

pub(crate) use cm::{Incoming, Link, LinkChange, Listener, RequestDetails};
pub(crate) use events::Subscription;
pub(crate) use queues::{AddressHandle, QueuePair, Spreader};
pub(crate) use resources::{CompletionQueue, Device, Domain, Registration};
pub(crate) use soft::path_mtu;
pub(crate) use verbs::{
    adapter_at, adapter_names, kernel_has_adapters, load_libraries, why_no_adapters,
};

use crate::work::WorkId;
use crate::work::{Reason, Report};
use crate::{Error, Status};

/// The most completions that one poll yields. Fewer means that the queue was empty.
pub(crate) const POLL_BATCH: usize = 32;

/// The most buffers in one request.
pub(crate) const MAX_SEGMENTS: usize = 16;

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

/// Called, on any thread, when the device reports that a queue has failed for good.
pub(crate) type FatalErrorHandler = std::sync::Arc<dyn Fn(Error) + Send + Sync>;

/// When accepted requests leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Posted {
    Now,
    /// Together with later ones, when the completion queue is next polled.
    AtNextPoll,
}

pub(crate) struct PostError {
    pub error: Error,
    /// The device took some requests of the batch, and may still use their buffers.
    pub partly: bool,
}

/// Evaluates `$body` with `$inner` bound to whichever provider's object `$value` holds.
macro_rules! either {
    ($value:expr, $inner:ident => $body:expr) => {
        match $value {
            Self::Verbs($inner) => $body,
            Self::Soft($inner) => $body,
        }
    };
}
use either;

fn mixed_providers() -> Error {
    Error::invalid("objects of different devices cannot be used together")
}
