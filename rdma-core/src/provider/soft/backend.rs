//! The embedded provider's types, and how each is made.

#![allow(unsafe_code)]

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use super::*;
use crate::address::{DatagramAddress, Endpoint, Mtu};
use crate::buffer::{Access, Location};
use crate::description::{Counters, DeviceInfo, Port, Provider};
use crate::error::Result;
use crate::options::{DatagramOptions, FrameOptions, QueuePairOptions};
use crate::provider::api::{
    self, Backend, CmEvent, PostError, RequestDetails, Subscriber, Subscribers,
};
use crate::work::{Fields, Posted, RawAddressHandle, RawCompletion, Request, WorkId};

pub(crate) struct Soft;

impl Backend for Soft {
    type Device = Device;
    type EventSource = HostWatch;
    type Domain = KeyTable;
    type Registration = Registration;
    type CompletionQueue = CompletionQueue;
    type ConnectedPair = QueuePair;
    type DatagramPair = DatagramPair;
    type RawPacketPair = FrameQueue;
    type SharedReceiveQueue = SharedReceiveQueue;
    type RssQueue = FrameQueue;
    type RssGroup = ();
    type Listener = Listener;
    type ConnectRequest = Incoming;
    type CmId = Link;

    fn create_event_source(_: &Arc<Device>) -> Result<HostWatch> {
        HostWatch::new()
    }

    fn create_domain(_: &Arc<Device>) -> Result<Arc<KeyTable>> {
        Ok(Arc::default())
    }

    fn register(domain: &Arc<KeyTable>, memory: Location, access: Access) -> Result<Registration> {
        Registration::of(domain, memory, access)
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
        shared_receives: Option<&SharedReceiveQueue>,
    ) -> Result<QueuePair> {
        QueuePair::new(domain, queue, options, shared_receives)
    }

    fn create_shared_receive_queue(
        _: &Arc<KeyTable>,
        queue: &Arc<CompletionQueue>,
        options: &QueuePairOptions,
    ) -> Result<SharedReceiveQueue> {
        Ok(SharedReceiveQueue::new(queue, options))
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
    ) -> Result<FrameQueue> {
        FrameQueue::raw_packet(queue, options)
    }

    fn create_rss_queue(
        _: &Arc<KeyTable>,
        queue: &Arc<CompletionQueue>,
        options: &FrameOptions,
    ) -> Result<FrameQueue> {
        FrameQueue::work(queue, options)
    }

    fn create_rss_group(
        _: &Arc<KeyTable>,
        queues: &[&FrameQueue],
        options: &FrameOptions,
    ) -> Result<()> {
        FrameQueue::spread(queues, options)
    }

    fn listen(address: SocketAddr, backlog: usize) -> Result<Listener> {
        Listener::bind(address, backlog)
    }

    fn connect(
        pair: &QueuePair,
        local: SocketAddr,
        peer: SocketAddr,
        private_data: &[u8],
    ) -> Result<Link> {
        Link::connect(local, peer, pair, private_data)
    }
}

impl api::Device for Device {
    fn info(&self) -> DeviceInfo {
        DeviceInfo {
            name: DEVICE_NAME.to_owned(),
            provider: Provider::Soft,
            guid: self.guid(),
            vendor_id: None,
            limits: self.limits(),
            capabilities: self.capabilities(),
            clock: self.clock(),
        }
    }

    fn ports(&self) -> Result<Vec<Port>> {
        self.ports()
    }

    fn has_address(&self, _: IpAddr) -> bool {
        true
    }

    fn read_clock(&self) -> Result<u64> {
        self.read_clock()
    }

    fn add_counters(&self, counters: &mut Counters) {
        (counters.retransmissions, counters.rnr_waits) = self.setbacks().unzip();
        counters.drops = Some(self.drops());
    }

    fn datagram_port(&self, options: &DatagramOptions) -> Result<(DatagramAddress, Mtu)> {
        self.datagram_port(options)
    }
}

impl api::EventSource for HostWatch {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.event_descriptor()
    }

    fn subscribers(&self) -> &Subscribers {
        self.subscribers()
    }

    fn read(&self, reader: &Subscriber) {
        self.changes().for_each(|event| reader.deliver(event));
    }
}

impl api::Registration for Registration {
    fn local_key(&self) -> u32 {
        self.local_key()
    }

    fn remote_key(&self) -> u32 {
        self.remote_key()
    }

    fn exclusively(&self, access: impl FnOnce()) {
        self.exclusively(access)
    }

    fn deregister(self) -> Result<()> {
        self.deregister()
    }
}

impl api::CompletionQueue for CompletionQueue {
    fn poll(&self, each: impl FnMut(RawCompletion)) -> Result<usize> {
        self.poll(each)
    }

