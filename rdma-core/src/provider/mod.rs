//! The seam between the portable layers and the two providers.
//!
//! `api` says what a provider owes, with a trait for each kind of object. `verbs` and `soft`
//! implement it. `dispatch` gives the layers above one type for each kind, which holds either
//! provider's object and calls it without a virtual call.

mod api;
mod dispatch;
mod soft;
mod verbs;

pub(crate) use api::{CmEvent, POLL_BATCH, PostError, RECEIVE_CHAIN, RequestDetails};
#[cfg(all(test, rdma_loom))]
pub(crate) use api::{FatalErrorHandler, FlushEvent};
pub(crate) use dispatch::{
    CmId, CompletionQueue, ConnectRequest, Device, Domain, Listener, Registration, RssGroup,
    Subscription, Window, WorkQueue,
};
pub(crate) use verbs::{
    adapter_at, adapter_names, kernel_has_adapters, load_libraries, why_no_adapters,
};
