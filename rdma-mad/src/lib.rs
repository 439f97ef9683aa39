//! InfiniBand management datagrams (MADs) as futures: subnet administration (SA) queries, subnet
//! management packets (SMPs), port counters and fabric discovery.
//!
//! A [`Client`] talks through one of the kernel's `umad` devices, or to the
//! [ibsim](ClientOptions::simulator) fabric simulator. It needs no C library, and runs on tokio.
//!
//! # Examples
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
//! # Where to start
//!
//! | To | Use |
//! |---|---|
//! | Open a port | [`Client`], [`ClientOptions`], [`LocalPort`] |
//! | Query the subnet administrator | [`Client::get`], [`Client::get_table`], and the records in [`attributes`] |
//! | Join a multicast group, or register a service | [`Client::join`], [`Client::register_service`] |
//! | Hear when ports come and go | [`Client::subscribe`], [`Subscription`] |
//! | Read a node's attributes and counters | [`Client::node_info`], [`Client::port_info`], [`Client::port_counters`] |
//! | Map the fabric | [`Client::discover`], [`discovery`] |
//! | Trace a route, or find the subnet managers | [`Client::trace_route`], [`Client::subnet_managers`] |
//! | Name a node | [`Destination`], which is made from a [`Lid`], a [`Gid`], an [`Address`] or a [`DirectedRoute`] |
//! | Send a MAD of any other kind | [`Client::call`], [`Request`], [`Class`], [`Method`], [`Message`] |
//! | Answer MADs | [`Client::listen`], [`Agent`], [`Reply`], and [`vnic`] for the Ethernet Manager's class |
//! | Handle failures | [`Error`], [`ErrorKind`] |
//!
//! Section numbers such as (13.4.7) refer to the InfiniBand Architecture Specification, volume 1.

pub mod attributes;
mod client;
pub mod discovery;
mod engine;
mod error;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
mod log;
mod message;
mod transport;
pub mod vnic;

pub use client::{Agent, Client, ClientOptions, Subscription};
pub use error::{Error, ErrorKind, Result};
pub use message::{Address, Class, Destination, DirectedRoute, Message, Method, Reply, Request};
pub use rdma_core::{Gid, Guid, Lid, LinkLayer, Mtu, Path, PortState};
pub use transport::LocalPort;
