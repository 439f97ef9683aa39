//! RDMA for tokio. The same program runs on an adapter, through libibverbs, and on any Linux
//! machine, through an embedded RoCE v2 provider.
//!
//! # Examples
//!
//! ```
//! use rdma_async::{Connection, Error, Listener};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Error> {
//! let listener = Listener::bind("127.0.0.1:0").await?;
//! let client = Connection::connect(listener.local_addr()).await?;
//! let server = listener.accept().await?;
//! tokio::spawn(async move {
//!     while let Some(message) = server.recv().await? {
//!         server.send(message).await?; // the received buffer goes back out, uncopied
//!     }
//!     Ok::<_, Error>(())
//! });
//!
//! client.send_slice(b"hello").await?;
//! assert_eq!(*client.recv().await?.unwrap(), *b"hello");
//! client.close().await
//! # }
//! ```
//!
//! # Where to start
//!
//! If you know `tokio::net`, the first two rows are all that you need.
//!
//! | To | Use |
//! |---|---|
//! | Exchange messages | [`Listener`], [`Connection`], [`ConnectionOptions`]; as a `Sink` and a `Stream`, [`SendHalf`] and [`RecvHalf`] |
//! | Replace a `TcpStream`, as under hyper or tonic | [`StreamListener`], [`ByteStream`], [`ReadHalf`], [`WriteHalf`] |
//! | Inspect a client before accepting it | [`RequestListener`], [`ConnectRequest`] |
//! | Get memory to send from and receive into | [`ProtectionDomain`], [`Buffer`], [`BufferPool`], [`SizeClassPool`], [`Buffers`] |
//! | Let a peer read or write your memory | [`Grant`], [`ExposedMemory`], [`Access`], [`RemoteRegion`] |
//! | Move large blocks of your own memory | [`Transfer`], [`LocalMemory`], [`Page`], [`Progress`], [`WriteCounter`]; and for the memory itself, [`Storage`], [`ReadOnly`], [`Mapping`], [`ForeignMemory`] |
//! | Use several adapters as one, and outlive a link | [`Peer`], [`PeerListener`], [`PeerOptions`], [`PeerGrant`], [`RemoteMemory`], [`RailStatus`], [`RailEvent`] |
//! | Choose and inspect a device | [`Device`], [`DeviceChoice`], [`Capabilities`], [`Limits`], [`Port`], [`DeviceEvents`] |
//! | Handle failures, and monitor | [`Error`], [`ErrorKind`], [`Failure`], [`Status`], [`Counters`], [`Drops`] |
//!
//! If you know verbs, these give full control. Searching this documentation for a C name, such as
//! `ibv_post_send`, finds its counterpart.
//!
//! | To | Use |
//! |---|---|
//! | Connect queue pairs by hand | [`QueuePair`], [`QueuePairOptions`], [`Endpoint`], [`Path`] |
//! | Post work requests and batches | [`Request`], [`Work`], [`Completion`], [`Pipeline`] |
//! | Control completion queues | [`CompletionQueue`], [`CompletionQueueOptions`], [`Wait`], [`Tagged`] |
//! | Share receives between queue pairs | [`SharedReceiveQueue`], [`ReceiveQueue`] |
//! | Send unreliable datagrams | [`DatagramPair`], [`DatagramOptions`], [`DatagramAddress`], [`AddressHandle`], [`Datagram`] |
//! | Send and capture Ethernet frames | [`RawPacketPair`], [`HashingPair`], [`FrameOptions`] |
//! | Read VLAN tags and timestamps | [`Fields`], [`VlanTag`], [`Timestamp`], [`Clock`] |
//! | Work with addresses | [`Gid`], [`Lid`], [`Guid`], [`Mac`], [`Mtu`], [`Resolver`], [`NextHop`] |
//! | Carry Ethernet over the fabric | [`vnic`] |
//!
//! # Cancel safety
//!
//! An operation owns its [`Buffer`] while the device is using it, and hands it back with the
//! result. So any future here can be dropped or forgotten safely. Each method says what has
//! happened to its data if it is cancelled.
//!
//! # Runtime
//!
//! Like tokio's own sockets, these types must be created inside a runtime that has I/O and time
//! enabled, or their constructors panic. They fail with [`ErrorKind::Shutdown`] once that runtime
//! has shut down.
//!
//! This crate's own timeouts run in real time, so connections work while a test has paused tokio's
//! clock.
//!
//! # Features
//!
//! - `axum` lets `axum::serve` take a [`StreamListener`], and adds `StreamInfo` as connect info.
//! - `bytes` makes a [`Buffer`] a `BufMut`, and converts it into `Bytes` without a copy.
//! - `serde` implements `Serialize` and `Deserialize` for endpoints, datagram addresses and remote
//!   regions, and `Serialize` for counters.
//! - `tap` adds `vnic::Tap`, which makes a VNIC port a network interface.
//! - `tonic` lets tonic's `Server` serve [`StreamListener::incoming`], and adds `StreamConnector`
//!   for its `Channel`.

mod budget;
mod connection;
mod counter;
mod events;
mod linger;
mod log;
mod queue;
mod rails;
mod reactor;
mod resolve;
mod shared_receives;
mod stream;
mod task;
mod time;
pub mod vnic;

pub use connection::{
    ConnectRequest, Connection, ConnectionOptions, Listener, RecvHalf, RequestListener, SendHalf,
};
pub use counter::WriteCounter;
pub use events::DeviceEvents;
pub use queue::{
    CompletionQueue, DatagramPair, HashingPair, Pipeline, QueuePair, RawPacketPair, ReceiveQueue,
    SharedReceiveQueue,
};
pub use rails::{Peer, PeerGrant, PeerListener, PeerOptions, RailEvent, RailStatus};
pub use rdma_core::resolve::NextHop;
pub use rdma_core::{
    Access, AddressHandle, AsQueuePair, Buffer, BufferPool, Buffers, Capabilities, Clock,
    Completion, CompletionQueueOptions, Counters, DataPath, Datagram, DatagramAddress,
    DatagramOptions, Device, DeviceChoice, DeviceEvent, Drops, Endpoint, Error, ErrorKind,
    ExposedMemory, Failure, Fields, ForeignMemory, FrameOptions, Gid, GidEntry, GidKind, Grant,
    Guid, HugePages, Lid, Limits, LinkLayer, LocalMemory, Mac, Mapping, Mtu, Page, Path, Port,
    PortState, Progress, ProtectionDomain, Provider, QueuePairOptions, ReadOnly, RemoteMemory,
    RemoteRegion, Request, RequestKind, Result, RunningTransfer, SharedMemory, SizeClassPool,
    Status, Storage, Tagged, TakeBuffer, Timestamp, Transfer, VlanTag, Wait, Work,
};
pub use resolve::Resolver;
#[cfg(feature = "tonic")]
pub use stream::StreamConnector;
#[cfg(feature = "axum")]
pub use stream::StreamInfo;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub use stream::fuzzing::frames as fuzz_stream;
pub use stream::{ByteStream, ReadHalf, StreamListener, WriteHalf};
