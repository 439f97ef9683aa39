//! The embedded provider's types, and how each is made.

use std::net::SocketAddr;
use std::sync::Arc;

use super::cm_id::CmId;
use super::completion_queue::CompletionQueue;
use super::datagram_pair::DatagramPair;
use super::device::Device;
use super::events::PortEvents;
use super::listener::{ConnectRequest, Listener};
use super::queue_pair::QueuePair;
use super::raw_packet_pair::RawPacketPair;
use super::registration::Registration;
use super::shared_receives::SharedReceives;
use crate::buffer::{Access, Location};
use crate::error::Result;
use crate::options::{DatagramOptions, FrameOptions, QueuePairOptions};
use crate::provider::api::Backend;
use crate::transport::KeyTable;
use crate::work::Fields;

pub(crate) struct Soft;

impl Backend for Soft {
    type Device = Device;
    type EventSource = PortEvents;
    type Domain = KeyTable;
    type Registration = Registration;
    type Window = Registration;
    type CompletionQueue = CompletionQueue;
    type ConnectedPair = Arc<QueuePair>;
    type DatagramPair = DatagramPair;
    type RawPacketPair = RawPacketPair;
    type SharedReceiveQueue = SharedReceives;
    type RssQueue = RawPacketPair;
    type RssGroup = ();
    type Listener = Listener;
    type ConnectRequest = ConnectRequest;
    type CmId = CmId;

    fn create_event_source(_: &Arc<Device>) -> Result<PortEvents> {
        PortEvents::new()
    }

    fn create_domain(_: &Arc<Device>) -> Result<Arc<KeyTable>> {
        Ok(Arc::default())
    }

    fn register(domain: &Arc<KeyTable>, memory: Location, access: Access) -> Result<Registration> {
        Registration::new(domain, memory, access)
    }

    fn create_window(
        _: &Registration,
        pair: &Arc<QueuePair>,
        part: Location,
        access: Access,
    ) -> Result<Registration> {
        Registration::new(&pair.keys, part, access)
    }

    fn create_completion_queue(
        _: &Arc<Device>,
        capacity: usize,
        required: Fields,
        wanted: Fields,
    ) -> Result<Arc<CompletionQueue>> {
        CompletionQueue::new(capacity, required | wanted)
    }

    fn create_connected_pair(
        domain: &Arc<KeyTable>,
        queue: &Arc<CompletionQueue>,
        options: &QueuePairOptions,
        shared_receives: Option<&SharedReceives>,
    ) -> Result<Arc<QueuePair>> {
        QueuePair::new(domain, queue, options, shared_receives)
    }

    fn create_shared_receive_queue(
        _: &Arc<KeyTable>,
        queue: &Arc<CompletionQueue>,
        options: &QueuePairOptions,
    ) -> Result<SharedReceives> {
        Ok(SharedReceives::new(queue, options))
    }

    fn create_datagram_pair(
        _: &Arc<KeyTable>,
        queue: &Arc<CompletionQueue>,
        options: &DatagramOptions,
    ) -> Result<DatagramPair> {
        DatagramPair::new(queue, options)
    }

    fn create_raw_packet_pair(
        _: &Arc<KeyTable>,
        queue: &Arc<CompletionQueue>,
        options: &FrameOptions,
    ) -> Result<RawPacketPair> {
        RawPacketPair::new(queue, options)
    }

    fn create_rss_queue(
        _: &Arc<KeyTable>,
        queue: &Arc<CompletionQueue>,
        options: &FrameOptions,
    ) -> Result<RawPacketPair> {
        RawPacketPair::without_traffic(queue, options)
    }

    fn create_rss_group(
        _: &Arc<KeyTable>,
        queues: &[&RawPacketPair],
        options: &FrameOptions,
    ) -> Result<()> {
        RawPacketPair::form_rss_group(queues, options)
    }

    fn listen(address: SocketAddr, backlog: usize) -> Result<Listener> {
        Listener::bind(address, backlog)
    }

    fn connect(
        pair: &Arc<QueuePair>,
        local: SocketAddr,
        peer: SocketAddr,
        private_data: &[u8],
    ) -> Result<CmId> {
        CmId::connect(local, peer, pair, private_data)
    }
}
