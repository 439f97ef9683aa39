//! What is posted, and what comes back.

#![forbid(unsafe_code)]

mod address_handle;
mod completion;
mod fields;
mod raw;
mod report;
mod request;
mod status;
mod work_id;

pub use address_handle::AddressHandle;
pub(crate) use address_handle::RawAddressHandle;
pub use completion::{Completion, Failure};
pub use fields::{Fields, Timestamp, VlanTag};
pub(crate) use raw::{Posted, RawCompletion};
pub(crate) use report::{Report, Sender};
pub use request::{Request, RequestKind, Work};
pub use status::Status;
pub(crate) use status::{Reason, WorkKind};
pub(crate) use work_id::{SlotKey, WorkId};
