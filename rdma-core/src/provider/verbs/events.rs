//! An adapter's asynchronous events.

#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;

use libc::c_int;
use zerocopy::FromZeros;

use super::Device;
use super::abi::*;
use crate::DeviceEvent;
use crate::provider::events::Subscribers;
use crate::sync::lock;

impl Device {
    pub fn event_descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the context is open, and keeps its descriptor so.
        unsafe { BorrowedFd::borrow_raw((*self.context.as_ptr()).async_fd) }
    }

    pub(in crate::provider) fn subscribers(&self) -> &Subscribers {
        &self.subscribers
    }

    /// Acknowledges at once: destroying an event's object waits for that.
    pub fn announce_events(&self) {
        let _announcing = lock(&self.announcing);
        let mut raw = ibv_async_event::new_zeroed();
        // SAFETY: the context is open, and the event is a whole struct.
        while unsafe { (self.verbs.ibv_get_async_event)(self.context.as_ptr(), &mut raw) } == 0 {
            // SAFETY: the event was just taken, and is acknowledged once.
            let event = unsafe {
                let event = translate(&raw);
                (self.verbs.ibv_ack_async_event)(&mut raw);
                event
            };
            tracing::debug!(device = self.name, code = raw.event_type, ?event, "device event");
            event.into_iter().for_each(|event| self.subscribers.announce(event));
        }
    }
}

/// # Safety
///
/// The event must have been taken, and not acknowledged.
unsafe fn translate(event: &ibv_async_event) -> Option<DeviceEvent> {
    // SAFETY: the element is a union whose members start with it, and an integer is any bytes.
    let port = unsafe { (&raw const event.element).cast::<c_int>().read() } as u8;
    Some(match event.event_type {
        IBV_EVENT_PORT_ACTIVE => DeviceEvent::PortUp(port),
        IBV_EVENT_PORT_ERR => DeviceEvent::PortDown(port),
        IBV_EVENT_GID_CHANGE => DeviceEvent::GidsChanged(port),
        IBV_EVENT_LID_CHANGE
        | IBV_EVENT_PKEY_CHANGE
        | IBV_EVENT_SM_CHANGE
        | IBV_EVENT_CLIENT_REREGISTER => DeviceEvent::PortReconfigured(port),
        IBV_EVENT_QP_FATAL
        | IBV_EVENT_QP_REQ_ERR
        | IBV_EVENT_QP_ACCESS_ERR
        | IBV_EVENT_QP_LAST_WQE_REACHED => {
            // SAFETY: these name a queue pair, which cannot be destroyed before the acknowledgement.
            DeviceEvent::QueuePairFailed(unsafe { (*event.element.cast::<ibv_qp>()).qp_num })
        }
        IBV_EVENT_SRQ_ERR | IBV_EVENT_WQ_FATAL => DeviceEvent::ReceiveQueueFailed,
        IBV_EVENT_CQ_ERR => DeviceEvent::CompletionQueueFailed,
        IBV_EVENT_DEVICE_FATAL => DeviceEvent::DeviceLost,
        _ => return None,
    })
}
