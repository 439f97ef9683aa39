//! The first step of connecting: which device leads to the peer.

use std::net::{IpAddr, SocketAddr};

use crate::device::{Device, DeviceChoice};
use crate::error::{Error, Result};
use crate::host::{RouteProbe, canonical};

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
    ///
    /// # Errors
    ///
    /// `Unreachable` if no route leads to the peer, and `NoDevice` if the chosen device does not
    /// serve the route's local address.
    #[doc(alias("rdma_resolve_addr", "rdma_resolve_route"))]
    pub fn to(peer: SocketAddr, choice: &DeviceChoice) -> Result<Self> {
        Self::find(None, peer, choice)
    }

    /// Looks up the route from `local`, one of this host's addresses, and so from the adapter that
    /// has it. Nothing is sent. The wildcard address leaves the choice to the kernel.
    ///
    /// # Errors
    ///
    /// [`AddressUnavailable`](crate::ErrorKind::AddressUnavailable) if the host does not have the
    /// address, [`InvalidInput`](crate::ErrorKind::InvalidInput) if only one of the two addresses
    /// is IPv4, and otherwise as [`to`](Self::to).
    pub fn between(local: IpAddr, peer: SocketAddr, choice: &DeviceChoice) -> Result<Self> {
        let local = local.to_canonical();
        if local.is_multicast() {
            return Err(Error::invalid(format!("{local} is not the address of one host")));
        }
        if local.is_ipv4() != canonical(peer).is_ipv4() {
            let message = format!("cannot reach {peer} from {local}: one is IPv4 and one IPv6");
            return Err(Error::invalid(message));
        }
        Self::find(Some(local).filter(|local| !local.is_unspecified()), peer, choice)
    }

    fn find(source: Option<IpAddr>, peer: SocketAddr, choice: &DeviceChoice) -> Result<Self> {
        if peer.port() == 0 || peer.ip().is_multicast() {
            return Err(Error::invalid(format!("{peer} is not the address of one listener")));
        }
        let choice = choice.or_environment()?;
        let RouteProbe { mut local, peer, .. } = RouteProbe::with_source(source, canonical(peer))?;
        local.set_port(0);
        let mut serving = choice.serving(local);
        // With several adapters on one network, the kernel's source is only ever the first's.
        if let (Err(_), DeviceChoice::Device(device)) = (&serving, &choice)
            && source.is_none()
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
