//! RDMA for tokio. The same program runs on an adapter, through libibverbs, and on any Linux
//! machine, through an embedded RoCE v2 provider.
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
//! [`Listener`] and [`Connection`] need no verbs vocabulary. Below them, [`QueuePair`] and
//! [`CompletionQueue`] give full control.
//!
//! A [`ByteStream`] stands in for a `TcpStream`, and a [`Transfer`] moves large blocks between
//! memory that you own and a peer's.
//!
//! An operation owns its [`Buffer`] while the device has it, and hands it back with the result,
//! so any future here can be dropped or forgotten safely.
//!
//! Like tokio's own sockets, these types must be made inside a runtime that has I/O and time
//! enabled, and they stop working when it shuts down.

mod connection;
mod counter;
mod events;
mod linger;
mod log;
mod queue;
mod reactor;
mod resolve;
mod stream;
pub mod vnic;

pub use connection::{ConnectRequest, Connection, ConnectionOptions, Listener, RequestListener};
pub use counter::WriteCounter;
pub use events::DeviceEvents;
pub use queue::{
    CompletionQueue, DatagramPair, HashingPair, QueuePair, RawPacketPair, ReceiveQueue,
    SharedReceiveQueue,
};
pub use rdma_core::resolve::NextHop;
pub use rdma_core::{
    Access, AddressHandle, Buffer, BufferPool, Buffers, Capabilities, Clock, Completion,
    CompletionQueueOptions, Counters, Datagram, DatagramAddress, DatagramOptions, Device,
    DeviceChoice, DeviceEvent, Drops, Endpoint, Error, ErrorKind, ExposedMemory, Failure, Fields,
    ForeignMemory, FrameOptions, Gid, GidEntry, GidKind, Guid, HugePages, Lid, Limits, LinkLayer,
    LocalMemory, Mac, Mapping, Mtu, Page, Path, Port, PortState, Progress, ProtectionDomain,
    Provider, QueuePairOptions, RemoteRegion, Request, RequestKind, Result, RunningTransfer,
    Status, Storage, Tagged, TakeBuffer, Timestamp, Transfer, VlanTag, Wait, Work,
};
pub use resolve::Resolver;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub use stream::fuzzing::frames as fuzz_stream;
pub use stream::{ByteStream, ReadHalf, StreamListener, WriteHalf};
