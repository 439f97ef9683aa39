//! Protection domains and memory regions.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use super::abi::*;
use super::{Device, created, locking_error, status, warn_if_leaked};
use crate::memory::Span;
use crate::sync::lock;
use crate::{Access, Error, Result};

pub(crate) struct Domain {
    pub(super) raw: NonNull<ibv_pd>,
    pub(super) device: Arc<Device>,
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
        Ok(Arc::new(Self { raw, device: device.clone() }))
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: the domain is live, and is not used again.
        let freed = unsafe { (self.device.verbs.ibv_dealloc_pd)(self.raw.as_ptr()) };
        warn_if_leaked("a protection domain", freed);
    }
}

pub(crate) struct Registration {
    raw: NonNull<ibv_mr>,
    keys: (u32, u32),
    /// Keeps this process's threads apart. The adapter is not one of them.
    copying: Mutex<()>,
    domain: Arc<Domain>,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for Registration {}
// SAFETY: as above.
unsafe impl Sync for Registration {}

impl Registration {
    pub fn new(domain: &Arc<Domain>, memory: Span, access: Access) -> Result<Self> {
        let flag = |wanted, flag| if access.contains(wanted) { flag } else { 0 };
        let flags = IBV_ACCESS_LOCAL_WRITE
            | flag(Access::READ, IBV_ACCESS_REMOTE_READ)
            | flag(Access::WRITE, IBV_ACCESS_REMOTE_WRITE)
            | flag(Access::ATOMIC, IBV_ACCESS_REMOTE_ATOMIC);
        let (device, len) = (&domain.device, memory.len());
        // SAFETY: the domain is live, and a span's owner answers for the accesses made through it.
        let raw = created(unsafe {
            (device.verbs.ibv_reg_mr)(domain.raw.as_ptr(), memory.as_ptr().cast(), len, flags)
        })
        .map_err(|error| {
            locking_error(format_args!("register {len} bytes on {}", device.name), error)
        })?;
        // SAFETY: the region was just made.
        let keys = unsafe { (raw.as_ref().lkey, raw.as_ref().rkey) };
        Ok(Self { raw, keys, copying: Mutex::new(()), domain: domain.clone() })
    }

    pub fn local_key(&self) -> u32 {
        self.keys.0
    }

    pub fn remote_key(&self) -> u32 {
        self.keys.1
    }

    pub fn exclusively(&self, access: impl FnOnce()) {
        let _copying = lock(&self.copying);
        access();
    }

    pub fn deregister(self) -> Result<()> {
        let device = &self.domain.device;
        // SAFETY: the region is live, and `self` is consumed.
        status(unsafe { (device.verbs.ibv_dereg_mr)(self.raw.as_ptr()) })
            .map_err(|error| Error::os(format_args!("deregister memory on {}", device.name), error))
    }
}
