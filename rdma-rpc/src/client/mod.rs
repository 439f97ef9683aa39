//! The calling end.
//!
//! A [`Call`] puts its request in the `queue` that a client's clones share. The `connector` task
//! makes a connection whenever calls wait for one, and that connection's task, in its `role`, takes
//! calls from the queue and puts their results back.

mod call;
mod connector;
mod handle;
mod options;
mod queue;
mod role;

pub use call::Call;
pub use handle::Client;
pub use options::ClientOptions;
