//! What happens to a device outside any operation.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};

use crate::{Device, Result, provider};

/// Something that happened to a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceEvent {
    /// The port with this number became active. Some devices say so twice.
    PortUp(u8),
    /// The port lost its link.
    PortDown(u8),
    /// The port's GID table changed.
    GidsChanged(u8),
    /// The port's LID, partitions or subnet manager changed.
    PortReconfigured(u8),
    /// The queue pair with this number failed, and may have no operation to say so: it refused a
    /// peer's request, or it shares its receives. Soft-RoCE reports only the latter.
    QueuePairFailed(u32),
    /// A shared receive queue or a work queue failed.
    ReceiveQueueFailed,
    /// A completion queue failed.
    CompletionQueueFailed,
    /// The device failed or was removed. No event follows.
    DeviceLost,
    /// Events were dropped here, because 1,024 had not been taken.
    Overflowed,
}

/// A subscription to a device's events, from when it was made. Each subscription gets them all.
///
/// Register it with mio for reading, and call [`try_next`](Self::try_next) until it gives `None`.
pub struct DeviceEvents {
    subscription: provider::Subscription,
    device: Device,
}

impl DeviceEvents {
    /// Subscribes to `device`.
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self { subscription: device.raw().subscribe()?, device: device.clone() })
    }

    /// The oldest event, without blocking.
    pub fn try_next(&self) -> Option<DeviceEvent> {
        self.subscription.next()
    }
}

impl AsFd for DeviceEvents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.subscription.descriptor()
    }
}

crate::source::impl_source!(DeviceEvents);

impl fmt::Debug for DeviceEvents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeviceEvents").field(&self.device.name()).finish()
    }
}
