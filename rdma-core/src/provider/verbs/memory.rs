//! Protection domains and memory regions.

#![allow(unsafe_code)]

use std::io;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use super::abi::*;
use super::window::SpareWindow;
use super::{Device, created, locking_error, status, warn_if_leaked};
use crate::buffer::{Access, Location, Medium};
use crate::description::Capabilities;
use crate::error::{Error, ErrorKind, Result};
use crate::provider::api;
use crate::sync::lock;

pub(crate) struct Domain {
    pub(super) raw: NonNull<ibv_pd>,
    pub(super) device: Arc<Device>,
    pub(super) spare_windows: Mutex<Vec<SpareWindow>>,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

impl Domain {
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = created(unsafe { (device.verbs.ibv_alloc_pd)(device.context.as_ptr()) })
            .map_err(|error| {
                Error::os(format_args!("make a protection domain on {}", device.name), error)
            })?;
        Ok(Arc::new(Self { raw, device: device.clone(), spare_windows: Mutex::default() }))
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        for window in lock(&self.spare_windows).drain(..) {
            // If that fails, so does freeing the domain, which is logged.
            let _ = window.deallocate(&self.device);
        }
        // SAFETY: the domain is live, and is not used again.
        let freed = unsafe { (self.device.verbs.ibv_dealloc_pd)(self.raw.as_ptr()) };
        warn_if_leaked("a protection domain", freed);
    }
}

pub(crate) struct Registration {
    pub(super) raw: NonNull<ibv_mr>,
    keys: (u32, u32),
    can_have_windows: bool,
    pub(super) domain: Arc<Domain>,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for Registration {}
// SAFETY: as above.
unsafe impl Sync for Registration {}

impl Registration {
    pub fn new(domain: &Arc<Domain>, memory: Location, access: Access) -> Result<Self> {
        // The right to bind windows opens nothing by itself. The kernel refuses it for a dma-buf, and
        // for pages that the process cannot write, because a window could allow writing.
        let wants_windows = domain.device.capabilities.contains(Capabilities::WINDOWS)
            && !access.admits_peers()
            && !matches!(memory.medium, Medium::DmaBuf { .. });
        match Self::register(domain, memory, access, wants_windows) {
            Err(error) if wants_windows && error.raw_os_error() == Some(libc::EFAULT) => {
                Self::register(domain, memory, access, false)
            }
            registered => registered,
        }
        .map_err(|error| refusal(memory, &domain.device.name, error))
    }

    fn register(
        domain: &Arc<Domain>,
        memory: Location,
        access: Access,
        can_have_windows: bool,
    ) -> io::Result<Self> {
        let flag = |is_wanted, flag| if is_wanted { flag } else { 0 };
        let flags = remote_flags(access)
            | flag(memory.is_writable, IBV_ACCESS_LOCAL_WRITE)
            | flag(can_have_windows, IBV_ACCESS_MW_BIND)
            // libibverbs and drivers that do not offer this ignore it.
            | flag(access.contains(Access::RELAXED_ORDERING), IBV_ACCESS_RELAXED_ORDERING);
        let (device, span) = (&domain.device, memory.span);
        let (pd, len) = (domain.raw.as_ptr(), span.len());
        // SAFETY: the domain is live, and the memory's owner answers for the accesses made to it.
        let raw = unsafe {
            match (memory.medium, device.verbs.ibv_reg_dmabuf_mr) {
                (Medium::DmaBuf { descriptor, offset }, Some(register)) => {
                    created(register(pd, offset, len, span.address(), descriptor, flags))
                }
                (Medium::DmaBuf { .. }, None) => Err(io::Error::from_raw_os_error(libc::ENOSYS)),
                _ => created((device.verbs.ibv_reg_mr_iova2)(
                    pd,
                    span.as_ptr().cast(),
                    len,
                    span.address(),
                    flags.cast_unsigned(),
                )),
            }
        }?;
        // SAFETY: the region was just made.
        let keys = unsafe { (raw.as_ref().lkey, raw.as_ref().rkey) };
        Ok(Self { raw, keys, can_have_windows, domain: domain.clone() })
    }
}

pub(super) fn remote_flags(access: Access) -> libc::c_int {
    let flag = |wanted, flag| if access.contains(wanted) { flag } else { 0 };
    flag(Access::READ, IBV_ACCESS_REMOTE_READ)
        | flag(Access::WRITE, IBV_ACCESS_REMOTE_WRITE)
        | flag(Access::ATOMIC, IBV_ACCESS_REMOTE_ATOMIC)
}

fn refusal(memory: Location, device: &str, error: io::Error) -> Error {
    let action = format!("register {} bytes on {device}", memory.span.len());
    let remedy = match (memory.medium, error.raw_os_error().unwrap_or(0)) {
        (Medium::DmaBuf { .. }, libc::ENOSYS | libc::EOPNOTSUPP | libc::EPROTONOSUPPORT) => {
            "a dma-buf needs libibverbs 34, Linux 5.12 and an adapter whose driver takes one"
        }
        (Medium::Device, libc::EFAULT) => {
            "a device's address needs a peer-memory driver; load one, or pass a dma-buf"
        }
        (Medium::DmaBuf { .. }, _) => {
            return Error::os(format_args!("{action} from a dma-buf"), error);
        }
        _ => return locking_error(format_args!("{action}"), error),
    };
    Error::with_os_error(
        ErrorKind::Unsupported,
        format!("cannot {action}: {error}; {remedy}"),
        error,
    )
}

impl api::Registration for Registration {
    fn local_key(&self) -> u32 {
        self.keys.0
    }

    fn remote_key(&self) -> u32 {
        self.keys.1
    }

    fn can_have_windows(&self) -> bool {
        self.can_have_windows
    }

    fn deregister(self) -> Result<()> {
        let device = &self.domain.device;
        // SAFETY: the region is live, and `self` is consumed.
        status(unsafe { (device.verbs.ibv_dereg_mr)(self.raw.as_ptr()) })
            .map_err(|error| Error::os(format_args!("deregister memory on {}", device.name), error))
    }
}
