//! Type 2B memory windows. Allocating one is a system call, and binding one is a posted request, so
//! a domain keeps the windows that requests have invalidated for its next grants.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use super::abi::*;
use super::memory::{Domain, Registration, remote_flags};
use super::{Device, created, status};
use crate::buffer::{Access, Location};
use crate::error::{Error, Result};
use crate::provider::api;
use crate::sync::lock;

/// The most unused windows that a domain keeps.
const MAX_SPARE: usize = 1024;

/// A window that is not bound. Dropping it without [deallocating](Self::deallocate) it leaks it.
pub(super) struct SpareWindow {
    raw: NonNull<ibv_mw>,
    /// Its latest key. The device chooses the upper 24 bits, and each binding counts the rest up.
    key: u32,
    /// A window is retired before its keys come round, so that a stale key never works again.
    bindings_left: u8,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for SpareWindow {}

impl SpareWindow {
    fn allocate(domain: &Domain) -> Result<Self> {
        let device = &domain.device;
        let allocate = device.operation(|context| context.alloc_mw)?;
        // SAFETY: the domain is live, and deallocates its spare windows before it is freed.
        let raw =
            created(unsafe { allocate(domain.raw.as_ptr(), IBV_MW_TYPE_2) }).map_err(|error| {
                Error::os(format_args!("make a memory window on {}", device.name), error)
            })?;
        // SAFETY: the window was just made.
        Ok(Self { raw, key: unsafe { raw.as_ref() }.rkey, bindings_left: u8::MAX })
    }

    pub fn deallocate(self, device: &Device) -> Result<()> {
        let deallocate = device.operation(|context| context.dealloc_mw)?;
        // SAFETY: the window is live, and `self` is consumed.
        status(unsafe { deallocate(self.raw.as_ptr()) }).map_err(|error| {
            Error::os(format_args!("free a memory window on {}", device.name), error)
        })
    }
}

pub(crate) struct Window {
    window: SpareWindow,
    /// Requests carry the address of this, so it must not move.
    binding: Box<Binding>,
    domain: Arc<Domain>,
}

// SAFETY: libibverbs' calls are thread-safe, and the binding never changes.
unsafe impl Send for Window {}

impl Window {
    pub(super) fn new(registration: &Registration, part: Location, access: Access) -> Result<Self> {
        let domain = registration.domain.clone();
        let spare = lock(&domain.spare_windows).pop();
        let mut window = spare.map_or_else(|| SpareWindow::allocate(&domain), Ok)?;
        // Drivers name the window by the key in this field, and leave updating it to the user.
        // SAFETY: the window is live, and no posted request names it.
        unsafe { window.raw.as_mut() }.rkey = window.key;
        window.key = window.key & !0xff | window.key.wrapping_add(1) & 0xff;
        window.bindings_left -= 1;
        let binding = Box::new(Binding {
            mw: window.raw.as_ptr(),
            rkey: window.key,
            mr: registration.raw.as_ptr(),
            addr: part.span.address(),
            length: part.span.len() as u64,
            mw_access_flags: remote_flags(access).cast_unsigned(),
        });
        Ok(Self { window, binding, domain })
    }
}

impl api::Window for Window {
    fn remote_key(&self) -> u32 {
        self.window.key
    }

    fn binding(&self) -> Option<u64> {
        Some((&raw const *self.binding).expose_provenance() as u64)
    }

    fn close(self, was_invalidated: bool) -> Result<()> {
        let mut spare = lock(&self.domain.spare_windows);
        if was_invalidated && self.window.bindings_left > 0 && spare.len() < MAX_SPARE {
            spare.push(self.window);
            drop(spare);
        } else {
            drop(spare);
            self.window.deallocate(&self.domain.device)?;
        }
        Ok(())
    }
}
