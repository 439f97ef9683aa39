//! Opening and closing UDP ports, and sharing them within the process.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};

use super::handover::{self, Handover};
use super::port::Port;
use super::socket::Sharing;
use super::standby::Standby;
use crate::error::{Error, ErrorKind, Result};
use crate::log;
use crate::sync::lock;
use crate::wire::roce::{Destination, GSI, ROCE_PORT};

/// This process's ports. An entry is removed only once its socket has closed, so that whoever
/// finds a dead one can wait for the address to be free.
static OPEN: Mutex<Vec<(SocketAddr, Weak<UdpPort>)>> = Mutex::new(Vec::new());
static CLOSED: Condvar = Condvar::new();

/// A bound UDP port that speaks RoCE. Dropping the last handle closes it.
pub(crate) struct UdpPort {
    pub(super) standby: Standby,
    port: Arc<Port>,
    /// This is dropped after the other users of the socket, so that it is the one to close it.
    handover: Mutex<Option<Handover>>,
    /// This field is the last, so that it is dropped after the socket.
    _registered: Registered,
}

/// Removes a port's entry from [`OPEN`] when it is dropped.
struct Registered(SocketAddr);

impl UdpPort {
    /// The port at `address`, opened if this process has none. Port 0 always opens one.
    pub fn at(address: SocketAddr) -> io::Result<Arc<Self>> {
        Self::find_or_open(address, Sharing::Exclusive)
    }

    /// Like [`at`](Self::at), but takes the port over from a process that no longer listens on it.
    pub fn for_service(address: SocketAddr) -> io::Result<Arc<Self>> {
        match Self::at(address) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            opened => return opened,
        }
        // If nobody agrees, the other process may have been closing the port meanwhile.
        let has_agreed = handover::request(address);
        Self::find_or_open(address, if has_agreed { Sharing::Shared } else { Sharing::Exclusive })
    }

    /// Lets another process take over the port of a service that no longer listens.
    pub fn offer_to_successor(self: &Arc<Self>) {
        let has_datagrams = || {
            let is_users = |to: &Destination| matches!(to, Destination::Datagram(n) if *n != GSI);
            self.routes().by_destination.keys().any(is_users)
        };
        // Only embedded peers' connections can be told from new ones by their address.
        let is_possible = self.address().port() != ROCE_PORT && !has_datagrams();
        let mut handover = lock(&self.handover);
        if handover.is_some() || Arc::strong_count(self) == 1 || !is_possible {
            return;
        }
        let own = Arc::downgrade(self);
        let unlist = move || lock(&OPEN).retain(|(_, handle)| !handle.ptr_eq(&own));
        *handover = Handover::offer(self.port.clone(), unlist)
            .inspect_err(|error| log::warn!(%error, "the port is taken until its connections end"))
            .ok();
    }

    /// Every port at which standard peers reach a service on `local`'s IP address. For a wildcard,
    /// those are also the ports that this process has opened on single addresses.
    pub fn all_standard(local: SocketAddr) -> Result<Vec<Arc<Self>>> {
        let (first, ip) = (Self::standard(local)?, local.ip());
        let is_within = |open: SocketAddr| open.port() == ROCE_PORT && covers(ip, open.ip());
        let within =
            |(open, handle): &(_, Weak<Self>)| is_within(*open).then(|| handle.upgrade())?;
        let mut ports: Vec<_> = lock(&OPEN).iter().filter_map(within).collect();
        ports.retain(|port| !Arc::ptr_eq(port, &first));
        ports.push(first);
        Ok(ports)
    }

    /// The port that standard peers reach at `local`'s IP address.
    pub fn standard(mut local: SocketAddr) -> Result<Arc<Self>> {
        local.set_port(ROCE_PORT);
        Self::find_or_open(local, Sharing::Exclusive).map_err(|error| {
            let ip = local.ip();
            if error.kind() != io::ErrorKind::AddrInUse {
                return Error::os(format_args!("open UDP port {ROCE_PORT} on {ip}"), error);
            }
            let message = format!(
                "standard RoCE peers send only to UDP port {ROCE_PORT}, which on {ip} belongs to \
                 another process or to Soft-RoCE; give this process an address of its own"
            );
            Error::with_os_error(ErrorKind::AddressInUse, message, error)
        })
    }

    fn find_or_open(address: SocketAddr, sharing: Sharing) -> io::Result<Arc<Self>> {
        let is_standard =
            |open: SocketAddr| open.port() == ROCE_PORT && address.port() == ROCE_PORT;
        let serves =
            |open| open == address || (is_standard(open) && covers(open.ip(), address.ip()));
        // One of these may become a port's last handle, so they are dropped after the lock.
        let mut within = Vec::new();
        let mut open = lock(&OPEN);
        // The kernel gives a packet to the most specific socket, so that is the one to use.
        while let Some((_, handle)) = (open.iter().filter(|(open, _)| serves(*open)))
            .min_by_key(|(open, _)| (open.ip().is_unspecified(), open.is_ipv6()))
        {
            if let Some(handle) = handle.upgrade() {
                return Ok(handle);
            }
            open = CLOSED.wait(open).unwrap_or_else(PoisonError::into_inner);
        }
        within.extend(
            (open.iter())
                .filter(|(open, _)| is_standard(*open) && covers(address.ip(), open.ip()))
                .filter_map(|(_, handle)| handle.upgrade()),
        );
        let port = Arc::new(match within.is_empty() {
            true => Port::bind(address, sharing)?,
            false => bind_around(address, &within)?,
        });
        let address = port.address();
        let handle = Arc::new(Self {
            handover: Mutex::default(),
            standby: Standby::start(&port)?,
            port,
            _registered: Registered(address),
        });
        open.push((address, Arc::downgrade(&handle)));
        drop(open);
        log::debug!(%address, "UDP port opened");
        Ok(handle)
    }
}

/// Whether `wider` is a wildcard that includes `ip`.
fn covers(wider: IpAddr, ip: IpAddr) -> bool {
    wider.is_unspecified() && (wider.is_ipv6() || ip.is_ipv4())
}

/// Binds the standard port on a wildcard address although `own`, this process's, are within it. The
/// kernel gives each packet to the most specific socket.
fn bind_around(address: SocketAddr, own: &[Arc<UdpPort>]) -> io::Result<Port> {
    let shared = own.iter().try_for_each(|port| port.set_shared(true));
    let port = shared.and_then(|()| Port::bind(address, Sharing::Shared));
    own.iter().try_for_each(|port| port.set_shared(false)).and(port)
}

impl Deref for UdpPort {
    type Target = Port;

    #[inline]
    fn deref(&self) -> &Port {
        &self.port
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        lock(&OPEN).retain(|(address, handle)| *address != self.0 || handle.strong_count() > 0);
        CLOSED.notify_all();
    }
}
