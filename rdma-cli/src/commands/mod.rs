//! One module for each command.

pub mod devices;
pub mod doctor;
pub mod resolve;