    fn arrivals(&self) -> u64 {
        self.arrivals()
    }

    fn fields(&self) -> Fields {
        self.fields()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptor()
    }

    fn arm(&self) -> Result<()> {
        self.arm()
    }

    fn disarm(&self) {
        self.rest();
    }

    fn wake(&self) {
        self.wake()
    }
}

impl api::ReceiveQueue for QueuePair {
    unsafe fn post_receive(&self, request: NonNull<Request>, id: WorkId) -> Result<(), PostError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.post_receive(request, id) }
    }

    fn fail(&self) -> Result<()> {
        self.fail()
    }

    unsafe fn destroy(&mut self) -> Result<()> {
        self.destroy();
        Ok(())
    }
}

impl api::QueuePair for QueuePair {
    fn number(&self) -> u32 {
        self.number()
    }

    unsafe fn post_send(
        &self,
        requests: NonNull<[Request]>,
        id: WorkId,
    ) -> Result<Posted, PostError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.post_send(requests, id) }
    }
}

impl api::ReceiveQueue for DatagramPair {
    unsafe fn post_receive(&self, request: NonNull<Request>, id: WorkId) -> Result<(), PostError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.post_receive(request, id) }
    }

    fn fail(&self) -> Result<()> {
        self.fail()
    }

    unsafe fn destroy(&mut self) -> Result<()> {
        self.destroy();
        Ok(())
    }
}

impl api::QueuePair for DatagramPair {
    fn number(&self) -> u32 {
        self.number()
    }

    unsafe fn post_send(
        &self,
        requests: NonNull<[Request]>,
        id: WorkId,
    ) -> Result<Posted, PostError> {
        // SAFETY: the caller's promise is passed on.
        Ok(unsafe { self.post_send(requests, id) })
    }
}

impl api::ReceiveQueue for FrameQueue {
    unsafe fn post_receive(&self, request: NonNull<Request>, id: WorkId) -> Result<(), PostError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.post_receive(request, id) }
    }

    fn fail(&self) -> Result<()> {
        self.fail()
    }

    unsafe fn destroy(&mut self) -> Result<()> {
        self.destroy();
        Ok(())
    }
}

impl api::QueuePair for FrameQueue {
    fn number(&self) -> u32 {
        0
    }

    unsafe fn post_send(
        &self,
        requests: NonNull<[Request]>,
        id: WorkId,
    ) -> Result<Posted, PostError> {
        // SAFETY: the caller's promise is passed on.
        Ok(unsafe { self.post_send(requests, id) })
    }
}

impl api::ReceiveQueue for SharedReceiveQueue {
    unsafe fn post_receive(&self, request: NonNull<Request>, id: WorkId) -> Result<(), PostError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.post_receive(request, id) }
    }

    fn fail(&self) -> Result<()> {
        self.fail()
    }

    unsafe fn destroy(&mut self) -> Result<()> {
        SharedReceiveQueue::fail(self)
    }
}

impl api::ConnectedPair for QueuePair {
    fn endpoint(&self) -> Result<Endpoint> {
        self.endpoint()
    }

    fn connect(&self, local: &Endpoint, peer: &Endpoint) -> Result<()> {
        self.connect(local, peer)
    }

    fn add_counters(&self, counters: &mut Counters) {
        (counters.retransmissions, counters.rnr_waits) = Some(self.setbacks.get()).unzip();
        counters.drops = Some(self.setbacks.drops());
    }
}

impl api::DatagramPair for DatagramPair {
    fn udp_port(&self) -> Option<u16> {
        Some(self.udp_port())
    }

    fn create_address_handle(&self, address: &DatagramAddress) -> Result<RawAddressHandle> {
        Ok(Box::new(self.address_handle(address)?))
    }
}

impl api::Listener for Listener {
    type Request = Incoming;

    fn local_addr(&self) -> SocketAddr {
        self.local_addr()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptor()
    }

    fn next_request(&self) -> Result<Option<(Incoming, RequestDetails)>> {
        Ok(self.next_request())
    }
}

impl api::ConnectRequest for Incoming {
    type Id = Link;

    fn accept(self, pair: &QueuePair, private_data: &[u8]) -> Result<Link> {
        self.accept(pair, private_data)
    }

    fn reject(self, private_data: &[u8]) -> Result<()> {
        self.reject(private_data)
    }
}

impl api::CmId for Link {
    type Pair = QueuePair;

    fn local_addr(&self) -> SocketAddr {
        self.local_addr()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptor()
    }

    fn next_event(&self, pair: &QueuePair) -> Result<Option<CmEvent>> {
        self.next_change(pair)
    }

    fn disconnect(&self) {
        self.disconnect()
    }
}
