//! InfiniBand management datagrams (MADs) as futures: subnet administration (SA), subnet
//! management packets (SMPs), port counters and fabric discovery.
//!
//! ```no_run
//! use rdma_mad::Client;
//! use rdma_mad::attributes::{NodeRecord, NodeType};
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::open().await?;
//!
//! let node = client.node_record("0x0002c90300a1b2c3".parse()?).await?;
//! println!("{} has LID {}", node.description(), node.lid());
//!
//! let switches = client.get_table(NodeRecord::query().node_type(NodeType::SWITCH)).await?;
//! println!("{} switches", switches.len());
//! # Ok(()) }
//! ```
//!
//! A [`Client`] talks through one of the kernel's `umad` devices, or to the
//! [ibsim](ClientOptions::simulator) fabric simulator. It needs no C library, and runs on tokio.

pub mod attributes;
mod client;
pub mod discovery;
mod engine;
mod error;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
mod message;
mod transport;
pub mod vnic;

pub use client::{Agent, Client, ClientOptions, Subscription};
pub use error::{Error, ErrorKind, Result};
pub use message::{Address, Class, Destination, DirectedRoute, Message, Method, Reply, Request};
pub use rdma_core::{Gid, Guid, Lid, LinkLayer, Mtu, Path, PortState};
pub use transport::LocalPort;
