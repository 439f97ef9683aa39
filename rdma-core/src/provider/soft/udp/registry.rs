//! Opening and closing adapters, and sharing those on well-known ports.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Deref;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::thread::JoinHandle;

use super::port::Core;
use super::standby;
use crate::log;
use crate::sync::lock;
use crate::wire::roce::ROCE_PORT;

/// This process's adapters. An entry goes only once its socket has closed.
static OPEN: Mutex<Vec<(SocketAddr, Weak<Adapter>)>> = Mutex::new(Vec::new());
static CLOSED: Condvar = Condvar::new();

/// A bound UDP port that speaks RoCE. Dropping the last handle closes it.
pub(crate) struct Adapter {
    core: Arc<Core>,
    standby: Option<JoinHandle<()>>,
    /// Last, so that it is dropped after the socket.
    _entry: Entry,
}

struct Entry(SocketAddr);

impl Adapter {
    /// The adapter at `address`, opened if this process has none. Port 0 always opens one.
    pub fn at(address: SocketAddr) -> io::Result<Arc<Self>> {
        Self::find_or_open(address, |open| open == address)
    }

    /// The adapter that standard peers reach at `local`'s IP address.
    pub fn standard(mut local: SocketAddr) -> io::Result<Arc<Self>> {
        local.set_port(ROCE_PORT);
        Self::find_or_open(local, |open| {
            let covers = open.ip() == Ipv6Addr::UNSPECIFIED
                || (open.ip() == Ipv4Addr::UNSPECIFIED && local.is_ipv4());
            open == local || (covers && open.port() == ROCE_PORT)
        })
    }

    fn find_or_open(
        address: SocketAddr,
        serves: impl Fn(SocketAddr) -> bool,
    ) -> io::Result<Arc<Self>> {
        let mut open = lock(&OPEN);
        while let Some((_, adapter)) = open.iter().find(|(address, _)| serves(*address)) {
            if let Some(adapter) = adapter.upgrade() {
                return Ok(adapter);
            }
            open = CLOSED.wait(open).unwrap_or_else(PoisonError::into_inner);
        }
        let core = Arc::new(Core::bind(address)?);
        let standby = std::thread::Builder::new().name("rdma-standby".into()).spawn({
            let core = core.clone();
            move || standby::run(&core)
        })?;
        let address = core.address();
        let adapter = Arc::new(Self { core, standby: Some(standby), _entry: Entry(address) });
        open.push((address, Arc::downgrade(&adapter)));
        log::debug!(%address, "UDP port opened");
        Ok(adapter)
    }
}

impl Deref for Adapter {
    type Target = Core;

    #[inline]
    fn deref(&self) -> &Core {
        &self.core
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        let Some(standby) = self.standby.take() else { return };
        self.core.is_closing.store(true, Ordering::Release);
        self.core.interrupt();
        standby.thread().unpark();
        let _ = standby.join();
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        lock(&OPEN).retain(|(address, adapter)| *address != self.0 || adapter.strong_count() > 0);
        CLOSED.notify_all();
    }
}
