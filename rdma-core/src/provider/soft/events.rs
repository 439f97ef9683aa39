//! The embedded device's port events, which are changes to the host's interfaces and addresses.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::device::Device;
use super::link::DEVICE_EVENTS;
use crate::description::{DeviceEvent, Port, PortState};
use crate::error::{Error, Result};
use crate::provider::api::{self, Device as _, Subscriber, Subscribers};
use crate::sync::lock;

pub(crate) struct PortEvents {
    netlink: OwnedFd,
    port: Mutex<Port>,
}

fn port() -> Result<Port> {
    Ok(Device.ports()?.remove(0))
}

impl PortEvents {
    pub(super) fn new() -> Result<Self> {
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        let subscribe = || {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket =
                rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
            rustix::net::bind(&socket, &SocketAddrNetlink::new(0, groups as u32)).map(|()| socket)
        };
        let netlink =
            subscribe().map_err(|error| Error::os("watch the network interfaces", error))?;
        Ok(Self { netlink, port: Mutex::new(port()?) })
    }
}

impl api::EventSource for PortEvents {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.netlink.as_fd()
    }

    fn subscribers(&self) -> &Subscribers {
        &DEVICE_EVENTS
    }

    /// Compares the port with its last known state. Netlink's messages only say when to do that.
    fn read(&self, reader: &Subscriber) {
        let mut known = lock(&self.port);
        let has_message =
            || matches!(rustix::io::read(&self.netlink, &mut [0; 1]), Ok(_) | Err(Errno::NOBUFS));
        let messages =
            std::iter::repeat_with(has_message).take_while(|&has_message| has_message).count();
        let now = (messages > 0).then(port).and_then(Result::ok).unwrap_or_else(|| known.clone());
        let before = std::mem::replace(&mut *known, now.clone());
        let state = match now.state {
            PortState::ACTIVE => DeviceEvent::PortUp(now.number),
            _ => DeviceEvent::PortDown(now.number),
        };
        let gids = (now.gids != before.gids).then_some(DeviceEvent::GidsChanged(now.number));
        drop(known);
        let changes = gids.into_iter().chain((now.state != before.state).then_some(state));
        changes.for_each(|event| reader.deliver(event));
    }
}
