//! A device's events as a stream.

#![forbid(unsafe_code)]

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::Stream;
use rdma_core::{Device, DeviceEvent, Result};

use crate::reactor::Registered;

/// A stream of a device's asynchronous events, such as a port going down. Each `DeviceEvents` gets
/// every event that happens after it was created.
///
/// The stream ends after [`DeviceEvent::DeviceLost`], or when its runtime shuts down.
///
/// # Cancel safety
///
/// Cancelling a wait for the next item loses no event.
///
/// # Examples
///
/// ```no_run
/// use futures::StreamExt;
/// use rdma_async::{Device, DeviceEvents};
///
/// # async fn run() -> rdma_async::Result<()> {
/// let mut events = DeviceEvents::new(&Device::preferred()?)?;
/// while let Some(event) = events.next().await {
///     println!("{event:?}");
/// }
/// # Ok(()) }
/// ```
#[doc(alias = "ibv_get_async_event")]
#[derive(Debug)]
pub struct DeviceEvents(Option<Registered<rdma_core::DeviceEvents>>);

impl DeviceEvents {
    /// Subscribes to the events of `device`.
    ///
    /// # Errors
    ///
    /// Fails if the descriptor for the events cannot be created or registered.
    ///
    /// # Panics
    ///
    /// Panics outside a tokio runtime that has I/O enabled.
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
