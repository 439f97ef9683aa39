//! Safe RDMA without a runtime: owned resources, non-blocking polling, and mio event sources.
//!
//! Devices come from libibverbs, which is loaded at run time if it is there, and from an embedded
//! RoCE v2 provider that needs only UDP sockets. Services on tokio should use `rdma-async`; this
//! crate is for a bare mio loop or another runtime.
//!
//! An operation owns its buffers until the device has finished with them, and each resource keeps
//! alive what it depends on, so things can be dropped in any order.
//!
//! # Where to start
//!
//! If you know verbs, search these pages for a C name such as `ibv_reg_mr`.
//!
//! | To | Use |
//! |---|---|
//! | Find and describe a device | [`Device`], [`DeviceChoice`], [`Provider`], [`Capabilities`], [`Limits`], [`Port`], [`PortState`], [`GidEntry`], [`GidKind`] |
//! | Get memory for messages | [`ProtectionDomain`], [`Buffer`], [`Buffers`], [`BufferPool`], [`SizeClassPool`], [`TakeBuffer`] |
//! | Use your own memory | [`LocalMemory`], [`Storage`], [`ReadOnly`], [`Mapping`], [`HugePages`], [`ForeignMemory`] |
//! | Let peers read and write it | [`Grant`], [`ExposedMemory`], [`Access`], [`RemoteRegion`] |
//! | Connect | [`cm`] by IP address, or [`Endpoint`] and [`Path`] by hand |
//! | Send, write and read | [`QueuePair`], [`QueuePairOptions`], [`Request`], [`RequestKind`], [`Work`], [`Operation`]; in order, [`Pipeline`] and [`RequestSink`] |
//! | Share receives among connections | [`SharedReceiveQueue`], [`ReceiveQueue`], [`BufferQuota`], [`QuotaPermit`] |
//! | Move much data | [`Transfer`], [`Page`], [`RunningTransfer`], [`Progress`], [`NoticeFilter`], [`AsQueuePair`], [`WrapsQueuePair`] |
//! | Stripe it over several devices | [`RemoteMemory`], [`SlicedTransfer`], [`Affinity`] |
//! | Take results in an event loop | [`CompletionQueue`], [`CompletionQueueOptions`], [`CompletionChannel`], [`Turn`], [`Wait`], [`Tagged`] |
//! | Read a result | [`Completion`], [`Fields`], [`VlanTag`], [`Timestamp`], [`Clock`] |
//! | Handle a failure | [`Error`], [`ErrorKind`], [`Failure`], [`Status`], [`Result`] |
//! | Send datagrams | [`DatagramPair`], [`DatagramOptions`], [`Datagram`], [`DatagramAddress`], [`AddressHandle`] |
//! | Send and capture Ethernet frames | [`RawPacketPair`], [`HashingPair`], [`FrameOptions`] |
//! | Watch what happens | [`Counters`], [`Drops`], [`DeviceEvents`], [`DeviceEvent`] |
//! | Name ports | [`Gid`], [`Guid`], [`Lid`], [`Mac`], [`Mtu`], [`LinkLayer`], and [`resolve`] from a GID to a MAC address |
//! | Encode packets | [`wire`], and [`vnic`] for Omni-Path's Ethernet |
//!
//! # Examples
//!
//! ```
//! use rdma_core::*;
//!
//! let device = Device::open(Device::SOFT)?;
//! let domain = ProtectionDomain::new(&device)?;
//! let (queue, _channel) = CompletionQueue::new(&device, &CompletionQueueOptions::new())?;
//! let left = QueuePair::new(&domain, &queue, &QueuePairOptions::new())?;
//! let right = QueuePair::new(&domain, &queue, &QueuePairOptions::new())?;
//! left.connect(&right.endpoint()?)?;
//! right.connect(&left.endpoint()?)?;
//!
//! let mut greeting = domain.allocate(64)?;
//! greeting.copy_from(b"hello")?;
//! right.submit_recv(1, domain.allocate(64)?)?;
//! left.try_submit(2, Request::send(greeting))?;
//! let received = loop {
//!     if let Some((1, result)) = queue.try_next() {
//!         break result?;
//!     }
//! };
//! assert_eq!(*received.into_buffer().unwrap(), *b"hello");
//! # Ok::<_, Error>(())
//! ```

// Under loom a modelled device replaces the providers, so their data paths are unused.
#![cfg_attr(all(test, rdma_loom), allow(dead_code))]

mod address;
mod buffer;
pub mod cm;
mod datagram;
mod description;
mod device;
mod error;
mod event_fd;
mod frames;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
mod host;
mod log;
mod memory;
mod options;
mod provider;
mod queue;
pub mod resolve;
mod source;
mod sync;
mod transfer;
mod transport;
pub mod vnic;
pub mod wire;
mod work;

pub use address::{DatagramAddress, Endpoint, Gid, Guid, Lid, LinkLayer, Mac, Mtu, Path};
pub use buffer::{Access, Buffer, Buffers, RemoteMemory, RemoteRegion};
pub use datagram::{Datagram, DatagramPair};
pub use description::{
    Capabilities, Counters, DataPath, DeviceEvent, Drops, GidEntry, GidKind, Limits, Port,
    PortState, Provider,
};
pub use device::{Clock, Device, DeviceChoice, DeviceEvents};
pub use error::{Error, ErrorKind, Result};
pub use frames::{HashingPair, RawPacketPair};
pub use memory::{
    Affinity, BufferPool, BufferQuota, ExposedMemory, ForeignMemory, HugePages, LocalMemory,
    Mapping, ProtectionDomain, QuotaPermit, ReadOnly, SizeClassPool, Storage, TakeBuffer,
};
pub use options::{DatagramOptions, FrameOptions, QueuePairOptions, SharedMemory};
pub use queue::{
    CompletionChannel, CompletionQueue, CompletionQueueOptions, Operation, Pipeline, QueuePair,
    ReceiveQueue, RequestSink, SharedReceiveQueue, Tagged, Turn, Wait,
};
pub use transfer::{
    AsQueuePair, Grant, NoticeFilter, Page, Progress, RunningTransfer, SlicedTransfer, Transfer,
    WrapsQueuePair,
};
pub use work::{
    AddressHandle, Completion, Failure, Fields, Request, RequestKind, Status, Timestamp, VlanTag,
    Work,
};
