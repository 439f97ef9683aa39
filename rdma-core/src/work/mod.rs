//! What is posted, and what comes back.

#![forbid(unsafe_code)]

mod completion;
mod fields;
mod report;
mod request;
mod status;
mod work_id;

pub use completion::{Completion, Failure};
pub use fields::{Fields, VlanTag};
pub(crate) use report::{Report, Sender};
pub use request::{Request, RequestKind, Work};
pub use status::Status;
pub(crate) use status::{Reason, WorkKind};
pub(crate) use work_id::{SlotKey, WorkId};
