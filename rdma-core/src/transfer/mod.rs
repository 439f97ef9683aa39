//! Moves data between a user's memory and a peer's: transfers, their notices, and grants.

mod grant;
mod job;
mod notice;
mod plan;
mod request;
mod running;
mod send;
mod sliced;

use std::sync::Arc;

pub use grant::Grant;
pub use notice::NoticeFilter;
pub use plan::Page;
pub use request::{Progress, Transfer};
pub use running::RunningTransfer;
pub use sliced::SlicedTransfer;

use crate::queue::QueuePair;

const OTHER_DOMAIN: &str = "the memory is registered in another protection domain than the connection's; \
     `register_in` adds one";

/// What a transfer or a grant can use: a connection or a queue pair, also in an `Arc`.
pub trait AsQueuePair {
    /// The queue pair that carries the work.
    fn as_queue_pair(&self) -> &QueuePair;
}

impl<T: AsRef<QueuePair> + ?Sized> AsQueuePair for T {
    fn as_queue_pair(&self) -> &QueuePair {
        self.as_ref()
    }
}

/// Marks a type that wraps a [`QueuePair`], so that an `Arc` of it is [`AsQueuePair`] too.
pub trait WrapsQueuePair: AsRef<QueuePair> {}

impl<T: WrapsQueuePair> AsQueuePair for Arc<T> {
    fn as_queue_pair(&self) -> &QueuePair {
        (**self).as_ref()
    }
}
