//! Adapters, through libibverbs and librdmacm. Both are loaded at run time.
//!
//! Each object holds an `Arc` of what it was made from, which fixes the order of destruction.

mod abi;
mod addressing;
mod backend;
mod cm;
mod cm_id;
mod completion_queue;
mod counters;
mod datagrams;
mod device;
mod device_api;
mod drivers;
mod entries;
mod events;
mod features;
mod frames;
mod library;
mod memory;
mod post;
mod queue_pair;
mod receive_queue;
mod wall_clock;
mod window;

pub(super) use backend::Verbs;
pub(crate) use cm::adapter_at;
use completion_queue::CompletionQueue;
pub(super) use device::Device;
pub(crate) use device::{adapter_names, kernel_has_adapters, why_no_adapters};
pub(crate) use library::load_libraries;
use memory::Domain;
use queue_pair::QueuePair;
use receive_queue::ReceiveQueue;

use std::fmt::Display;
use std::io;
use std::ptr::NonNull;

use rustix::process::{Resource, getrlimit};

use crate::error::{Error, ErrorKind, Result};
use crate::log;

/// The result of a call that returns zero or an error number. librdmacm returns -1 and sets `errno`,
/// and the posts of siw, erdma and cxgb4 return the number negated.
fn status(code: libc::c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// The result of a call that returns an object, or null with `errno`.
fn created<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// An extended verb, which a provider need not have.
fn offered<F>(verb: Option<F>) -> io::Result<F> {
    verb.ok_or(io::Error::from_raw_os_error(libc::EOPNOTSUPP))
}

/// The error of a call that locks memory, where `ENOMEM` nearly always means `ulimit -l`.
fn locking_error(action: impl Display, error: io::Error) -> Error {
    let limit = getrlimit(Resource::Memlock).current;
    match (error.raw_os_error(), limit) {
        (Some(libc::ENOMEM), Some(limit)) | (Some(libc::EPERM), Some(limit @ 0)) => {
            let message = format!(
                "cannot {action}: {error}; this process may lock {} KiB in all, so raise \
                 `ulimit -l` (LimitMEMLOCK in systemd, --ulimit memlock in Docker), or use fewer \
                 or smaller buffers",
                limit / 1024
            );
            Error::with_os_error(ErrorKind::ResourcesExhausted, message, error)
        }
        _ => Error::os(action, error),
    }
}

fn set_nonblocking(descriptor: std::os::fd::BorrowedFd<'_>) -> Result<()> {
    rustix::io::ioctl_fionbio(descriptor, true)
        .map_err(|error| Error::os("make an event channel non-blocking", error))
}

fn warn_if_leaked(object: &str, destroyed: libc::c_int) {
    if let Err(error) = status(destroyed) {
        log::warn!(%error, "cannot destroy {object}; leaking it");
    }
}
