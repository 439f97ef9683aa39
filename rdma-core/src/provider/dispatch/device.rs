//! Devices, and what is made from them.

use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::work_queue::{ConnectedPair, WorkQueue};
use super::{Either, each, either, forward};
use crate::address::{DatagramAddress, Mtu};
use crate::buffer::{Access, Location};
use crate::description::{Counters, DeviceEvent, DeviceInfo, Port};
use crate::error::Result;
use crate::options::{DatagramOptions, FrameOptions, QueuePairOptions};
use crate::provider::api::{
    self, Backend, CompletionQueue as _, Device as _, FatalErrorHandler, Registration as _,
};
use crate::provider::soft::{self, Soft};
use crate::provider::verbs::{self, Verbs};
use crate::work::{Fields, RawCompletion};

pub(crate) type Device = either!(Arc<Device>);
pub(crate) type Domain = either!(Arc<Domain>);
pub(crate) type Registration = either!(Registration);
pub(crate) type CompletionQueue = either!(Arc<CompletionQueue>);
pub(crate) type Window = either!(Window);
pub(crate) type RssGroup = either!(RssGroup);
pub(crate) type Subscription = Either<
    api::Subscription<<Verbs as Backend>::EventSource>,
    api::Subscription<<Soft as Backend>::EventSource>,
>;

impl Device {
    pub const SOFT_NAME: &str = soft::DEVICE_NAME;

    /// Returns `None` if there is no such device.
    pub fn open(name: &str) -> Result<Option<Self>> {
        if name == Self::SOFT_NAME {
            return Ok(Some(Self::Soft(Arc::new(soft::Device))));
        }
        Ok(verbs::Device::open(name)?.map(Self::Verbs))
    }

    forward! {
        fn info(&self) -> DeviceInfo;
        fn ports(&self) -> Result<Vec<Port>>;
        fn has_address(&self, address: IpAddr) -> bool;
        fn read_clock(&self) -> Result<u64>;
        fn add_counters(&self, counters: &mut Counters);
        fn check_transport(&self) -> Result<()>;
        fn check_queue_pairs(&self) -> Result<()>;
        fn datagram_port(&self, options: &DatagramOptions) -> Result<(DatagramAddress, Mtu)>;
    }

    pub fn subscribe(&self) -> Result<Subscription> {
        each!(self, device => api::Subscription::new(P::create_event_source(device)?).map(wrap))
    }

    pub fn create_domain(&self) -> Result<Domain> {
        each!(self, device => P::create_domain(device).map(wrap))
    }

    pub fn create_completion_queue(
        &self,
        capacity: usize,
        required: Fields,
        wanted: Fields,
    ) -> Result<CompletionQueue> {
        each!(self, device => P::create_completion_queue(device, capacity, required, wanted).map(wrap))
    }
}

impl Subscription {
    forward! {
        fn descriptor(&self) -> BorrowedFd<'_>;
        fn next(&self) -> Option<DeviceEvent>;
    }
}

/// Defines methods that make a queue on a domain and a completion queue of one device.
macro_rules! create_queues {
    ($($name:ident($options:ty) -> $variant:ident;)*) => {$(
        pub fn $name(&self, queue: &CompletionQueue, options: &$options) -> Result<WorkQueue> {
            each!(self.zip(queue), (domain, queue) => P::$name(domain, queue, options).map(wrap))
                .map(WorkQueue::$variant)
        }
    )*};
}

impl Domain {
    pub fn register(&self, memory: Location, access: Access) -> Result<Registration> {
        each!(self, domain => P::register(domain, memory, access).map(wrap))
    }

    pub fn create_connected_pair(
        &self,
        queue: &CompletionQueue,
        options: &QueuePairOptions,
        shared_receives: Option<&WorkQueue>,
    ) -> Result<WorkQueue> {
        let shared = shared_receives.map(WorkQueue::shared_receives);
        each!(self.zip(queue), (domain, queue) => {
            let shared = shared.and_then(|it| if let wrap(it) = it { Some(it) } else { None });
            P::create_connected_pair(domain, queue, options, shared).map(wrap)
        })
        .map(WorkQueue::Connected)
    }

    create_queues! {
        create_shared_receive_queue(QueuePairOptions) -> SharedReceives;
        create_datagram_pair(DatagramOptions) -> Datagrams;
        create_raw_packet_pair(FrameOptions) -> RawPackets;
        create_rss_queue(FrameOptions) -> Rss;
    }

    pub fn create_rss_group(
        &self,
        queues: &[&WorkQueue],
        options: &FrameOptions,
    ) -> Result<RssGroup> {
        let queues = queues.iter().map(|queue| queue.rss());
        each!(self, domain => {
            let queues = queues.filter_map(|it| if let wrap(it) = it { Some(it) } else { None });
            P::create_rss_group(domain, &Vec::from_iter(queues), options).map(wrap)
        })
    }
}

impl Registration {
    forward! {
        fn local_key(&self) -> u32;
        fn remote_key(&self) -> u32;
        fn can_have_windows(&self) -> bool;
    }

    pub fn create_window(
        &self,
        pair: &ConnectedPair,
        part: Location,
        access: Access,
    ) -> Result<Window> {
        each!(self.zip(pair), (this, pair) => P::create_window(this, pair, part, access).map(wrap))
    }

    pub fn deregister(self) -> Result<()> {
        each!(self, registration => registration.deregister())
    }
}

impl Window {
    pub fn remote_key(&self) -> u32 {
        each!(self, window => api::Window::remote_key(window))
    }

    pub fn binding(&self) -> Option<u64> {
        each!(self, window => api::Window::binding(window))
    }

    pub fn close(self, was_invalidated: bool) -> Result<()> {
        each!(self, window => api::Window::close(window, was_invalidated))
    }
}

impl CompletionQueue {
    forward! {
        fn poll(&self, each: impl FnMut(RawCompletion)) -> Result<usize>;
        fn arrivals(&self) -> u64;
        fn fields(&self) -> Fields;
        fn descriptor(&self) -> BorrowedFd<'_>;
        fn arm(&self) -> Result<()>;
        fn disarm(&self);
        fn wake(&self);
        fn on_fatal_error(&self, handler: FatalErrorHandler) -> Result<()>;
    }
}
