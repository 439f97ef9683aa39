//! A subscription to a device's events.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};

use crate::description::DeviceEvent;
use crate::device::Device;
use crate::error::Result;
use crate::provider;

/// A subscription to a device's events, from when it was made. Each subscription gets them all.
///
/// Register it with mio for reading, and call [`try_next`](Self::try_next) until it gives `None`.
pub struct DeviceEvents {
    subscription: provider::Subscription,
    device: Device,
}

impl DeviceEvents {
    /// Subscribes to `device`.
    ///
    /// # Errors
    ///
    /// `ResourcesExhausted` if the process may open no more descriptors.
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self { subscription: device.raw().subscribe()?, device: device.clone() })
    }

    /// The oldest event, without blocking.
    #[doc(alias("ibv_get_async_event"))]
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
