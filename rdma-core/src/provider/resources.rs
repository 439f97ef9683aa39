//! Devices, memory and completion queues, across providers.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::events::Origin;
use super::{RawCompletion, Subscription, either, soft, verbs};
use crate::memory::Location;
use crate::{
    Access, Capabilities, DatagramAddress, DatagramOptions, Fields, Guid, Limits, Mtu, Port,
    Provider, Result,
};

pub(crate) enum Device {
    Verbs(Arc<verbs::Device>),
    Soft(soft::Device),
}

impl Device {
    /// `None` if there is no such device.
    pub fn open(name: &str) -> Result<Option<Self>> {
        if name == crate::Device::SOFT {
            return Ok(Some(Self::Soft(soft::Device)));
        }
        Ok(verbs::Device::open(name)?.map(Self::Verbs))
    }

    pub fn kind(&self) -> Provider {
        match self {
            Self::Verbs(_) => Provider::Verbs,
            Self::Soft(_) => Provider::Soft,
        }
    }

    pub fn guid(&self) -> Guid {
        either!(self, device => device.guid())
    }

    pub fn vendor_id(&self) -> Option<u32> {
        if let Self::Verbs(device) = self { Some(device.vendor_id()) } else { None }
    }

    /// Refuses a device that lacks the reliable connections of InfiniBand and RoCE.
    pub fn check_transport(&self) -> Result<()> {
        if let Self::Verbs(device) = self { device.check_transport() } else { Ok(()) }
    }

    /// Refuses a device on which no queue pair can be connected, even by hand.
    pub fn check_queue_pairs(&self) -> Result<()> {
        if let Self::Verbs(device) = self { device.check_queue_pairs() } else { Ok(()) }
    }

    pub fn limits(&self) -> Limits {
        either!(self, device => device.limits())
    }

    pub fn capabilities(&self) -> Capabilities {
        either!(self, device => device.capabilities())
    }

    /// The rate in kilohertz, and the mask. Zeros if there is no clock.
    pub fn clock(&self) -> (u64, u64) {
        either!(self, device => device.clock())
    }

    pub fn read_clock(&self) -> Result<u64> {
        either!(self, device => device.read_clock())
    }

    pub fn subscribe(&self) -> Result<Subscription> {
        Subscription::new(match self {
            Self::Verbs(device) => Origin::Verbs(device.clone()),
            Self::Soft(_) => Origin::Soft(soft::HostWatch::new()?),
        })
    }

    /// The address, but for the queue pair's own part, and the MTU that `options` lead to.
    pub fn datagram_port(&self, options: &DatagramOptions) -> Result<(DatagramAddress, Mtu)> {
        either!(self, device => device.datagram_port(options))
    }

    /// Retransmissions, and receiver-not-ready waits.
    pub fn setbacks(&self) -> Option<(u64, u64)> {
        either!(self, device => device.setbacks())
    }

    pub fn drops(&self) -> Option<crate::Drops> {
        if let Self::Soft(device) = self { Some(device.drops()) } else { None }
    }

    pub fn ports(&self) -> Result<Vec<Port>> {
        either!(self, device => device.ports())
    }

    pub fn create_domain(&self) -> Result<Domain> {
        match self {
            Self::Verbs(device) => verbs::Domain::new(device).map(Domain::Verbs),
            Self::Soft(_) => Ok(Domain::Soft(Arc::default())),
        }
    }

    /// A queue with as many of the fields as the device has, the required ones first.
    pub fn create_completion_queue(
        &self,
        capacity: usize,
        required: Fields,
        wanted: Fields,
    ) -> Result<CompletionQueue> {
        match self {
            Self::Verbs(device) => verbs::CompletionQueue::new(device, capacity, required, wanted)
                .map(CompletionQueue::Verbs),
            Self::Soft(_) => {
                soft::CompletionQueue::new(capacity, required | wanted).map(CompletionQueue::Soft)
            }
        }
    }
}

pub(crate) enum Domain {
    Verbs(Arc<verbs::Domain>),
    Soft(Arc<soft::KeyTable>),
}

impl Domain {
    /// If `access` admits no peers, the memory can only be named by local requests.
    pub fn register(&self, memory: Location, access: Access) -> Result<Registration> {
        match self {
            Self::Verbs(domain) => {
                verbs::Registration::new(domain, memory, access).map(Registration::Verbs)
            }
            Self::Soft(keys) => {
                soft::Registration::of(keys, memory, access).map(Registration::Soft)
            }
        }
    }
}

/// Must be [deregistered](Self::deregister): dropping it leaks the registration.
pub(crate) enum Registration {
    Verbs(verbs::Registration),
    Soft(soft::Registration),
}

impl Registration {
    pub fn local_key(&self) -> u32 {
        either!(self, registration => registration.local_key())
    }

    pub fn remote_key(&self) -> u32 {
        either!(self, registration => registration.remote_key())
    }

    /// Runs `access` while no other thread of this process touches the memory.
    pub fn exclusively(&self, access: impl FnOnce()) {
        either!(self, registration => registration.exclusively(access));
    }

    /// After success no peer reaches the memory.
    pub fn deregister(self) -> Result<()> {
        either!(self, registration => registration.deregister())
    }
}

/// A completion queue with its channel.
pub(crate) enum CompletionQueue {
    Verbs(Arc<verbs::CompletionQueue>),
    Soft(Arc<soft::CompletionQueue>),
}

impl CompletionQueue {
    /// Yields up to [`POLL_BATCH`](super::POLL_BATCH) completions, and returns their number. One
    /// thread polls at a time.
    #[inline(always)]
    pub fn poll(&self, each: impl FnMut(RawCompletion)) -> Result<usize> {
        either!(self, queue => queue.poll(each))
    }

    /// Changes when a poll has served a peer, which is a reason to go on polling.
    pub fn arrivals(&self) -> u64 {
        if let Self::Soft(queue) = self { queue.arrivals() } else { 0 }
    }

    pub fn fields(&self) -> Fields {
        either!(self, queue => queue.fields())
    }

    /// Takes any event from the descriptor, and asks for one when a completion is next added.
    pub fn arm(&self) -> Result<()> {
        either!(self, queue => queue.arm())
    }

    /// Makes the descriptor readable until the next [`arm`](Self::arm).
    pub fn wake(&self) {
        either!(self, queue => queue.wake());
    }

    pub fn on_fatal_error(&self, handler: super::FatalErrorHandler) -> Result<()> {
        if let Self::Verbs(queue) = self { queue.on_fatal_error(handler) } else { Ok(()) }
    }

    /// Says that nobody will sleep on the descriptor before the next [`arm`](Self::arm).
    pub fn disarm(&self) {
        if let Self::Soft(queue) = self {
            queue.rest();
        }
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        either!(self, queue => queue.descriptor())
    }
}
