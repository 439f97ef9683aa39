//! Opening and closing UDP ports, and sharing them within the process.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Deref;
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::thread::JoinHandle;
use std::time::Instant;

use super::port::Port;
use super::standby;
use crate::error::{Error, ErrorKind, Result};
use crate::log;
use crate::sync::lock;
use crate::wire::roce::ROCE_PORT;

/// This process's ports. An entry is removed only once its socket has closed, so that whoever
/// finds a dead one can wait for the address to be free.
static OPEN: Mutex<Vec<(SocketAddr, Weak<UdpPort>)>> = Mutex::new(Vec::new());
static CLOSED: Condvar = Condvar::new();

/// A bound UDP port that speaks RoCE. Dropping the last handle closes it.
pub(crate) struct UdpPort {
    port: Arc<Port>,
    standby: Option<JoinHandle<()>>,
    /// This field is the last, so that it is dropped after the socket.
    _registered: Registered,
}

/// Removes a port's entry from [`OPEN`] when it is dropped.
struct Registered(SocketAddr);

impl UdpPort {
    /// The port at `address`, opened if this process has none. Port 0 always opens one.
    pub fn at(address: SocketAddr) -> io::Result<Arc<Self>> {
        Self::find_or_open(address, |open| open == address)
    }

    /// The port that standard peers reach at `local`'s IP address.
    pub fn standard(mut local: SocketAddr) -> Result<Arc<Self>> {
        local.set_port(ROCE_PORT);
        Self::find_or_open(local, |open| {
            let covers = open.ip() == Ipv6Addr::UNSPECIFIED
                || (open.ip() == Ipv4Addr::UNSPECIFIED && local.is_ipv4());
            open == local || (covers && open.port() == ROCE_PORT)
        })
        .map_err(|error| {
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

    fn find_or_open(
        address: SocketAddr,
        serves: impl Fn(SocketAddr) -> bool,
    ) -> io::Result<Arc<Self>> {
        let mut open = lock(&OPEN);
        while let Some((_, handle)) = open.iter().find(|(address, _)| serves(*address)) {
            if let Some(handle) = handle.upgrade() {
                return Ok(handle);
            }
            open = CLOSED.wait(open).unwrap_or_else(PoisonError::into_inner);
        }
        let port = Arc::new(Port::bind(address)?);
        let standby = std::thread::Builder::new().name("rdma-standby".into()).spawn({
            let port = port.clone();
            move || standby::run(&port)
        })?;
        let address = port.address();
        let handle =
            Arc::new(Self { port, standby: Some(standby), _registered: Registered(address) });
        open.push((address, Arc::downgrade(&handle)));
        drop(open);
        log::debug!(%address, "UDP port opened");
        Ok(handle)
    }
}

impl Deref for UdpPort {
    type Target = Port;

    #[inline]
    fn deref(&self) -> &Port {
        &self.port
    }
}

impl Drop for UdpPort {
    fn drop(&mut self) {
        let Some(standby) = self.standby.take() else { return };
        self.port.is_closing.store(true, Ordering::Release);
        // If the timer seems to have expired already, the thread that stops it must see the flag.
        fence(Ordering::SeqCst);
        // This ends the thread's wait on its descriptors, and `unpark` ends its other wait.
        self.port.timer.expire_by(Instant::now());
        standby.thread().unpark();
        let _ = standby.join();
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        lock(&OPEN).retain(|(address, handle)| *address != self.0 || handle.strong_count() > 0);
        CLOSED.notify_all();
    }
}
