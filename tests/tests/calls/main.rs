//! rdma-rpc, on the device that `RDMA_DEVICE` names.

mod bad_peers;
mod bodies;
mod cancelling;
mod crowd;
mod doorbells;
mod fixture;
mod limits;
mod restarts;
mod services;
