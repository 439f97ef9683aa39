//! Rails whose links and devices fail.

mod failover;
mod links;
mod soft_roce;
