//! What is posted, and what comes back.

#![forbid(unsafe_code)]

mod completion;
mod fields;
mod report;
mod request;
mod status;

pub use completion::{Completion, Failure};
pub use fields::{Fields, VlanTag};
pub(crate) use report::{Report, Sender};
pub use request::{Request, RequestKind, Work};
pub(crate) use status::Reason;
pub use status::Status;
