//! The first step of connecting: which device leads to the peer.

use std::net::SocketAddr;

use crate::host::{RouteProbe, canonical};
use crate::{Device, DeviceChoice, Error, Result};

/// The device, port and local address from which a peer is reached.
#[derive(Clone, Debug)]
pub struct Route {
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
    device: Device,
    port: u8,
}

impl Route {
    /// Looks the route up. Nothing is sent.
    pub fn to(peer: SocketAddr, choice: &DeviceChoice) -> Result<Self> {
        if peer.port() == 0 || peer.ip().is_multicast() {
            return Err(Error::invalid(format!("{peer} is not the address of one listener")));
        }
        let choice = choice.or_environment()?;
        let RouteProbe { mut local, peer, .. } = RouteProbe::new(canonical(peer))?;
        local.set_port(0);
        let mut serving = choice.serving(local);
        // With several adapters on one network, the kernel's source is only ever the first's.
        if let (Err(_), DeviceChoice::Device(device)) = (&serving, &choice)
            && !local.ip().is_loopback()
            && let Some(own) =
                device.addresses()?.iter().find(|own| own.is_ipv4() == peer.is_ipv4())
        {
            local = SocketAddr::new(*own, 0);
            serving = choice.serving(local);
        }
        let (device, port) = serving?;
        Ok(Self { local, peer, device, port })
    }

    /// The device to make the queue pair on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The device's port.
    pub fn port(&self) -> u8 {
        self.port
    }
}
