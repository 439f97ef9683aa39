//! The verbs provider's types, and how each is made.

use std::net::SocketAddr;
use std::sync::Arc;

use super::cm::{CmId, ConnectRequest, Listener};
use super::frames::RssGroup;
use super::memory::Registration;
use super::window::Window;
use super::{CompletionQueue, Device, Domain, QueuePair, ReceiveQueue};
use crate::buffer::{Access, Location};
use crate::error::Result;
use crate::options::{DatagramOptions, FrameOptions, QueuePairOptions};
use crate::provider::api::Backend;
use crate::work::Fields;

pub(crate) struct Verbs;

impl Backend for Verbs {
    type Device = Device;
    type EventSource = Arc<Device>;
    type Domain = Domain;
    type Registration = Registration;
    type Window = Window;
    type CompletionQueue = CompletionQueue;
    type ConnectedPair = QueuePair;
    type DatagramPair = QueuePair;
    type RawPacketPair = QueuePair;
    type SharedReceiveQueue = ReceiveQueue;
    type RssQueue = ReceiveQueue;
    type RssGroup = RssGroup;
    type Listener = Listener;
    type ConnectRequest = ConnectRequest;
    type CmId = CmId;

    fn create_event_source(device: &Arc<Device>) -> Result<Arc<Device>> {
        Ok(device.clone())
    }

    fn create_domain(device: &Arc<Device>) -> Result<Arc<Domain>> {
        Domain::new(device)
    }

    fn register(domain: &Arc<Domain>, memory: Location, access: Access) -> Result<Registration> {
        Registration::new(domain, memory, access)
    }

    fn create_window(
        registration: &Registration,
        _: &QueuePair,
        part: Location,
        access: Access,
    ) -> Result<Window> {
        Window::new(registration, part, access)
    }

    fn create_completion_queue(
        device: &Arc<Device>,
        capacity: usize,
        required: Fields,
        wanted: Fields,
    ) -> Result<Arc<CompletionQueue>> {
        CompletionQueue::new(device, capacity, required, wanted)
    }

    fn create_connected_pair(
        domain: &Arc<Domain>,
        queue: &Arc<CompletionQueue>,
        options: &QueuePairOptions,
        shared_receives: Option<&ReceiveQueue>,
    ) -> Result<QueuePair> {
        QueuePair::connectable(domain, queue, options, shared_receives)
    }

    fn create_shared_receive_queue(
        domain: &Arc<Domain>,
        queue: &Arc<CompletionQueue>,
        options: &QueuePairOptions,
    ) -> Result<ReceiveQueue> {
        ReceiveQueue::shared(domain, queue, options)
    }

    fn create_datagram_pair(
        domain: &Arc<Domain>,
        queue: &Arc<CompletionQueue>,
        options: &DatagramOptions,
    ) -> Result<QueuePair> {
        QueuePair::datagram(domain, queue, options)
    }

    fn create_raw_packet_pair(
        domain: &Arc<Domain>,
        queue: &Arc<CompletionQueue>,
        options: &FrameOptions,
    ) -> Result<QueuePair> {
        QueuePair::raw_packet(domain, queue, options)
    }

    fn create_rss_queue(
        domain: &Arc<Domain>,
        queue: &Arc<CompletionQueue>,
        options: &FrameOptions,
    ) -> Result<ReceiveQueue> {
        ReceiveQueue::work(domain, queue, options)
    }

    fn create_rss_group(
        domain: &Arc<Domain>,
        queues: &[&ReceiveQueue],
        options: &FrameOptions,
    ) -> Result<RssGroup> {
        RssGroup::new(domain, queues, options)
    }

    fn listen(address: SocketAddr, backlog: usize) -> Result<Listener> {
        Listener::bind(address, backlog)
    }

    fn connect(
        pair: &QueuePair,
        local: SocketAddr,
        peer: SocketAddr,
        private_data: &[u8],
    ) -> Result<CmId> {
        CmId::connect(local, peer, pair, private_data)
    }
}
