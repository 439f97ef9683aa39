//! What is posted, and what comes back.

mod completion;
mod request;
mod status;

pub use completion::{Completion, Failure};
pub use request::{Request, RequestKind, Work};
pub(crate) use status::Reason;
pub use status::Status;
