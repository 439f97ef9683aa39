//! The completion path loses no result and no wake-up, whatever other code and the device do.
//! These tests use rdma-core alone, so that no runtime's activity hides a missing wake-up.

mod bystanders;
mod device_faults;
mod doorbells;
mod event_loop;
mod fixture;
mod teardown;
