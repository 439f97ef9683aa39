//! The passive side.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll;

use super::{Link, MAX_ACCEPT_DATA, MAX_REJECT_DATA, check_private_data, claim};
use crate::description::Provider;
use crate::device::{Device, DeviceChoice, warn_of_fallback};
use crate::error::{Error, Result};
use crate::host::canonical;
use crate::queue::QueuePair;
use crate::{log, provider};

/// Receives requests to connect to an address.
///
/// # Examples
///
/// ```
/// use rdma_core::cm::Listener;
/// use rdma_core::{Device, DeviceChoice};
///
/// let choice = DeviceChoice::Device(Device::open(Device::SOFT)?);
/// let listener = Listener::bind(([127, 0, 0, 1], 0).into(), &choice, 128)?;
/// // Call this whenever mio reports that the listener is readable.
/// while let Some(request) = listener.next_request()? {
///     request.reject(b"not today")?;
/// }
/// # Ok::<_, rdma_core::Error>(())
/// ```
pub struct Listener {
    /// A wildcard address may be served by both providers.
    providers: Vec<provider::Listener>,
    any_readable: OwnedFd,
    only_on: Option<Device>,
}

impl Listener {
    /// Listens on `address`; port 0 takes a free one. Up to `backlog` requests (at most 65,536)
    /// wait for [`next_request`](Self::next_request).
    ///
    /// # Errors
    ///
    /// `AddressInUse` if the port is taken, `AddressUnavailable` if the address is not this host's,
    /// and `NoDevice` if the chosen device does not serve it.
    #[doc(alias("rdma_bind_addr", "rdma_listen"))]
    pub fn bind(address: SocketAddr, choice: &DeviceChoice, backlog: usize) -> Result<Self> {
        if !(1..=1 << 16).contains(&backlog) {
            return Err(Error::invalid(format!(
                "`backlog` must be from 1 to 65536, not {backlog}"
            )));
        }
        let (address, choice) = (canonical(address), choice.or_environment()?);
        let first = match &choice {
            _ if !address.ip().is_unspecified() => {
                let mut any_port = address;
                any_port.set_port(0);
                choice.serving(any_port)?.0.provider()
            }
            DeviceChoice::Automatic => Provider::Soft,
            DeviceChoice::Adapter => Provider::Verbs,
            DeviceChoice::Device(device) => {
                DeviceChoice::check_wildcard(device)?;
                device.provider()
            }
        };
        let mut providers = vec![provider::Listener::bind(first, address, backlog)?];
        if address.ip().is_unspecified() && choice == DeviceChoice::Automatic {
            match provider::Listener::bind(Provider::Verbs, providers[0].local_addr(), backlog) {
                Ok(listener) => providers.push(listener),
                Err(error) => warn_of_fallback(&error),
            }
        }
        let any_readable = watch_all(&providers)
            .map_err(|error| Error::os(format_args!("listen on {address}"), error))?;
        let only_on = if let DeviceChoice::Device(device) = choice { Some(device) } else { None };
        let listener = Self { providers, any_readable, only_on };
        log::debug!(address = %listener.local_addr(), "listening");
        Ok(listener)
    }

    /// The address that was bound.
    pub fn local_addr(&self) -> SocketAddr {
        self.providers[0].local_addr()
    }

    /// The next request, without blocking.
    ///
    /// # Errors
    ///
    /// Fails only if the listener itself has, as when its device is removed.
    pub fn next_request(&self) -> Result<Option<ConnectRequest>> {
        for listener in &self.providers {
            while let Some((incoming, details)) = listener.next_request()? {
                match Device::open(&details.device) {
                    Ok(device) if self.only_on.as_ref().is_none_or(|only| *only == device) => {
                        log::debug!(peer = %details.peer, device = device.name(), "request");
                        return Ok(Some(ConnectRequest { incoming, details, device }));
                    }
                    Ok(_) => log::debug!(peer = %details.peer, "request on another device"),
                    Err(error) => log::warn!(peer = %details.peer, %error, "request rejected"),
                }
            }
        }
        Ok(None)
    }
}

fn watch_all(listeners: &[provider::Listener]) -> rustix::io::Result<OwnedFd> {
    let any = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    for listener in listeners {
        epoll::add(
            &any,
            listener.descriptor(),
            epoll::EventData::new_u64(0),
            epoll::EventFlags::IN,
        )?;
    }
    Ok(any)
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.any_readable.as_fd()
    }
}

crate::source::impl_source!(Listener);

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("address", &self.local_addr()).finish()
    }
}

/// A peer that wants to connect. Dropping it rejects the peer.
pub struct ConnectRequest {
    incoming: provider::ConnectRequest,
    details: provider::RequestDetails,
    device: Device,
}

impl ConnectRequest {
    /// The device that the request arrived on, and that the queue pair must be made on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The device's port.
    pub fn port(&self) -> u8 {
        self.details.port
    }

    /// The address that the peer asked for.
    pub fn local_addr(&self) -> SocketAddr {
        self.details.local
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.details.peer
    }

    /// What the peer sent along. The wire has no length for it, so it is padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.details.private_data
    }

    /// Connects `pair` to the peer. The link reports when the peer has confirmed. Post receives
    /// first: the peer may send at once.
    ///
    /// # Errors
    ///
    /// As for [`Link::connect`]. The peer is then rejected.
    #[doc(alias("rdma_accept"))]
    pub fn accept(self, pair: &QueuePair, private_data: &[u8]) -> Result<Link> {
        check_private_data(private_data, MAX_ACCEPT_DATA, "an acceptance")?;
        claim(pair, &self.device)?;
        let link = self.incoming.accept(pair.raw().connected(), private_data);
        Link::new(link, pair, self.details.peer, self.details.private_data)
    }

    /// Declines. The peer finds `private_data` in its error; if that is too long, it gets none.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if the private data is too long.
    #[doc(alias("rdma_reject"))]
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        check_private_data(private_data, MAX_REJECT_DATA, "a rejection")?;
        self.incoming.reject(private_data)
    }
}

impl fmt::Debug for ConnectRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectRequest")
            .field("peer", &self.peer_addr())
            .field("device", &self.device.name())
            .finish()
    }
}
