//! What a provider owes the layers above it: one trait for each kind of object.

pub mod cm;
mod device;
mod events;
mod queues;

use std::net::SocketAddr;
use std::sync::Arc;

pub(crate) use cm::{CmEvent, CmId, ConnectRequest, Listener, RequestDetails};
pub(crate) use device::{Device, Registration, Window};
pub(crate) use events::{EventSource, Subscriber, Subscribers, Subscription};
pub(crate) use queues::{
    ChainedReceive, CompletionQueue, ConnectedPair, DatagramPair, FatalErrorHandler, FlushEvent,
    POLL_BATCH, PostError, QueuePair, RECEIVE_CHAIN, ReceiveQueue,
};

use crate::buffer::{Access, Location};
use crate::error::Result;
use crate::options::{DatagramOptions, FrameOptions, QueuePairOptions};
use crate::work::Fields;

/// A provider's types, and how each is made. An object keeps alive what it was made from, except
/// where a function says otherwise. The options have been checked against the device's limits.
pub(crate) trait Backend {
    type Device: Device;
    type EventSource: EventSource;
    type Domain;
    type Registration: Registration;
    type Window: Window;
    type CompletionQueue: CompletionQueue;
    type ConnectedPair: ConnectedPair;
    type DatagramPair: DatagramPair;
    type RawPacketPair: QueuePair;
    type SharedReceiveQueue: ReceiveQueue;
    /// A work queue that gets its share of frames by their hash.
    type RssQueue: ReceiveQueue;
    /// Steers frames into its queues until it is dropped, which must happen before they are.
    type RssGroup;
    type Listener: Listener<Request = Self::ConnectRequest>;
    type ConnectRequest: ConnectRequest<Id = Self::CmId>;
    type CmId: CmId<Pair = Self::ConnectedPair>;

    fn create_event_source(device: &Arc<Self::Device>) -> Result<Self::EventSource>;

    fn create_domain(device: &Arc<Self::Device>) -> Result<Arc<Self::Domain>>;

    /// If `access` admits no peers, only local requests can name the memory.
    fn register(
        domain: &Arc<Self::Domain>,
        memory: Location,
        access: Access,
    ) -> Result<Self::Registration>;

    /// Opens `part` of a registration to the peer of `pair`. The caller keeps the registration until
    /// the window is closed. This is called only for one that can have windows.
    fn create_window(
        registration: &Self::Registration,
        pair: &Self::ConnectedPair,
        part: Location,
        access: Access,
    ) -> Result<Self::Window>;

    /// Makes a queue with as many of the fields as the device has, the required ones first.
    fn create_completion_queue(
        device: &Arc<Self::Device>,
        capacity: usize,
        required: Fields,
        wanted: Fields,
    ) -> Result<Arc<Self::CompletionQueue>>;

    /// The caller keeps `shared_receives` alive until the queue pair has been destroyed.
    fn create_connected_pair(
        domain: &Arc<Self::Domain>,
        queue: &Arc<Self::CompletionQueue>,
        options: &QueuePairOptions,
        shared_receives: Option<&Self::SharedReceiveQueue>,
    ) -> Result<Self::ConnectedPair>;

    fn create_shared_receive_queue(
        domain: &Arc<Self::Domain>,
        queue: &Arc<Self::CompletionQueue>,
        options: &QueuePairOptions,
    ) -> Result<Self::SharedReceiveQueue>;

    fn create_datagram_pair(
        domain: &Arc<Self::Domain>,
        queue: &Arc<Self::CompletionQueue>,
        options: &DatagramOptions,
    ) -> Result<Self::DatagramPair>;

    fn create_raw_packet_pair(
        domain: &Arc<Self::Domain>,
        queue: &Arc<Self::CompletionQueue>,
        options: &FrameOptions,
    ) -> Result<Self::RawPacketPair>;

    /// The queue gets no frame until it is in a group.
    fn create_rss_queue(
        domain: &Arc<Self::Domain>,
        queue: &Arc<Self::CompletionQueue>,
        options: &FrameOptions,
    ) -> Result<Self::RssQueue>;

    /// The number of `queues` is a power of two.
    fn create_rss_group(
        domain: &Arc<Self::Domain>,
        queues: &[&Self::RssQueue],
        options: &FrameOptions,
    ) -> Result<Self::RssGroup>;

    fn listen(address: SocketAddr, backlog: usize) -> Result<Self::Listener>;

    /// Starts to connect `pair`. The id's events tell how that goes.
    fn connect(
        pair: &Self::ConnectedPair,
        local: SocketAddr,
        peer: SocketAddr,
        private_data: &[u8],
    ) -> Result<Self::CmId>;
}
