//! Bulk transfers between a user's memory and a peer's.

mod plan;
mod request;
mod running;

pub use plan::{Page, Progress};
pub use request::Transfer;
pub use running::RunningTransfer;
