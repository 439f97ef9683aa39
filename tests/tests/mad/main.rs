//! `rdma_mad::Client` as a whole, with its tasks and sockets, against a stand-in for ibsim.

mod lifetime;
mod paths;
mod queries;
mod simulator;
mod subscriptions;

use rdma_mad::ErrorKind;

fn kind<T: std::fmt::Debug>(result: rdma_mad::Result<T>) -> ErrorKind {
    result.unwrap_err().kind()
}
