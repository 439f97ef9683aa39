//! A device's events as a stream.

#![forbid(unsafe_code)]

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::Stream;

use crate::reactor::Registered;
use crate::{Device, DeviceEvent, Result};

/// A device's events, from when this was made. Each subscription gets them all.
///
/// The stream ends after [`DeviceEvent::DeviceLost`], or with its runtime. Dropping a wait for its
/// next item loses nothing.
#[derive(Debug)]
pub struct DeviceEvents(Option<Registered<rdma_core::DeviceEvents>>);

impl DeviceEvents {
    /// Subscribes to `device`.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime with I/O enabled.
    pub fn new(device: &Device) -> Result<Self> {
        Registered::new(rdma_core::DeviceEvents::new(device)?).map(Some).map(Self)
    }
}

impl Stream for DeviceEvents {
    type Item = DeviceEvent;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<DeviceEvent>> {
        let Some(events) = &self.0 else { return Poll::Ready(None) };
        let event = ready!(events.poll_next(cx, |events| Ok(events.try_next()))).ok();
        if matches!(event, None | Some(DeviceEvent::DeviceLost)) {
            self.0 = None;
        }
        Poll::Ready(event)
    }
}
