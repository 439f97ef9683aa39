//! The embedded device's port events, which are changes to the host's interfaces and addresses.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::Device;
use super::device::EVENTS;
use crate::description::{DeviceEvent, Port, PortState};
use crate::error::{Error, Result};
use crate::provider::api::Subscribers;
use crate::sync::lock;

pub(crate) struct HostWatch {
    netlink: OwnedFd,
    port: Mutex<Port>,
}

fn port() -> Result<Port> {
    Ok(Device.ports()?.remove(0))
}

impl HostWatch {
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

    pub(super) fn event_descriptor(&self) -> BorrowedFd<'_> {
        self.netlink.as_fd()
    }

    pub(super) fn subscribers(&self) -> &Subscribers {
        &EVENTS
    }

    /// How the port differs from when it was last looked at. The messages only say when to look.
    pub(super) fn changes(&self) -> impl Iterator<Item = DeviceEvent> {
        let mut known = lock(&self.port);
        let told =
            || matches!(rustix::io::read(&self.netlink, &mut [0; 1]), Ok(_) | Err(Errno::NOBUFS));
        let messages = std::iter::repeat_with(told).take_while(|&told| told).count();
        let now = (messages > 0).then(port).and_then(Result::ok).unwrap_or_else(|| known.clone());
        let before = std::mem::replace(&mut *known, now.clone());
        let state = match now.state {
            PortState::ACTIVE => DeviceEvent::PortUp(now.number),
            _ => DeviceEvent::PortDown(now.number),
        };
        let gids = (now.gids != before.gids).then_some(DeviceEvent::GidsChanged(now.number));
        gids.into_iter().chain((now.state != before.state).then_some(state))
    }
}
